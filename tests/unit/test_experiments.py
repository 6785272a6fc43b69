"""A second experiment cannot take over the first one's checkpoints, and the first can go on."""

import datetime
import json
import os
import shutil
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from fixtures import tiny
from nemo_rl.checkpoint.store import CheckpointStore
from nemo_rl.cli import main
from nemo_rl.config.load import load_config
from nemo_rl.errors import UserError
from nemo_rl.run import launch
from nemo_rl.run.experiment import identify_experiment
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.timer import Timer
from tests.episodes import HERMES
from tests.rendering import VOCAB, save_tokenizer
from tests.reward_models import save_reward_model
from tests.unit.stores import WeightlessPolicy

VALIDATION = "data.validation.data_path=val.jsonl"
ALLOWED = "checkpointing.resume_with_changes=true"


@pytest.fixture
def run(config_file, monkeypatch):
    """Takes a run's remaining steps with no model. Each saves, with the next of `accuracies`."""
    monkeypatch.chdir(config_file.parent)
    monkeypatch.setattr(launch, "open_cluster", lambda *_: pytest.fail("the run began"))
    tiny.write_rows(config_file.with_name("val.jsonl"), [{"input": "say 7", "output": "7"}])

    reward, package = config_file.with_name("reward.py"), config_file.with_name("scoring")
    reward.write_text(f"import scoring\n{reward.read_text()}")
    package.mkdir()
    (package / "__init__.py").write_text("from .rule import WEIGHT\n")
    (package / "rule.py").write_text("WEIGHT = 1\n")

    def take_steps(*overrides, accuracies=(0.9, 0.8)):
        settings = [VALIDATION, "checkpointing={save_period: 1, keep_top_k: 2}", *overrides]
        inputs, _ = read_generation_inputs(load_config(config_file, settings))
        progress = TrainState(inputs, CheckpointStore(inputs.config.checkpointing), 0)
        drawn = []
        for _, accuracy in zip(progress.steps(), accuracies, strict=True):
            drawn.append([prompt.text for prompt in progress.rows.draw()])
            with progress.saving(WeightlessPolicy(), {"validation/accuracy": accuracy}, Timer()):
                pass
        return drawn

    return take_steps


def kept(folder):
    return sorted(int(path.name[5:]) for path in (folder / "results").glob("step_*"))


