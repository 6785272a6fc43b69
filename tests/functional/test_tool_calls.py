"""These tests run the calculator example with a tiny model, each of whose calls is one token."""

from collections import Counter

import pytest
from transformers import AutoTokenizer

from fixtures import tiny
from tests.episodes import HERMES
from tests.functional.command import ROOT, metrics
from tests.functional.documented import WITH_TOOLS, assert_documented_metrics_are_logged
from tests.functional.launching import IN_PROCESS, cli
from tests.functional.outputs import assert_each_token_has_both_logprobs, samples
from tests.rendering import save_tokenizer

STEPS = 24
# Each byte is a token, so whole schemas would make the prompts long.
TEMPLATE = HERMES.replace("tools | tojson", "tools | map(attribute='function.description') | join")
SUM = '{"name": "calculate", "arguments": {"expression": "3+4"}}'
# Each call has the metric that counts it, and the start of the result that the model is shown.
CALLS = {
    SUM: ("tool_calls", "7"),
    SUM.replace("calculate", "add"): ("unknown_tool_calls", "Error: there is no tool"),
    SUM.replace("expression", "sum"): ("invalid_tool_arguments", "Error: invalid arguments"),
    '{"name": "broken", "arguments": {}}': ("tool_errors", "Error: OSError: no disk"),
    "3+4": ("malformed_tool_calls", "Error: The call was not read"),
}


def train(folder, words, *overrides):
    """Train a model that has a token for each of `words`, in ten spellings each."""
    save_tokenizer(folder / "words", TEMPLATE)
    tokenizer = AutoTokenizer.from_pretrained(folder / "words")
    tokenizer.add_tokens([word + " " * spaces for word in words for spaces in range(1, 11)])
    model = tiny.save_model(
        folder / "model", vocab_size=len(tokenizer), max_position_embeddings=1024
    )
    tokenizer.save_pretrained(model)
    rows = [{"question": f"sum {letter}", "answer": "#### 7"} for letter in "abcdefghijklmnop"]
    cli(
        *("grpo", "--config", "examples/calculator.yaml"),
        f"data.train.data_path={tiny.write_rows(folder / 'rows.jsonl', rows)}",
        "grpo={num_prompts_per_step: 4, max_num_epochs: 99, val_period: 0}",
        f"policy={{model_name: {model}, max_total_sequence_length: 1024, scheduler: null}}",
        "policy={train_global_batch_size: 64, optimizer: {kwargs: {lr: 3e-3}}}",
        "policy.generation.max_new_tokens=1",
        "env.calculator.num_workers=1",
        "cluster.device=cpu",
        f"logger.log_dir={folder}/logs",
        "checkpointing.enabled=false",
        *overrides,
        cwd=ROOT,
    )
    return metrics(folder)


def tagged(call):
    return f"<tool_call>{call}</tool_call>"


@pytest.mark.slow
def test_every_kind_of_call_is_answered_and_counted(tmp_path):
    (tmp_path / "mine.py").write_text("def broken(): raise OSError('no disk')")
    tools = f"env.calculator.tools=[examples/calculator.py:calculate, {tmp_path}/mine.py:broken]"
    log = train(
        tmp_path,
        map(tagged, CALLS),
        *(IN_PROCESS, "policy.generation.backend=transformers"),
        *(tools, "env.calculator.max_turns=8"),
        "grpo={max_num_steps: 1, num_generations_per_prompt: 48}",
    )[1]
    seen = Counter()
    for sample in samples(tmp_path, 1):
        for call, (metric, result) in CALLS.items():
            made = sample["response"].count(tagged(call))
            assert sample["response"].count(f"tool:{result}") == made
            seen[metric] += made
    assert min(seen.values()) > 0
    seen["tool_calls"] = seen.total() - seen["malformed_tool_calls"]
    assert {metric: log[f"train/{metric}"] for metric in seen} == seen
    assert log["train/reward_errors"] == 0
    assert_documented_metrics_are_logged(WITH_TOOLS, log)
    assert_each_token_has_both_logprobs(tmp_path, 1)


@pytest.mark.slow
def test_the_calculator_answers_calls_and_reward_rises(tmp_path):
    log = train(tmp_path, [tagged(SUM), "It is 7."], f"grpo.max_num_steps={STEPS}")
    assert log[1]["train/reward"] < 0.2 and log[STEPS]["train/reward"] > 0.4
    calls = [it["response"] for it in samples(tmp_path, 1) if tagged(SUM) in it["response"]]
    assert calls and all(" tool:7assistant:" in call for call in calls)
