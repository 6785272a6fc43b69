"""The trainer on one GPU, against stock transformers on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fixtures import real_shapes, tiny
from fixtures.real_shapes import save_random_model
from nemo_rl.sampling import Sampling
from tests.distributed.ranks import loss_and_gradients, make_trainer, update, whole_state
from tests.gpu.support import REAL_HEADS
from tests.oracle import assert_near, batch_of, hf_gradients, hf_logprobs, random_batch

pytestmark = pytest.mark.usefixtures("process_group")


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 5e-2)])
@pytest.mark.parametrize("saving", [False, True], ids=["plain", "checkpointed and offloaded"])
def test_gradients_equal_stock(tmp_path, family, precision, tolerance, saving):
    changes = {}
    if family in tiny.WITH_DELTA_RULE:
        changes |= REAL_HEADS
    if family in tiny.WITH_EXPERTS and precision == "bfloat16":
        changes["num_experts_per_tok"] = 8  # All of them, or rounding would change some choices.
    folder = tiny.save_model(tmp_path / "model", family, **changes)
    batch = random_batch(5, 4, longest=40)
    settings = {"activation_checkpointing": saving, "cpu_offload": saving}
    trainer = make_trainer(folder, "cuda:0", precision=precision, dtensor_cfg=settings)
    _, gradients, _ = loss_and_gradients(trainer, batch, 256)
    assert_near(gradients, hf_gradients(folder, batch)[1], tolerance)


@pytest.mark.parametrize("offload", [False, True])
def test_a_resumed_trainer_takes_the_same_step(tmp_path, model_folder, offload):
    first, second = (
        make_trainer(model_folder, "cuda:0", dtensor_cfg={"cpu_offload": offload}) for _ in range(2)
    )
    update(first, random_batch(4, 2, seed=1))
    first.save(tmp_path, with_optimizer=True)
    second.resume(tmp_path, 1)
    for trainer in (first, second):
        update(trainer, random_batch(4, 2, seed=2))
    assert_near(whole_state(second), whole_state(first), 1e-5)


@pytest.mark.parametrize("offload", [False, True])
def test_a_host_copy_is_saved_as_it_was_copied(tmp_path, offload):
    """The model is wide enough for some of its buffers to be pinned."""
    folder = tiny.save_model(tmp_path / "model", intermediate_size=16_384)
    first, second = (
        make_trainer(folder, "cuda:0", dtensor_cfg={"cpu_offload": offload}) for _ in range(2)
    )
    for seed in range(2):
        update(first, random_batch(4, 2, seed=seed))
        first.copy_to_host(with_optimizer=True)
    copied = whole_state(first)
    assert (
        any(buffer.is_pinned() for buffer in first._host_copies["policy"]._buffers.values())
        != offload
    )
    update(first, random_batch(4, 2, seed=2))
    with ThreadPoolExecutor(1) as background:
        background.submit(first.save_host_copy, tmp_path).result()
    second.resume(tmp_path, 2)
    torch.testing.assert_close(whole_state(second), copied, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["QWEN3_5_SLICE", "NEMOTRON_SLICE"])
def test_rounding_costs_no_more_than_it_does_stock_transformers(tmp_path, shape):
    """In bfloat16 some tokens change experts. A fault in a fast path would add to that."""
    folder = save_random_model(tmp_path / "model", getattr(real_shapes, shape))
    batch = batch_of([(20, 150 + 7 * sample) for sample in range(12)], vocab=100_000)
    trainer = make_trainer(folder, "cuda:0", precision="bfloat16")
    ours = trainer.logprobs([batch], Sampling()).sampled
    with torch.no_grad():
        exact, rounded = (
            hf_logprobs(tiny.hf_model(folder, dtype).cuda(), batch).cpu()
            for dtype in (torch.float32, torch.bfloat16)
        )
    our_gap, stock_gap = ((logprobs - exact).abs().mean().item() for logprobs in (ours, rounded))
    print(f"{shape}: mean gap from float32 {our_gap:.4f}, and for stock {stock_gap:.4f}")
    assert our_gap < 1.2 * stock_gap