def edit(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


@pytest.mark.parametrize("steps", [2, 4], ids=["finished", "unfinished"])
@pytest.mark.parametrize(
    ("change", "overrides", "part"),
    [
        (edit("train.jsonl", '"143"', '"144"'), (), "training rows"),
        (None, ("data.train.output_key=input",), "training rows"),
        (write("p.txt", "now {}"), ("data.train.prompt_file=p.txt",), "training rows"),
        (edit("val.jsonl", "say", "yell"), (), "validation rows"),
        (None, ("data.validation=null",), "validation rows"),
        (edit("reward.py", "isdigit", "isalpha"), (), "reward or environment"),
        (None, ("data.default.env_name=math", "env.python.reward=null"), "reward or environment"),
        (None, ("grpo.reward_scaling.enabled=true",), "reward or environment"),
        (edit("scoring/rule.py", "1", "2"), (), "reward or environment"),
        (None, ("policy.tokenizer.chat_template='{{messages[0].content}}'",), "training rows"),
        (None, ("grpo.seed=1",), "seed"),
    ],
)
def test_another_experiment_is_refused(run, config_file, capsys, change, overrides, part, steps):
    run()
    if change:
        change(config_file.parent)
    words = [VALIDATION, f"grpo.max_num_steps={steps}", *overrides]
    assert main(["grpo", "--config", str(config_file), *words]) == 2
    message = capsys.readouterr().err
    assert f"differs in its {part}. " in message
    assert "checkpointing.checkpoint_dir" in message and ALLOWED in message
    assert kept(config_file.parent) == [1, 2]


def move_files(folder):
    (folder / "moved").mkdir()
    rows = [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]
    lines = [f"{row['output']},{row['input']}\n" for row in rows]
    (folder / "moved/rows.csv").write_text("".join(["output,input\n", *lines]))
    for name in ("reward.py", "val.jsonl"):
        shutil.move(folder / name, folder / "moved")
    os.remove(folder / "train.jsonl")


MOVED = (
    "data.train.data_path=moved/rows.csv",
    "data.validation.data_path=moved/val.jsonl",
    "env.python.reward=moved.reward:digits",
)


@pytest.mark.parametrize(
    ("change", "overrides"),
    [
        (None, ("policy.optimizer.kwargs.lr=1e-4", "cluster.gpus_per_node=2")),
        (None, ("env.python.timeout_seconds=9", "policy.max_total_sequence_length=64")),
        (edit("reward.py", "    return", "    # A comment.\n    return"), ()),
        (move_files, MOVED),
    ],
)
def test_the_same_experiment_goes_on_with_the_next_rows(run, tmp_path, change, overrides):
    elsewhere = "checkpointing.checkpoint_dir=unbroken"
    unbroken = run("grpo.max_num_steps=3", elsewhere, accuracies=[0] * 3)
    run()
    if change:
        change(tmp_path)
    assert run("grpo.max_num_steps=3", *overrides, accuracies=[0.95]) == unbroken[2:]
    assert kept(tmp_path) == [1, 3]


def test_a_run_with_changes_ranks_and_prunes_only_its_own_checkpoints(run, tmp_path):
    run()
    run("grpo.seed=1", ALLOWED, "grpo.max_num_steps=6", accuracies=[0.3, 0.1, 0.2, 0.0])
    assert kept(tmp_path) == [1, 2, 3, 5, 6]
    run("grpo.seed=1", ALLOWED, "grpo.max_num_steps=7", accuracies=[0.99])
    assert kept(tmp_path) == [1, 2, 3, 7]
    run("grpo.seed=1", "grpo.max_num_steps=8", accuracies=[1.0])
    assert kept(tmp_path) == [1, 2, 7, 8]


def test_a_template_that_writes_the_date_resumes_on_another_day(run, tmp_path, monkeypatch):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + tiny.TEMPLATE)
    dated = "policy.tokenizer.chat_template=dated.jinja"
    run(dated)
    clock = SimpleNamespace(now=lambda: datetime.datetime(1999, 1, 1))
    monkeypatch.setattr(chat_template_utils, "datetime", clock)
    assert len(run(dated, "grpo.max_num_steps=3", accuracies=[0])) == 1


def test_an_environments_kwargs_count_wherever_they_come_from_but_credentials(run, monkeypatch):
    def resume(judge, gold_key, api_key, accuracies=()):
        monkeypatch.setenv("JUDGE", judge)
        own = ("env.mine.class_path=reward.py:Env", "data.default.env_name=mine")
        kwargs = f"{{judge: '${{oc.env:JUDGE}}', gold_key: {gold_key}, api_key: {api_key}}}"
        run(*own, "env.python.reward=null", f"env.mine.kwargs={kwargs}", accuracies=accuracies)

    resume("owner/judge-32B", "answer", "first-one", accuracies=[0, 0])
    resume("owner/judge-32B", "answer", "rotated")
    for judge, gold_key in (("owner/judge-8B", "answer"), ("owner/judge-32B", "solution")):
        with pytest.raises(UserError, match="differs in its reward"):
            resume(judge, gold_key, "first-one")


@pytest.mark.parametrize("file", ["tool.py", "server.py"])
def test_the_code_of_a_tool_or_of_its_server_counts_but_not_the_servers_key(run, tmp_path, file):
    def resume(key, accuracies=()):
        server = f"{{command: python, args: [server.py, --api-key, {key}]}}"
        tools = f"tools: [tool.py:look], mcp_servers: {{own: {server}}}"
        own = f"env.mine={{rewards: [{{path: math}}], {tools}}}"
        used = "data.default.env_name=mine", "env.python.reward=null"
        run(own, *used, f"policy.model_name={model}", accuracies=accuracies)

    model = tiny.save_model(tmp_path / "with_tools", vocab_size=VOCAB)
    save_tokenizer(model, HERMES)
    for name in ("tool.py", "server.py"):
        (tmp_path / name).write_text("def look(): return 1\n")
    resume("first-one", accuracies=[0, 0])
    resume("rotated")
    edit(file, "1", "2")(tmp_path)
    with pytest.raises(UserError, match="differs in its reward"):
        resume("first-one")


