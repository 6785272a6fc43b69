"""Conversations of several turns through the real command."""

from statistics import fmean

import pytest
from transformers import AutoTokenizer

from fixtures import tiny
from tests.functional.command import NEMO_RL, ROOT, grpo, metrics, read_lines, run
from tests.functional.test_async import overlapping

STEPS = 24
# The very first turn is not scored until some conversation has had its second.
ENVIRONMENT = """import time
from pathlib import Path
from nemo_rl.environments import End, Observation

class Twice:
    def __init__(self, prompt, answer, folder):
        self.folder, self.turns = Path(folder), 0

    def step(self, reply):
        self.turns += 1
        reward = sum(map(str.isdigit, reply)) / max(len(reply), 1) / 2
        if self.turns == 2:
            (self.folder / "second").touch()
            return End(reward)
        try:
            (self.folder / "first").touch(exist_ok=False)
        except FileExistsError:
            pass
        else:
            while not (self.folder / "second").exists():
                time.sleep(0.01)
        return Observation("again", reward)
"""


def write_environment(folder):
    """The overrides that mix it with the run's own reward."""
    (folder / "twice.py").write_text(ENVIRONMENT)
    rows = [{"input": f"two {number}", "output": "-"} for number in range(24)]
    rows = tiny.write_rows(folder / "twice.jsonl", rows)
    return (
        f"data.train=[{{data_path: {folder}/train.jsonl}}, {{data_path: {rows}, env_name: twice}}]",
        f"env.twice={{class_path: '{folder}/twice.py:Twice', kwargs: {{folder: {folder}}}}}",
        "env.twice={num_workers: 2, timeout_seconds: 30}",
        "grpo.max_rollout_turns=3",
        "policy.max_total_sequence_length=48",
    )


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((), id="plain"),
        pytest.param(("policy.generation.backend=vllm",), id="vllm", marks=pytest.mark.slow),
        pytest.param(
            (
                *overlapping(1, in_flight=True),
                "cluster.gpus_per_node=5",
                "policy.dtensor_cfg={tensor_parallel_size: 2, context_parallel_size: 2}",
                "loss_fn={sequence_level_importance_ratios: true, token_level_loss: false}",
            ),
            id="async-gspo-tp2-cp2",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_reward_rises_in_two_environments(config_file, tmp_path, overrides):
    grpo(config_file, *write_environment(tmp_path), f"grpo.max_num_steps={STEPS}", *overrides)
    log = metrics(tmp_path)
    for name, turns in (("python", 1), ("twice", 2)):
        lines = [it for it in log.values() if f"train/env/{name}/reward" in it]
        rewards = [it[f"train/env/{name}/reward"] for it in lines]
        assert rewards[0] < 0.5 and fmean(rewards[-6:]) > 0.65
        assert {it[f"train/env/{name}/avg_turns_per_sample"] for it in lines} == {turns}
    for step, line in log.items():
        samples = read_lines(tmp_path / f"logs/exp_001/train_data_step{step}.jsonl")
        assert line["train/reward_errors"] == 0 and line["train/token_mult_prob_error"] < 1.001
        assert line["train/global_valid_toks"] == sum(it["response_tokens"] for it in samples)
        assert all(("\nu:again\na:" in it["response"]) == (it["turns"] == 2) for it in samples)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "turns", "truncated"), [(99, 3, False), (22, 2, True)])
def test_an_endless_environment_meets_a_limit(config_file, tmp_path, length, turns, truncated):
    """Every token ends a reply. A prompt takes 11 to 13, and an observation up to 6."""
    (tmp_path / "endless.py").write_text(
        "from nemo_rl.environments import Observation\n"
        "class Endless:\n"
        "    def __init__(self, prompt, answer): pass\n"
        "    def step(self, reply): return Observation('', 0.25)\n"
    )
    grpo(
        config_file,
        "env={_override_: true, endless: {class_path: 'endless.py:Endless'}}",
        "data.default.env_name=endless",
        "grpo={max_rollout_turns: 3, max_num_steps: 1}",
        f"policy.generation.stop_token_ids={[*range(tiny.VOCAB)]}",
        f"policy.max_total_sequence_length={length}",
    )
    samples = read_lines(tmp_path / "logs/exp_001/train_data_step1.jsonl")
    found = {(it["turns"], it["reward"], it["truncated"]) for it in samples}
    assert found == {(turns, turns / 4, truncated)}


@pytest.mark.slow
def test_the_calculator_example_answers_calls_and_reward_rises(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<calc>3+4</calc>"])  # A random model would never spell it.
    tokenizer.save_pretrained(model)
    rows = [{"question": f"sum {number}", "answer": "#### 7"} for number in range(16)]
    run(
        *(*NEMO_RL, "grpo", "--config", "examples/calculator.yaml"),
        f"data.train.data_path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
        "grpo={num_prompts_per_step: 4, max_num_epochs: 99, val_period: 0}",
        f"grpo.max_num_steps={STEPS}",
        f"policy={{model_name: {model}, max_total_sequence_length: 512, scheduler: null}}",
        "policy={train_global_batch_size: 64, optimizer: {kwargs: {lr: 3e-3}}}",
        "policy.generation.max_new_tokens=6",
        "cluster.device=cpu",
        f"logger.log_dir={tmp_path}/logs",
        "checkpointing.enabled=false",
        cwd=ROOT,
    )
    log = metrics(tmp_path)
    assert log[1]["train/reward"] < 0.2 and log[STEPS]["train/reward"] > 0.4
    samples = read_lines(tmp_path / "logs/exp_001/train_data_step1.jsonl")
    calls = [it["response"] for it in samples if "</calc>" in it["response"]]
    assert calls and all("</calc>\nu:7\na:" in it for it in calls)
