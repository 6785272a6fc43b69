"""These tests check the top-k kernels, and distill the real SmolLM2-360M into 135M with vLLM."""

import os
from itertools import product

import pytest
import torch

from fixtures import tiny
from nemo_rl.kernels.candidates import candidate_scores, over_all_shards, top_logits
from nemo_rl.kernels.logits import HeadSlice
from tests.functional.command import metrics
from tests.functional.jobs import QUICK_START_MODEL
from tests.functional.launching import cli
from tests.oracle import assert_near

STEPS = 30
TOPICS = (
    "the moon, volcanoes, bees, the printing press, rainbows, chess, coffee, glaciers, bicycles, "
    "jazz, vaccines, the Roman Empire, tides, photosynthesis, libraries, earthquakes, whales, "
    "bread, electricity, deserts, democracy, sleep, bridges, magnets, coral reefs, money, trains, "
    "the internet, gravity, poetry, rivers, recycling, dinosaurs, the violin, lightning, maps, "
    "farming, telescopes, football, languages"
)
FORMS = (
    "Explain {} to a child.",
    "Give three facts about {}.",
    "Write a short story about {}.",
    "What do people often get wrong about {}?",
    "Why should I learn about {}?",
    "Write an email that invites a friend to a talk on {}.",
    "Describe the history of {} in a paragraph.",
    "Write a quiz question on {}, with its answer.",
)


def test_the_compiled_kernels_match_whole_logits():
    torch.manual_seed(0)
    vocab, shard = 49_149, HeadSlice(0, 49_149)
    hidden = torch.randn(700, 576, device="cuda").bfloat16().requires_grad_()
    head = (0.1 * torch.randn(vocab + 3, 576, device="cuda")).bfloat16().requires_grad_()
    logits = hidden.float() @ head[:vocab].float().T / 0.7
    values, ids, _ = top_logits(hidden, head, logits.argmax(1), 64, vocab, 0.7, 256, shard)
    torch.testing.assert_close(
        values.sort().values, logits.topk(64).values.flip(1), atol=1e-3, rtol=0
    )

    logprobs = logits.log_softmax(1)
    expected = torch.cat([logprobs.gather(1, ids), -(logprobs.exp() * logprobs).sum(1, True)], 1)
    scores = over_all_shards(candidate_scores(hidden, head, ids, 0.7, 256, shard)[None])
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)
    weights = torch.randn_like(scores)
    ours, theirs = (torch.autograd.grad(it, (hidden, head), weights) for it in (scores, expected))
    assert_near(
        {index: it.float() for index, it in enumerate(ours)},
        {index: it.float().cpu() for index, it in enumerate(theirs)},
        0.01,
    )


def write_job(folder):
    """Return the overrides of the base config. No topic of the held-out prompts is trained on."""
    overrides = [
        f"distillation={{max_num_steps: {STEPS}, num_prompts_per_step: 64, val_period: 0}}",
        "policy={max_total_sequence_length: 256, generation: {max_new_tokens: 64}}",
        "checkpointing.enabled=false",
        *QUICK_START_MODEL,
    ]
    # A machine that cannot reach the hub names the teacher's folder in this variable.
    if teacher := os.environ.get("TEACHER_MODEL"):
        overrides.append(f"teacher.model_name={teacher}")
    every = TOPICS.split(", ")
    for side, topics in (("train", every[:28]), ("validation", every[28:])):
        rows = [{"input": form.format(topic)} for topic, form in product(topics, FORMS)]
        path = tiny.write_rows(folder / f"{side}.jsonl", rows)
        overrides.append(f"data.{side}={{_override_: true, data_path: {path}}}")
    return overrides


@pytest.mark.slow
def test_the_kl_on_held_out_prompts_falls(tmp_path):
    done = cli(
        "distillation",
        *write_job(tmp_path),
        "distillation.val_num_generations_per_prompt=4",
        "policy.generation={backend: vllm, vllm_cfg: {enforce_eager: true}}",
        "cluster.device=cuda",
        cwd=tmp_path,
    )
    log = metrics(tmp_path)
    for name in ("validation/forward_kl", "validation/reverse_kl", "validation/sampled_kl"):
        print(name, log[0][name], log[STEPS][name])
        assert log[STEPS][name] < 0.95 * log[0][name]
    assert max(log[step]["train/gen_kl_error"] for step in range(1, STEPS + 1)) < 0.01
    assert "torch reference" not in done.stderr