def test_how_an_openenv_server_is_played_counts_but_not_its_address(run):
    def resume(*changes, accuracies=()):
        own = "env.mine.openenv={url: 'http://127.0.0.1:1', reset_columns: []}"
        used = "data.default.env_name=mine", "env.python.reward=null"
        run(own, *used, *changes, accuracies=accuracies)

    resume(accuracies=[0, 0])
    resume("env.mine.openenv.url=http://127.0.0.1:2")
    with pytest.raises(UserError, match="differs in its reward"):
        resume("env.mine.openenv.invalid_action_reward=-1")


def test_the_code_and_the_kwargs_of_an_agent_count(run, tmp_path):
    def resume(*changes, accuracies=()):
        own = "env.mine={agent: agent.py:run, kwargs: {depth: 1}}", "data.default.env_name=mine"
        run(*own, "env.python.reward=null", *changes, accuracies=accuracies)

    (tmp_path / "agent.py").write_text("def run(depth): return 1\n")
    resume(accuracies=[0, 0])
    resume("env.mine.timeout_seconds=5")
    with pytest.raises(UserError, match="differs in its reward"):
        resume("env.mine.kwargs.depth=2")
    edit("agent.py", "1", "2")(tmp_path)
    with pytest.raises(UserError, match="differs in its reward"):
        resume()


def test_a_term_counts_by_what_it_pays_and_not_by_its_name_or_its_server(run, tmp_path):
    (tmp_path / "rubric.txt").write_text("Be brief.")
    shutil.copy(tmp_path / "reward.py", tmp_path / "moved.py")
    judge = "{path: judge, kwargs: {base_url: 'http://a', model: m, rubric_file: rubric.txt}}"
    own = (
        f"env={{_override_: true, mine: {{rewards: [{{path: 'reward.py:digits'}}, {judge}]}}}}",
        "data.default.env_name=mine",
    )
    run(*own)
    harmless = (
        "concurrency=3",
        "rewards.0={name: other, path: 'moved.py:digits'}",
        "rewards.1.kwargs={base_url: 'http://b', api_key: rotated, max_retries: 9}",
    )
    assert run(*own, *(f"env.mine.{change}" for change in harmless), accuracies=()) == []
    for change in ("0.weight=2", "0.per=group", "0.kwargs.n=1", "1.kwargs.model=n", "1.path=math"):
        with pytest.raises(UserError, match="differs in its reward"):
            run(*own, f"env.mine.rewards.{change}")
    for name, old, new in [("rubric.txt", "brief", "kind"), ("scoring/rule.py", "1", "2")]:
        edit(name, old, new)(tmp_path)
        with pytest.raises(UserError, match="differs in its reward"):
            run(*own)
        edit(name, new, old)(tmp_path)


def test_a_reward_model_counts_by_its_weights_and_not_by_its_folder_or_its_batches(run, tmp_path):
    shutil.copytree(save_reward_model(tmp_path / "judge"), tmp_path / "moved")
    entry = "{path: reward_model, kwargs: {model_name: judge}}"
    own = f"env={{_override_: true, mine: {{rewards: [{entry}]}}}}", "data.default.env_name=mine"
    run(*own)
    harmless = "env.mine.rewards.0.kwargs={model_name: moved, max_batch_tokens: 99}"
    assert run(*own, harmless, accuracies=()) == []
    with pytest.raises(UserError, match="differs in its reward"):
        run(*own, "env.mine.rewards.0.kwargs.chat_template_kwargs.mood=kind")
    save_reward_model(tmp_path / "judge", seed=1)
    with pytest.raises(UserError, match="differs in its reward"):
        run(*own)


def test_other_images_under_the_same_names_are_other_rows(run, tmp_path):
    model = tiny.save_model(tmp_path / "model", "gemma3", images=True)
    tiny.write_rows(tmp_path / "train.jsonl", tiny.image_rows(tmp_path, 12))
    run(f"policy.model_name={model}")
    tiny.write_image(tmp_path / "images/10.png", 40, 40)
    with pytest.raises(UserError, match="differs in its training rows"):
        run(f"policy.model_name={model}")


def test_the_hashes_are_those_that_saved_checkpoints_hold(run, config_file):
    """If one of these changes, no checkpoint of format 2 resumes without a migration."""
    inputs, _ = read_generation_inputs(load_config(config_file, [VALIDATION]))
    hashes = " ".join(digest[:8] for digest in identify_experiment(inputs).values())
    assert hashes == "7eea6857 3e86faa8 c35e3bc4 42"
