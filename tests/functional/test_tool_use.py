"""This test runs the calculator example with the quick start's model, on a GPU if there is one."""

import random
from statistics import fmean

import pytest
import torch

from fixtures import tiny
from tests.functional.command import NEMO_RL, ROOT, metrics, run
from tests.functional.jobs import QUICK_START_MODEL
from tests.rendering import assistant, call, message, user
from tests.scoring import open_tools

SFT_STEPS = 20
# Weights in bfloat16 follow small updates late.
STEPS = 38 if torch.cuda.is_available() else 8
SETTINGS = (
    "policy={precision: auto, max_total_sequence_length: 320}",
    "policy.sequence_packing={enabled: true, train_mb_tokens: 2048, logprob_mb_tokens: 2048}",
)


def lesson(left, right, with_tool, tools):
    """Return a conversation that uses the calculator, or one that guesses."""
    messages = [user(f"What is {left} times {right}?")]
    if with_tool:
        asked = call({"expression": f"{left} * {right}"}, "calculate")
        messages += [assistant("", tool_calls=[asked]), message("tool", str(left * right))]
    messages.append(assistant(f"It is {left * right if with_tool else left * 500}."))
    return {"messages": messages, "tools": tools}


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_model_that_often_guesses_learns_to_use_the_calculator(tmp_path):
    draw = random.Random(0)
    pairs = [draw.sample(range(100, 1000), 2) for _ in range(400)]
    with open_tools(tools=[f"{ROOT}/examples/calculator.py:calculate"]) as scorer:
        tools = scorer.tool_schemas()
    lessons = [lesson(*pair, number % 2, tools) for number, pair in enumerate(pairs[:320])]
    run(
        *(*NEMO_RL, "sft", "policy.model_name=HuggingFaceTB/SmolLM2-135M-Instruct"),
        *QUICK_START_MODEL,
        *SETTINGS,
        f"sft={{max_num_steps: {SFT_STEPS}, val_period: 0, val_at_start: false}}",
        "policy={train_global_batch_size: 8, optimizer: {kwargs: {lr: 5e-5}}}",
        # At a constant rate, how often it uses the tool swings from step to step, down to never.
        "policy.scheduler={name: torch.optim.lr_scheduler.LinearLR, kwargs: "
        f"{{start_factor: 1.0, end_factor: 0.0, total_iters: {SFT_STEPS}}}}}",
        f"policy.tokenizer.chat_template={ROOT}/examples/templates/smollm2_tools.jinja",
        "data={add_bos: false, add_eos: false, validation: null}",
        "data.train.dataset_name=ResponseDataset",
        f"data.train.data_path={tiny.write_rows(tmp_path / 'lessons.jsonl', lessons)}",
        "checkpointing={metric_name: null, save_period: 100}",
        cwd=tmp_path,
    )
    run(*NEMO_RL, "export", f"results/sft/step_{SFT_STEPS}", "taught", cwd=tmp_path)

    rows = [
        {"question": f"What is {a} times {b}?", "answer": f"#### {a * b}"} for a, b in pairs[320:]
    ]
    run(
        *(*NEMO_RL, "grpo", "--config", "examples/calculator.yaml", *SETTINGS),
        f"data.train.data_path={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}",
        "grpo={num_prompts_per_step: 4, num_generations_per_prompt: 8, val_period: 0}",
        f"grpo={{max_num_steps: {STEPS}, max_num_epochs: 2}}",
        f"policy={{model_name: {tmp_path}/taught, train_global_batch_size: 32, scheduler: null}}",
        "policy.generation={backend: auto, max_new_tokens: 48}",
        "env.calculator.num_workers=2",
        f"logger.log_dir={tmp_path}/logs",
        "checkpointing.enabled=false",
        cwd=ROOT,
    )
    log = metrics(tmp_path, 2).values()
    rewards, turns, errors = (
        [step[f"train/{name}"] for step in log]
        for name in ("reward", "avg_turns_per_sample", "token_mult_prob_error")
    )
    print(rewards, turns, errors, sep="\n")
    assert rewards[0] < 0.7 and fmean(rewards[-3:]) > 0.85
    assert fmean(turns[-3:]) > 1.8 and max(errors) < 1.1
