"""A rig holds the actors of a GRPO run, so that a test can sample, train and sync step by step."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fixtures import tiny
from nemo_rl.algorithms.session import Session
from nemo_rl.cluster.actors import results
from nemo_rl.cluster.base import Cluster
from nemo_rl.config.load import load_config
from nemo_rl.data.prompts import Prompt
from nemo_rl.generation.engine import Engine
from nemo_rl.losses.grpo import GRPOLoss
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.rollouts.types import to_batch
from nemo_rl.rollouts.weight_sync import WeightSync
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.launch import cluster_for
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer
from tests.cards import lacks_cards, on_gpus
from tests.functional.launching import one_thread
from tests.oracle import with_advantages

VLLM = "policy.generation.backend=vllm"
GPU = ("cluster.device=cuda", "policy.precision=bfloat16")
EAGER = "policy.generation.vllm_cfg.enforce_eager=true"


def setup(name, family, *overrides, gpus=0, slow=False):
    """Return a case whose value is a family and its overrides. One card can emulate its `gpus`."""
    marks = [pytest.mark.skipif(gpus > 0 and lacks_cards(1), reason="needs a GPU")]
    if gpus > 1:
        overrides += on_gpus(gpus)
    if slow:
        marks.append(pytest.mark.slow)
    return pytest.param((family, overrides), id=name, marks=marks)


def prompt(length, seed=0):
    tokens = np.random.default_rng(seed).integers(4, 40, length, dtype=np.int32)
    return Prompt(tokens, "", "", "python")


def reply(rollout):
    return rollout.turns[0].reply


@dataclass
class Rig:
    """The trainer and the generator of `run` should agree to within `tolerance`."""

    run: Session
    tolerance: float
    sent_names: list[str]
    cluster: Cluster

    def plan_again(self):
        """Replace the run's weight sync, so that a test's patches of its planning take effect."""
        run = self.run
        in_flight = run.config.grpo.async_grpo.in_flight_weight_updates
        self.run = replace(
            run, weight_sync=WeightSync(self.cluster, run.policy, run.collector, in_flight)
        )

    def roll(self, prompts, sampling=None, seed=0, samples=8):
        request = RolloutRequest(prompts, samples, sampling or Sampling(), [seed])
        with self.generating():
            return self.run.collector.start(request).wait(Timer())

    @contextmanager
    def generating(self):
        self.run.weight_sync.sync_weights(Timer())
        yield
        self.run.weight_sync.release_gpus(Timer())

    def gaps(self, rollouts, sampling=None):
        """Return how far the trainer is from the log-probabilities of `rollouts`, `[targets]`."""
        batch = to_batch(rollouts)
        trained = self.run.policy.logprobs(batch, sampling or Sampling()).sampled
        return (trained - batch["generation_logprobs"]).abs()

    def train(self, rollouts):
        batch = with_advantages(to_batch(rollouts), torch.linspace(-1, 1, len(rollouts)))
        self.run.policy.train([batch], Sampling(), GRPOLoss(self.run.config.loss_fn))

    def roll_across_a_sync(self, prompts):
        """Sample two tokens of each reply, sync the weights, and then sample the rest."""
        collector = self.run.collector
        with collector.generator.paused():
            running = collector.start(RolloutRequest(prompts, 8, Sampling(), [3]))
            for _ in range(2):
                collected = results(collector.generator.on_all(Engine.collect, 0))
                assert not any(of_engine.groups for of_engine in collected)
            self.run.weight_sync.transfer()
        return running.wait(Timer())


@contextmanager
def open_rig(folder, model, overrides):
    inputs, engine = read_generation_inputs(
        load_config(tiny.write_config(folder, model), overrides)
    )
    with one_thread(), cluster_for(inputs, checkpoints=None) as cluster:
        tracker = SimpleNamespace(folder=folder)  # A rig logs nothing.
        run = Session.start(engine, inputs, cluster, TrainState(inputs, None, 0), tracker)
        tolerance = 0.1 if inputs.device_type == "cuda" else 1e-4
        yield Rig(run, tolerance, list(inputs.base_model.engine_names), cluster)


def assert_a_sync_interrupts_cleanly(rig, folder, prompts, **rolling):
    """Check that each token sampled across a sync comes wholly from the old or the new weights.

    `rolling` goes to `rig.roll`, for the samples whose update makes the new weights.
    """
    policy = rig.run.policy
    if rig.run.collector.generator.spec.allocation.sleeps:
        pytest.skip("an engine that sleeps is never at work during a sync")
    earlier = rig.roll(prompts, **rolling)
    policy.save(folder, with_optimizer=False)
    rig.train(earlier)
    rollouts = rig.roll_across_a_sync(prompts)
    is_new = rig.gaps(rollouts) < rig.tolerance
    policy.resume(folder, 0)
    is_old = rig.gaps(rollouts) < rig.tolerance
    assert (is_old | is_new).all() and not is_old.all() and not is_new.all()
