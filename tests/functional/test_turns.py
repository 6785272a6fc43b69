"""These tests run GRPO on conversations of several turns."""

from statistics import fmean

import pytest

from fixtures import tiny
from tests.functional.command import metrics
from tests.functional.jobs import APART, CONVERSATION_STEPS, overlapping, write_two_turn_environment
from tests.functional.launching import IN_PROCESS, grpo, in_process_and_on_ray, slow
from tests.functional.outputs import assert_each_token_has_both_logprobs, samples

DP2_CP2 = ("cluster.gpus_per_node=5", "policy.dtensor_cfg.context_parallel_size=2")
ASYNC_GSPO_TP2_CP2 = (
    *overlapping(1, in_flight=True),
    "cluster.gpus_per_node=5",
    "policy.dtensor_cfg={tensor_parallel_size: 2, context_parallel_size: 2}",
    "loss_fn={sequence_level_importance_ratios: true, token_level_loss: false}",
)

KEEPS_A_DATABASE = """
import asyncio, os, sqlite3
from pathlib import Path
from nemo_rl.environments import Observation

class Notes:
    def __init__(self, row, folder):
        self.db, self.folder = sqlite3.connect(":memory:"), Path(folder)

    def reset(self):
        self.db.execute("create table notes (text)")
        return "go"

    async def step(self, reply):
        self.db.execute("insert into notes values (?)", [reply])
        if not (self.folder / "crashed").exists():
            (self.folder / "crashed").touch()
            os._exit(3)
        await asyncio.sleep(0.01)
        return [Observation("a", 0.25), Observation("b", 0.25)]

    def finish(self, reason):
        return self.db.execute("select count(*) from notes").fetchone()[0]

    def close(self):
        with open(self.folder / "closed", "a") as file:
            file.write("x")
"""


def assert_reward_rose_in_both_environments(folder):
    log = metrics(folder)
    for name, turns in (("python", 1), ("twice", 2)):
        lines = [line for line in log.values() if f"train/env/{name}/reward" in line]
        rewards = [line[f"train/env/{name}/reward"] for line in lines]
        assert rewards[0] < 0.5 and fmean(rewards[-6:]) > 0.65
        assert {line[f"train/env/{name}/avg_turns_per_sample"] for line in lines} == {turns}
    for step, line in log.items():
        logged = samples(folder, step)
        assert line["train/reward_errors"] == 0 and line["train/token_mult_prob_error"] < 1.001
        if "train/env/twice/reward" in line:
            assert line["train/reward/said/messages"] == 4
        sampled_tokens = sum(sample["response_tokens"] for sample in logged)
        assert line["train/global_valid_toks"] == sampled_tokens
        for sample in logged:
            assert ("\nu:again\na:" in sample["response"]) == (sample["turns"] == 2)


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param((IN_PROCESS,), id="plain"),
        slow(("policy.generation.backend=vllm",), id="vllm"),
        slow(ASYNC_GSPO_TP2_CP2, id="async-gspo-tp2-cp2"),
    ],
)
def test_reward_rises_in_two_environments(config_file, tmp_path, overrides):
    steps = f"grpo.max_num_steps={CONVERSATION_STEPS}"
    grpo(config_file, *write_two_turn_environment(tmp_path), steps, *overrides)
    assert_reward_rose_in_both_environments(tmp_path)


def test_reward_rises_in_two_environments_with_asynchronous_rollouts(finished_async):
    assert_reward_rose_in_both_environments(finished_async.folder)


@in_process_and_on_ray(*APART, *DP2_CP2)
def test_each_token_of_a_conversation_is_logged_with_its_logprobs(config_file, tmp_path, layout):
    """A step has two updates, in which truncated samples run first, and forward only."""
    grpo(
        config_file,
        *write_two_turn_environment(tmp_path),
        *layout,
        "grpo={overlong_filtering: true, num_generations_per_prompt: 8}",
        f"policy.generation.stop_token_ids={[*range(tiny.VOCAB - 12, tiny.VOCAB)]}",
        "checkpointing.enabled=false",
    )
    logged = samples(tmp_path, 1) + samples(tmp_path, 2)
    assert {sample["excluded"] for sample in logged if sample["turns"] == 2} == {False, True}
    for step in (1, 2):
        assert_each_token_has_both_logprobs(tmp_path, step)


@pytest.mark.slow
def test_instances_keep_their_databases_and_a_crash_costs_one_conversation(config_file, tmp_path):
    (tmp_path / "notes.py").write_text(KEEPS_A_DATABASE)
    grpo(
        config_file,
        "env={_override_: true, notes: {class_path: 'notes.py:Notes', num_workers: 1}}",
        f"env.notes.kwargs.folder={tmp_path}",
        "data.default.env_name=notes",
        "grpo={max_rollout_turns: 3, max_num_steps: 1, val_period: 0}",
        "policy={max_total_sequence_length: 128, generation: {max_new_tokens: 4}}",
    )
    rewards = sorted(sample["reward"] for sample in samples(tmp_path, 1))
    assert rewards == [0] + [4.5] * (len(rewards) - 1)
    assert (tmp_path / "closed").read_text() == "x" * (len(rewards) - 1)
    line = metrics(tmp_path)[1]
    assert line["train/reward_errors"] == 1 and line["train/episode_restarts"] > 0
    assert line["train/token_mult_prob_error"] < 1.001


@pytest.mark.parametrize(("length", "turns", "truncated"), [(99, 3, False), (22, 2, True)])
def test_an_endless_environment_meets_a_limit(config_file, tmp_path, length, turns, truncated):
    """Every token ends a reply. A prompt takes 11 to 13 tokens, and an observation up to 6."""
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
        IN_PROCESS,
        "grpo={max_rollout_turns: 3, max_num_steps: 1}",
        f"policy.generation.stop_token_ids={[*range(tiny.VOCAB)]}",
        f"policy.max_total_sequence_length={length}",
    )
    logged = samples(tmp_path, 1)
    found = {(sample["turns"], sample["reward"], sample["truncated"]) for sample in logged}
    assert found == {(turns, turns / 4, truncated)}
    assert [turn["reward"] for turn in logged[0]["transcript"][::2]] == [0.25] * turns
