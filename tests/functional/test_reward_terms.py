"""These tests train on the `rewards` of named environments."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.policy.worker_group import Policy
from tests.functional.command import metrics
from tests.functional.launching import IN_PROCESS, grpo, in_process_and_on_ray
from tests.functional.outputs import samples, saved_tensors

REWARDS = """
import asyncio
from nemo_rl.environments import End, Observation

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<unk>"]

async def sparse(row, token_ids, raw_response):
    assert raw_response.count("<") == sum(token < len(SPECIAL_TOKENS) for token in token_ids)
    await asyncio.sleep(0.01)
    if row["level"] == 13:
        raise ValueError("unlucky")
    return None if token_ids[0] % 2 else {"reward": len(set(token_ids)), "level": row["level"]}

def by_step(completions, completion_ids, level, trainer_state, **_):
    assert len(completions) == len(level) == 4 and trainer_state.max_steps == 2
    return [None if ids[0] % 2 else trainer_state.global_step for ids in completion_ids]

def needs_gold(completions, gold):
    return [0] * len(completions)

def nothing():
    return None

class Twice:
    def __init__(self, prompt, answer):
        self.said = []

    def step(self, reply):
        self.said.append(reply)
        return Observation("again", 1) if len(self.said) == 1 else End(2)

def whole(prompt, response, messages, raw_response, token_ids):
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    assert [message["content"] for message in messages[::2]] == [prompt, "again"]
    assert messages[-1]["content"] == response and len(token_ids) == 1
    assert raw_response == dict(enumerate(SPECIAL_TOKENS)).get(token_ids[0], response)
    return 10

def together(completions, completion_ids):
    assert all(len(it) == 3 for it in completions) and all(len(it) > 2 for it in completion_ids)
    return [len(completions)] * len(completions)
"""


@pytest.fixture
def train(config_file, tmp_path):
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = [{"input": f"say {level}", "output": "-", "level": level} for level in range(10, 14)]
    tiny.write_rows(tmp_path / "train.jsonl", rows)

    def run(task, *overrides, **options):
        env = f"env={{_override_: true, task: {{num_workers: 1, {task}}}}}"
        return grpo(config_file, env, "data.default.env_name=task", *overrides, **options)

    return run


@in_process_and_on_ray()
def test_a_run_logs_its_terms_and_trains_on_no_unscored_sample(train, tmp_path, layout):
    done = train(
        "rewards: [{path: 'mine.py:sparse', weight: 0.5}, {path: 'mine.py:by_step', per: group}]",
        *layout,
    )
    printed = done.stdout + done.stderr
    assert printed.count('raise ValueError("unlucky")') == 1 and "'level': 13" in printed
    for step, line in metrics(tmp_path).items():
        logged = samples(tmp_path, step)
        counted = [sample for sample in logged if sample["shaped_reward"] is not None]
        assert 0 < line["train/unscored_samples"] == 16 - len(counted)
        assert line["train/num_valid_samples"] == len(counted)
        assert line["train/global_valid_toks"] == sum(it["response_tokens"] for it in counted)
        assert line["train/reward_errors"] == 4 and line["train/reward/by_step"] == step - 1
        assert 10 <= line["train/reward/sparse/level"] <= 12
        total = (0.5 * line["train/reward/sparse"] + step - 1) * (len(counted) - 4)
        assert line["train/reward"] == pytest.approx(total / len(counted))


@pytest.mark.slow
def test_steps_with_only_unscored_samples_change_no_weight(train, tmp_path):
    done = train("rewards: [{path: 'mine.py:nothing'}]", IN_PROCESS, "checkpointing.save_period=1")
    assert "Every reward returned None for all 16 samples" in done.stdout + done.stderr
    line = metrics(tmp_path)[2]
    assert (line["train/reward"], line["train/skipped_updates"]) == (None, 1)
    first, second = (saved_tensors(tmp_path / f"results/step_{n}/policy/weights") for n in (1, 2))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_rewards_judge_a_finished_conversation(train, tmp_path):
    train(
        "class_path: 'mine.py:Twice', rewards: "
        "[{path: 'mine.py:whole'}, {path: 'mine.py:together', per: group, weight: 100}]",
        IN_PROCESS,
        "grpo={max_rollout_turns: 3, max_num_steps: 1}",
        "policy.generation.max_new_tokens=1",
    )
    line = metrics(tmp_path)[1]
    assert line["train/reward_errors"] == 0
    assert (line["train/reward"], line["train/reward/environment"]) == (413, 3)


def test_a_reward_that_lacks_a_column_fails_before_any_model_loads(train, monkeypatch):
    monkeypatch.setattr(Policy, "on_all", lambda *_: pytest.fail("the workers were called"))
    monkeypatch.setattr("nemo_rl.generation.generator.Generator.start", Policy.on_all)
    done = train("rewards: [{path: 'mine.py:needs_gold', per: group}]", IN_PROCESS, status=2)
    assert "env.task.rewards.0.path=mine.py:needs_gold takes `gold`" in done.stderr
