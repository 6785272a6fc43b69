"""`nemo-rl doctor` compares a run's trainer and generator on a small batch.

It uses the starting model, even if the run has checkpoints. It writes no logs and no checkpoint.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import cycle, islice

import torch
from torch import Tensor

from nemo_rl.batch.batch import Batch
from nemo_rl.cluster.actors import ActorFailed, results
from nemo_rl.config.policy import RouterReplayConfig
from nemo_rl.config.rollout_run import RolloutRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt
from nemo_rl.diagnostics.diagnosis import Diagnosis, diagnose, kl_error, wrong_weights
from nemo_rl.diagnostics.first_layer import cut_after, first_layer, trace_layers
from nemo_rl.errors import RunStopped
from nemo_rl.generation.engine import Engine, EngineSpec
from nemo_rl.generation.settings import training_sampling
from nemo_rl.hf.disk_weights import DiskWeights
from nemo_rl.policy.worker_group import Policy
from nemo_rl.rollouts.collector import PROBING, Collector
from nemo_rl.rollouts.request import RolloutRequest
from nemo_rl.rollouts.types import Rollout, to_batch
from nemo_rl.rollouts.weight_sync import IncompleteSync, WeightSync
from nemo_rl.run.generation import read_generation_inputs, start_policy_and_rollouts
from nemo_rl.run.launch import cluster_for
from nemo_rl.run.preflight import RunInputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.sampling import Sampling
from nemo_rl.tracking.timer import Timer

_PROMPTS = 8
_SAMPLES_PER_PROMPT = 4
_MAX_NEW_TOKENS = 128
_WORST_TOKENS_SHOWN = 8
_CONTEXT_TOKENS_SHOWN = 8


def run_doctor(config: RolloutRun) -> None:
    """Print a report, and raise `RunStopped` unless the cause of the mismatch is rounding."""
    inputs, engine = read_generation_inputs(config)
    config, model = inputs.config, inputs.base_model.config
    # Ask for the generator's experts even if the run has no router replay. The exception is if the
    # user set one of these arguments, under which vLLM may not report them.
    changed = config.policy.generation.vllm_kwargs.keys() & {"moe_backend", "enable_prefix_caching"}
    if engine.can_report_experts and not changed:
        engine = replace(engine, routed_layers=model.routed_layers)
    replay = RouterReplayConfig(enabled=bool(engine.routed_layers))
    replaying = config.policy.model_copy(update={"router_replay": replay})
    started = replace(inputs, config=config.model_copy(update={"policy": replaying}))
    state = TrainState(inputs, None, time.monotonic())
    worst = None
    try:
        with _actors(engine, started, state) as actors:
            diagnosis, worst = _examine(inputs, *actors, state.rows.draw())
    except IncompleteSync as error:
        diagnosis = wrong_weights(error.unset, "were unset or NaN")
    print(f"\nCause: {diagnosis.cause}\n{diagnosis.evidence}", flush=True)
    if worst and diagnosis.is_unexplained:
        print("\nStarting again, uncompiled, to compare the layers on the worst token.", flush=True)
        with _actors(_eager(engine), started, state) as (policy, collector, weight_sync):
            by_layer = trace_layers(policy, collector.generator, weight_sync, worst)
        print(first_layer(by_layer, _coarsest_precision(engine)), flush=True)
    if model.lora:
        print("LoRA's adapters start at zero, so this does not show whether they arrive.")
    if not diagnosis.is_healthy:
        raise RunStopped(f"trainer and generator disagree; cause: {diagnosis.cause}")


@contextmanager
def _actors(
    engine: EngineSpec, inputs: RunInputs[RolloutRun, Prompt], state: TrainState[Prompt]
) -> Iterator[tuple[Policy, Collector, WeightSync]]:
    try:
        with cluster_for(inputs, checkpoints=None) as cluster:
            yield start_policy_and_rollouts(engine, inputs, cluster, state)
    except ActorFailed as error:
        raise RunStopped(str(error)) from None


def _eager(engine: EngineSpec) -> EngineSpec:
    """Return `engine` with no compilation and no CUDA graphs, under which no hook would run."""
    generation = engine.policy.generation
    vllm_cfg = generation.vllm_cfg.model_copy(update={"enforce_eager": True})
    generation = generation.model_copy(update={"vllm_cfg": vllm_cfg})
    return replace(engine, policy=engine.policy.model_copy(update={"generation": generation}))


def _examine(
    inputs: RunInputs[RolloutRun, Prompt],
    policy: Policy,
    collector: Collector,
    weight_sync: WeightSync,
    drawn: Sequence[Prompt],
) -> tuple[Diagnosis, Batch]:
    """Return the diagnosis, and the sample that ends with the token that differs most."""
    config, generator = inputs.config, collector.generator
    sampling = training_sampling(config.policy.generation)
    prompts = list(islice(cycle(drawn), max(_PROMPTS, len(generator))))
    seed = (config.rollouts.seed, PROBING)
    request = RolloutRequest(
        prompts, _SAMPLES_PER_PROMPT, sampling, seed, unscored_tokens=_MAX_NEW_TOKENS
    )
    files = DiskWeights.of(inputs.base_model, config.policy.precision)
    timer = Timer()

    # After a sync, the engine must hold the same weights as after loading the model's files.
    weight_sync.sync_weights(timer)
    synced = results(generator.on_all(Engine.checksums))
    weight_sync.load_from_disk(files)
    from_files = results(generator.on_all(Engine.checksums))[0]

    # Some faults show only in a later sync, or after sleep, so corrupt the engine and sync again.
    # The last sync leaves out frozen weights, as a run's later ones do.
    weight_sync.load_from_disk(replace(files, factor=0.5))
    for _ in range(2):
        weight_sync.release_gpus(timer)
        policy.version += 1
        weight_sync.sync_weights(timer)
        synced += results(generator.on_all(Engine.checksums))
    rollouts = collector.start(request).wait(timer)
    weight_sync.release_gpus(timer)

    def logprobs(batch: Batch, sampling: Sampling) -> Tensor:
        return policy.logprobs(batch, sampling).sampled

    batch = to_batch(rollouts)
    as_in_a_run = batch if config.policy.router_replay.enabled else batch.without("routed_experts")
    error = kl_error(logprobs, as_in_a_run, sampling)
    print(f"\ngen_kl_error is {error:.3g}, over {batch.num_targets} sampled tokens.")
    of_trainer = logprobs(as_in_a_run, sampling)
    print(_worst_tokens(rollouts, batch, of_trainer, inputs.chat))
    worst = cut_after(batch, int((of_trainer - batch["generation_logprobs"]).abs().argmax()))
    wrong = [
        name
        for name, expected in from_files.items()
        if any(checksums[name] != expected for checksums in synced)
    ]
    if wrong:
        return wrong_weights(wrong, "differ from what it makes of the model's files"), worst
    return diagnose(logprobs, batch, sampling, error, _coarsest_precision(generator.spec)), worst


def _coarsest_precision(engine: EngineSpec) -> str:
    """Return the coarsest precision in which the trainer or the engine computes."""
    policy = engine.policy
    used: set[str] = {"fp8" if policy.fp8_cfg.enabled else policy.precision}
    if engine.backend == "vllm":  # The transformers engine ignores vLLM's settings.
        has_fp8_cache = policy.generation.vllm_cfg.kv_cache_dtype.startswith("fp8")
        used.add("fp8" if has_fp8_cache else policy.engine_precision)
    return next(name for name in ("fp8", "bfloat16", "float32") if name in used)


def _worst_tokens(
    rollouts: Sequence[Rollout], batch: Batch, trainer: Tensor, chat: ChatTokenizer
) -> str:
    """List the tokens on which trainer and generator differ most, each with its context."""
    generator = batch["generation_logprobs"]
    places = batch.loss_mask.nonzero()[:, 0].tolist()
    owners = batch.for_each_target(torch.arange(len(batch))).tolist()
    starts = (batch.lengths.cumsum(0) - batch.lengths).tolist()
    lines = ["The worst, with their log-probabilities:", "  generator   trainer  token"]
    worst = (trainer - generator).abs().argsort(descending=True)[:_WORST_TOKENS_SHOWN]
    for target in worst.tolist():
        place, owner = places[target], owners[target]
        before = batch.tokens[max(place - _CONTEXT_TOKENS_SHOWN, starts[owner]) : place].tolist()
        token = int(batch.tokens[place])
        # Texts are shown as literals, so that no token can move the terminal's cursor.
        shown, context = (repr(chat.tokenizer.decode(ids)) for ids in ([token], before))
        lines.append(
            f"  {generator[target]:9.4f} {trainer[target]:9.4f}  {shown} (id {token}) "
            f"after {context}, for {rollouts[owner].prompt.where}"
        )
    return "\n".join(lines)
