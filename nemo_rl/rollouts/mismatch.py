"""Every step checks that the generator samples from the policy that is being trained.

The check compares the trainer's and the generator's log-probabilities of the sampled tokens. If
`grpo.max_gen_kl_error` is set and the mismatch is past it, the run stops before it saves the step.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, islice

from nemo_rl.data.prompts import Prompt
from nemo_rl.losses.mismatch import mismatch_sums
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import Collector
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.rollouts.types import to_batch
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

Sums = Mapping[str, float]
"""These are the results of `mismatch_sums`, added up over any number of tokens."""

_PROBE_TOKENS = 16
_PROBE_SAMPLES = 16
_CONFIRMING_SAMPLES = 256
_METRICS = ("token_mult_prob_error", "gen_kl_error", "policy_kl_error")


class MismatchProbe:
    """The probe measures the mismatch on a few short samples from the present weights.

    A step needs the probe if its own rollouts began on earlier weights, as happens in asynchronous
    training. Such rollouts differ from the trainer even when all is well. Creating the probe starts
    the generation of its samples, and every engine gets at least one of them.
    """

    def __init__(
        self,
        collector: Collector,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        seed: Sequence[int],
    ) -> None:
        self._collector = collector
        self._prompts = prompts
        self._sampling = sampling
        self._seed = seed
        self._start(_PROBE_SAMPLES)

    def sums(self, policy: Policy, limit: float | None) -> Sums:
        """Compare the samples with `policy`, which must not have changed since they began.

        A result past `limit` is measured again on many more samples, so that one stray token among
        so few cannot stop a run.
        """
        sums = self._compare(policy)
        if _is_past(sums, limit):
            self._start(_CONFIRMING_SAMPLES)
            sums = self._compare(policy)
        return sums

    def _start(self, samples: int) -> None:
        # Rounding errors are correlated within a prompt, so use as many prompts as possible.
        prompts = list(islice(cycle(self._prompts), max(samples, len(self._collector.generator))))
        seed = (*self._seed, samples)
        request = RolloutRequest(
            prompts, 1, self._sampling, seed, unscored_tokens=_PROBE_TOKENS, on_every_engine=True
        )
        self._pending = self._collector.start(request)

    def _compare(self, policy: Policy) -> Sums:
        batch = to_batch(self._pending.wait(Timer()))
        trainer = policy.logprobs(batch, self._sampling).sampled
        sums = mismatch_sums(trainer, batch["generation_logprobs"])
        return {name: value.item() for name, value in sums.items()}


def mismatch_metrics(sums: Sums) -> dict[str, float]:
    """Turn sums into means over the tokens that were compared. With no tokens, each is NaN."""
    count = sums["compared_tokens"] or math.nan
    return {f"train/{name}": sums[name] / count for name in _METRICS}


def judge_mismatch(
    trained: Sums, probed: Sums | None, limit: float | None, algorithm: str = "grpo"
) -> tuple[dict[str, float], str | None]:
    """Return a step's mismatch metrics, and either the reason why the run must stop or None.

    `trained` is the mismatch of the step's own rollouts, and `probed` is that of a `MismatchProbe`,
    if one ran. Without a probe, `trained` gives the metrics and is compared with `limit`. With a
    probe, `probed` does both, and `trained` gives only `train/stale_kl_error`.
    """
    sums = probed or trained
    metrics = mismatch_metrics(sums)
    if probed:
        metrics["train/stale_kl_error"] = mismatch_metrics(trained)["train/gen_kl_error"]
    if not _is_past(sums, limit):
        return metrics, None
    return metrics, (
        f"train/gen_kl_error is {metrics['train/gen_kl_error']:.3g}, past "
        f"{algorithm}.max_gen_kl_error={limit}. The generator is not sampling from the policy that "
        "is being trained. To learn why, run nemo-rl doctor with this run's config and overrides"
    )


def _is_past(sums: Sums, limit: float | None) -> bool:
    """Say whether the mean `gen_kl_error` is above `limit`. A NaN sum counts as above.

    With no limit, or no tokens compared, the answer is no.
    """
    count = sums["compared_tokens"]
    return limit is not None and count > 0 and not sums["gen_kl_error"] / count <= limit
