"""`nemo-rl preview` shows rows as training takes them, from a folder that has no weights."""

import json
from pathlib import Path

import pytest

from fixtures import tiny
from fixtures.configs import SFT_EXAMPLE
from nemo_rl.cli import main
from nemo_rl.config.load import QUICK_START, load_config
from nemo_rl.files import BUNDLED
from nemo_rl.plan.planning import with_precision
from tests.rendering import assistant, save_model_without_weights, user


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model_without_weights(tmp_path_factory.mktemp("no_weights"))


@pytest.fixture
def preview(model, tmp_path, capsys):

    def run(config, rows, *arguments, status=0):
        path = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        settings = [f"policy.model_name={model}", f"data.train.data_path={path}"]
        settings += ["data.train.dataset_name=null", "policy.tokenizer.chat_template=null"]
        settings += ["data.default.system_prompt_file=null"]
        assert main(["preview", "--config", str(config), *settings, *arguments]) == status
        output = run.printed = capsys.readouterr()
        return output.err if status else output.out

    return run


def parsed(output):
    return [json.loads(line) for line in output.splitlines()]


def test_sft_rows_come_in_file_order_with_their_trained_spans(preview):
    rows = [{"messages": [user("a"), assistant("é"), user("c"), assistant("d")], "id": 1}]
    rows += [{"text": str(number)} for number in range(9)]
    assert parsed(preview(SFT_EXAMPLE, rows, "--json", "--rows", "3", "data.shuffle=true")) == [
        {
            "text": "user:a</s>assistant:é</s>user:c</s>assistant:d</s>",
            "trained": ["assistant:é</s>", "assistant:d</s>"],
        },
        {"text": "0</s>", "trained": ["</s>"]},
        {"text": "1</s>", "trained": ["</s>"]},
    ]


def test_grpo_rows_have_an_answer_and_dropped_ones_are_not_shown(preview):
    rows = [{"input": "a" * 300, "output": 1}, {"input": "b", "output": 2}]
    assert parsed(preview(QUICK_START, rows, "--json")) == [
        {"text": "user:b</s>assistant:", "trained": [], "answer": "2"}
    ]


def test_packed_text_is_shown_as_the_samples_that_it_makes(preview):
    settings = ["data.pack_text=true", "policy.max_total_sequence_length=4", "--json"]
    samples = parsed(preview(SFT_EXAMPLE, [{"text": "ab"}, {"text": "cdef"}], *settings))
    assert [sample["text"] for sample in samples] == ["ab</s>c", "def</s>"]


def test_spans_are_marked_and_no_control_code_reaches_the_terminal(preview):
    rows = [{"input": "a\x1b[2J\r\x9b\u202e", "output": "b\n\x07"}]
    assert preview(SFT_EXAMPLE, rows).splitlines()[1:3] == [
        r"user:a\x1b[2J\r\x9b\u202e</s>⟦assistant:b",
        r"\x07</s>⟧",
    ]
    for arguments in ([], ["--json"]):
        assert preview(QUICK_START, rows, *arguments).replace("\n", "").isprintable()


def test_a_row_that_training_would_refuse_is_refused(preview):
    rows = [{"text": "a"}, {"messages": [user("a"), assistant("b", weight=2)]}]
    assert "line 2: a message has weight=2" in preview(SFT_EXAMPLE, rows, "--rows=1", status=2)


def test_the_model_may_be_a_checkpoints_step_folder(preview):
    step = Path(__file__).parents[1] / "checkpoints/format_1/saved/step_2"
    rows = [{"input": "a", "output": "b"}]
    (row,) = parsed(preview(QUICK_START, rows, f"policy.model_name={step}", "--json"))
    assert row["text"] == "<s>u:a\na:"


def test_the_number_of_rows_must_be_positive(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["preview", "--rows", "0"])
    assert "a whole number above 0" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["configs/sft.yaml", "configs/pretrain.yaml"])
def test_the_supervised_base_configs_compute_in_float32_only_on_a_cpu(name):
    override = "policy.generation.vllm_cfg.precision=${policy.precision}"
    config = load_config(BUNDLED / name, [override])
    precisions = [with_precision(config, device).policy.precision for device in ("cpu", "cuda")]
    assert precisions == ["float32", "bfloat16"]


def test_the_nemotron_recipe_adds_no_bos_of_its_own(preview):
    recipe = BUNDLED / "configs/recipes/llm/sft-nanov3-30ba3b-8n8g-fsdp2ep4cp8-long.yaml"
    rows = [{"input": "a", "output": "b"}, {"text": "cd"}]
    texts = [row["text"] for row in parsed(preview(recipe, rows, "--json"))]
    assert texts == ["user:a</s>assistant:b</s>", "cd</s>"]


def test_a_preview_says_that_an_agent_writes_its_own_messages(preview):
    preview(QUICK_START, [{"task": 1}], "env.mine.agent=a.py:run", "data.default.env_name=mine")
    assert "env.mine writes its own messages, which a preview cannot show" in preview.printed.err
