"""Checking at every step that the generator samples from the policy that is being trained."""

from collections.abc import Sequence
from itertools import cycle, islice

from nemo_rl.data.prompts import Prompt
from nemo_rl.losses.grpo import mismatch_sums
from nemo_rl.policy.trainer import Update
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import Collector, RolloutRequest
from nemo_rl.rollouts.metrics import mismatch_metrics, summed
from nemo_rl.rollouts.types import to_batch
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

Sums = dict[str, float]

_TOKENS = 16
_SAMPLES, _SAMPLES_TO_BE_SURE = 16, 256


class MismatchProbe:
    """A few short samples from each replica, for a step whose own are all from earlier weights."""

    def __init__(
        self,
        collector: Collector,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        seed: Sequence[int],
    ) -> None:
        self._collector, self._sampling, self._seed = collector, sampling, seed
        self._prompts = prompts
        self._round = collector.start(self._order(_SAMPLES))

    def sums(self, policy: Policy, limit: float | None) -> Sums:
        """Call it before the policy changes. One stray token among so few must not stop a run."""
        sums = self._compare(policy)
        if _is_past(sums, limit):
            self._round = self._collector.start(self._order(_SAMPLES_TO_BE_SURE))
            sums = self._compare(policy)
        return sums

    def _order(self, samples: int) -> RolloutRequest:
        """Of as many prompts as there are, since one prompt's samples share its rounding."""
        prompts = list(islice(cycle(self._prompts), max(samples, len(self._collector.generator))))
        return RolloutRequest(
            prompts, 1, self._sampling, (*self._seed, samples), only_tokens=_TOKENS
        )

    def _compare(self, policy: Policy) -> Sums:
        batch = to_batch(self._round.wait(Timer()))
        assert batch.generation_logprobs is not None
        trainer = policy.logprobs(batch, self._sampling).sampled
        sums = mismatch_sums(trainer, batch.generation_logprobs)
        return {name: value.item() for name, value in sums.items()}


def judge_mismatch(
    updates: Sequence[Update], probed: Sums | None, limit: float | None
) -> tuple[dict[str, float], str | None]:
    """The metrics, on samples from the present weights, and why the run must stop, if it must."""
    trained = summed(updates)
    metrics = mismatch_metrics(sums := probed or trained)
    if probed:
        metrics["train/stale_kl_error"] = mismatch_metrics(trained)["train/gen_kl_error"]
    if not _is_past(sums, limit):
        return metrics, None
    return metrics, (
        f"train/gen_kl_error is {metrics['train/gen_kl_error']:.3g}, past grpo.max_gen_kl_error="
        f"{limit}. The generator is not sampling from the policy that is being trained. To "
        "learn why, run nemo-rl doctor with this run's config and overrides"
    )


def _is_past(sums: Sums, limit: float | None) -> bool:
    count = sums["compared_tokens"]
    return limit is not None and count > 0 and not sums["gen_kl_error"] / count <= limit
