"""`nemo-rl doctor`: a run's trainer and generator, compared on a small batch. It writes nothing."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nemo_rl.algorithms.launch_grpo import read_grpo_inputs, start_policy_and_collector
from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.actors import ActorFailed, results
from nemo_rl.config.grpo_run import GRPORun
from nemo_rl.config.policy import RouterReplayConfig
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.diagnostics.diagnosis import Diagnosis, diagnose, kl_error, wrong_weights
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Engine
from nemo_rl.generation.generator import Generator
from nemo_rl.generation.settings import reports_experts, training_sampling
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import PROBING, Collector, RolloutRequest
from nemo_rl.rollouts.types import Rollout, to_batch
from nemo_rl.rollouts.weight_sync import IncompleteSync
from nemo_rl.run.launch import cluster_for
from nemo_rl.run.preflight import RunInputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

_PROMPTS, _SAMPLES, _TOKENS = 8, 4, 128
_WORST, _CONTEXT = 8, 8


def run_doctor(config: GRPORun) -> None:
    """Prints a report, and raises `RunStopped` unless the cause is rounding."""
    inputs, engine = read_grpo_inputs(config)
    config, model = inputs.config, inputs.base_model.config
    has_own_kernel = "moe_backend" in config.policy.generation.vllm_kwargs  # It may not report.
    if reports_experts(engine.backend, inputs.device_type) and not has_own_kernel:
        engine = replace(engine, routed_layers=model.routed_layers)
    replay = RouterReplayConfig(enabled=bool(engine.routed_layers))
    replaying = config.policy.model_copy(update={"router_replay": replay})
    started = replace(inputs, config=config.model_copy(update={"policy": replaying}))
    progress = TrainState(inputs, None, time.monotonic())
    try:
        with cluster_for(inputs, checkpoints=None) as cluster:
            policy, collector = start_policy_and_collector(engine, started, cluster, progress)
            diagnosis = _examine(inputs, policy, collector, progress.rows.draw())
    except IncompleteSync as error:
        diagnosis = wrong_weights(error.unset, "were unset or NaN")
    except ActorFailed as error:
        raise RunStopped(str(error)) from None
    print(f"\nCause: {diagnosis.cause}\n{diagnosis.evidence}", flush=True)
    if model.lora:
        print("LoRA's adapters start at zero, so the rounding of merged weights is not in this.")
    if not diagnosis.is_healthy:
        raise RunStopped(f"trainer and generator disagree; cause: {diagnosis.cause}")


def _examine(
    inputs: RunInputs[GRPORun, Prompt],
    policy: Policy,
    collector: Collector,
    drawn: Sequence[Prompt],
) -> Diagnosis:
    config, generator = inputs.config, collector.generator
    sampling = training_sampling(config.policy.generation)
    prompts = [drawn[it % len(drawn)] for it in range(max(_PROMPTS, len(generator)))]
    order = RolloutRequest(
        prompts, _SAMPLES, sampling, (config.grpo.seed, PROBING), only_tokens=_TOKENS
    )
    files = DiskWeights.of(inputs.base_model, config.policy.precision)
    with collector.generating(Timer()):
        synced = results(generator.on_all(Engine.checksums))
        _load(generator, files)
        from_files = results(generator.on_all(Engine.checksums))[0]
        _load(generator, replace(files, factor=0.5))
    policy.version += 1  # Some faults show only in a second sync, or after sleep.
    with collector.generating(Timer()):
        synced += results(generator.on_all(Engine.checksums))
        rollouts = collector.start(order).wait(Timer())

    def logprobs(batch: Batch, sampling: Sampling) -> Tensor:
        return policy.logprobs(batch, sampling).sampled

    batch = to_batch(rollouts)
    as_in_a_run = batch if config.policy.router_replay.enabled else replace(batch, experts=None)
    error = kl_error(logprobs, as_in_a_run, sampling)
    print(f"\ngen_kl_error is {error:.3g}, over {int(batch.target_counts.sum())} sampled tokens.")
    print(_worst_tokens(rollouts, batch, logprobs(as_in_a_run, sampling), inputs.chat))
    if wrong := [name for name, it in from_files.items() if any(s[name] != it for s in synced)]:
        return wrong_weights(wrong, "differ from what it makes of the model's files")
    return diagnose(logprobs, batch, sampling, error, _coarsest_precision(config))


def _load(generator: Generator, weights: DiskWeights) -> None:
    results(generator.on_all(Engine.begin_update))
    results(generator.on_all(Engine.update, weights))
    results(generator.on_all(Engine.finish_update))


def _coarsest_precision(config: GRPORun) -> str:
    policy = config.policy
    if policy.fp8_cfg.enabled or policy.generation.vllm_cfg.kv_cache_dtype.startswith("fp8"):
        return "fp8"
    used = {policy.precision, policy.engine_precision}
    return next(it for it in ("fp8", "bfloat16", "float32") if it in used)


def _worst_tokens(
    rollouts: Sequence[Rollout], batch: Batch, trainer: Tensor, chat: ChatTokenizer
) -> str:
    generator = batch.generation_logprobs
    assert generator is not None
    places = batch.loss_mask.nonzero()[:, 0].tolist()
    owners = batch.for_each_target(torch.arange(len(batch))).tolist()
    starts = (batch.lengths.cumsum(0) - batch.lengths).tolist()
    lines = ["The worst, with their log-probabilities:", "  generator   trainer  token"]
    for it in (trainer - generator).abs().argsort(descending=True)[:_WORST].tolist():
        place, owner = places[it], owners[it]
        before = batch.tokens[max(place - _CONTEXT, starts[owner]) : place].tolist()
        token = int(batch.tokens[place])
        # As literals, so that no token can move the cursor.
        shown, context = (repr(chat.tokenizer.decode(ids)) for ids in ([token], before))
        lines.append(
            f"  {generator[it]:9.4f} {trainer[it]:9.4f}  {shown} (id {token}) after {context}, "
            f"for {rollouts[owner].prompt.where}"
        )
    return "\n".join(lines)
