"""A user's loss, with the entropy, has the gradient of plain transformers under every layout."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.config.grpo_sections import LossConfig
from nemo_rl.losses.grpo import GRPOLoss
from nemo_rl.run.objective import load_user_loss
from nemo_rl.sampling import Sampling
from tests.distributed.cases import EVERYTHING, axes, case
from tests.distributed.ranks import as_on_a_gpu, loss_and_gradients, make_trainer, run_on_ranks
from tests.entropy_oracle import FILTERED, entropy_and_logprobs
from tests.oracle import assert_near, batch_of

VOCAB, BONUS = 37, 0.3
BATCH = batch_of([(3, 30), (2, 9), (7, 21), (4, 14), (5, 1)], vocab=VOCAB)


def with_means(logprobs, entropy, advantages):
    """These means would change with the layout, if they were taken over a micro-batch."""
    loss = -advantages * logprobs.mean() * entropy + (entropy - entropy.mean()).square()
    return {"loss": loss, "doubled": 2 * entropy}


def hf_loss_and_gradients(folder, sampling, token_level):
    model, losses = tiny.hf_model(folder), []
    by_sample = BATCH["advantages"].split(BATCH.target_counts.tolist())
    for tokens, mask, advantages in zip(*BATCH.samples(), by_sample, strict=True):
        logits = model(tokens[None].long(), use_cache=False).logits[0, :-1][mask[1:]]
        entropy, all_logprobs = entropy_and_logprobs(logits, sampling)
        logprobs = all_logprobs.gather(1, tokens[mask, None].long())[:, 0]
        if (valid := logprobs > FILTERED / 2).any():
            own = with_means(logprobs[valid], entropy[valid], advantages[valid])["loss"]
            losses.append(own - BONUS * entropy[valid])
    loss = torch.cat(losses if token_level else [it.mean()[None] for it in losses]).mean()
    loss.backward()
    weights = tiny.text_tensors(model.named_parameters())
    return loss.item(), {name: weight.grad for name, weight in weights.items()}


def _under(folder, layout, budget, sampling, loss_fn, compiled):
    if compiled:
        as_on_a_gpu()
    trainer = make_trainer(folder, dtensor_cfg=layout, logprob_chunk_size=None if compiled else 7)
    return loss_and_gradients(trainer, BATCH, budget, loss_fn.sampling_for(sampling), loss_fn)[:2]


HOT, NUCLEUS = Sampling(1.3), Sampling(0.7, top_p=0.8, top_k=25)


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "budget", "sampling", "token_level", "compiled"),
    [
        case("qwen3", 2, axes(tp=2), 40, NUCLEUS, True, False, quick=True, id="tp2"),
        case("llama", 1, axes(), 999, HOT, False, False, id="one micro-batch"),
        case("llama", 1, axes(), 40, HOT, True, True, id="a GPU's paths"),
        case("qwen3", 4, axes(tp=4), 64, HOT, True, False, id="a shard of padding"),
        case("llama", 6, axes(replicas=2), 64, NUCLEUS, False, False, id="a rank with no sample"),
        case(
            "qwen3_5_moe",
            8,
            EVERYTHING | {"pipeline_parallel_size": 2},
            64,
            NUCLEUS,
            False,
            False,
            id="every axis",
        ),
        case("qwen3_moe", 8, EVERYTHING, 40, HOT, True, False, id="fsdp and every other axis"),
    ],
)
def test_one_gradient(tmp_path, family, ranks, layout, budget, sampling, token_level, compiled):
    folder = tiny.save_model(tmp_path, family, vocab_size=VOCAB)
    path = f"{__name__}:with_means"
    config = LossConfig(path=path, entropy_coef=BONUS, token_level_loss=token_level)
    loss_fn = GRPOLoss(config, user_loss=load_user_loss(config))
    expected_loss, expected = hf_loss_and_gradients(folder, sampling, token_level)
    arguments = folder, layout, budget, sampling, loss_fn, compiled
    for loss, gradients in run_on_ranks(ranks, _under, *arguments):
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert_near(gradients, expected, 1e-4)
