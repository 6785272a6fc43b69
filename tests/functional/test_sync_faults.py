"""These tests make an actor fail in the middle of a weight sync, while the others wait for it."""

import os

import pytest

from fixtures import tiny
from nemo_rl.cluster.actors import ActorDied, ActorFailed
from nemo_rl.rollouts import weight_sync as sync_module
from nemo_rl.weight_sync.buckets import Bucket
from tests.functional.launching import TWO_WORKERS
from tests.functional.rig import open_rig, prompt
from tests.functional.with_faults import inside

APART = "policy.generation.colocated={enabled: false, resources: {gpus_per_node: 1}}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "label", "dies"),
    [
        ((), "generator 1", True),
        ((), "policy 1", True),
        ((APART,), "generator 0", True),
        ((), "generator 1", False),
    ],
    ids=["a colocated engine dies", "a worker dies", "an engine apart dies", "an engine raises"],
)
def test_a_failure_in_a_sync_is_raised_and_names_its_actor(
    tmp_path, monkeypatch, layout, label, dies
):
    def fail_after_one_bucket():
        Bucket.release = lambda _: os._exit(1) if dies else 1 / 0

    monkeypatch.setattr(sync_module, "_BUCKET_BYTES", 2**14)
    model = tiny.save_model(tmp_path / "model", "qwen3")
    error, message = (ActorDied, "died") if dies else (ActorFailed, "failed in receive_weights")

    def sync():
        with open_rig(tmp_path, model, (TWO_WORKERS, *layout)) as rig:
            inside(label, fail_after_one_bucket)
            rig.roll([prompt(5)])

    with pytest.raises(error, match=f"{label} {message}"):
        sync()
