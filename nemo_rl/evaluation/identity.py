"""This module identifies what a model's samples depend on, so that a resume cannot mix in others.

Settings that only change how saved samples are summed up, such as `eval.k_value`, are left out. So
are those of the cluster, the time limits and the engines' memory.
"""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

from nemo_rl.checkpoint.store import step_folder_of
from nemo_rl.environments.user_code import code_of
from nemo_rl.evaluation.inputs import Candidate
from nemo_rl.evaluation.sampling import SamplingPlan
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.hf.pretrained import HfCheckpoint
from nemo_rl.redaction import without_known_secrets
from nemo_rl.run.experiment import REWARD, SEED, hash_of, rendering_of, rewards_of, rows_of

_MEMORY_ARGUMENTS = ("kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens")


def identify(candidate: Candidate, plans: Mapping[str, SamplingPlan]) -> dict[str, str]:
    """Return a hash of each part of the evaluation, under the words that an error uses for it."""
    config, engine, rows = candidate.config, candidate.engine, candidate.rows
    policy = config.policy
    sources = [source.config for source in rows.sources]
    scored = {"validation": [source.model_dump() for source in sources]}
    terms = [term.display_name for own in config.env.own.values() for term in own.rewards]
    parts: dict[str, list[Any]] = {
        "model": _model(engine.base_model),
        "rows": [*rows_of(rows), *(source.display_name for source in sources)],
        "tokenizer or chat template": rendering_of(config, candidate.chat),
        REWARD: [
            rewards_of({"data": scored, "env": config.env.model_dump(mode="json")}, code_of),
            [*terms, *(source.environment for source in sources)],  # The samples hold these names.
        ],
        "number of samples": [plan.samples for plan in plans.values()],
        "temperature, top_p or top_k": [astuple(plan.sampling) for plan in plans.values()],
        "limits on a reply": [
            policy.max_total_sequence_length,
            config.data.max_input_seq_length,
            [
                config.env.turn_limit(it.environment, config.grpo.max_rollout_turns)
                for it in sources
            ],
            [name for name, own in config.env.own.items() if own.keep_reasoning],
            policy.generation.max_new_tokens,
            policy.generation.stop_strings,
            sorted(engine.stop_token_ids),
        ],
        "engine or precision": _engine(engine),
        SEED: [config.eval.seed],
    }
    return {part: hash_of(values) for part, values in parts.items()}


def _model(model: HfCheckpoint) -> list[Any]:
    """Return the model's fingerprint and config, and when each file of its weights was written.

    The fingerprint alone would miss weights that were replaced, if their first rows stayed.
    """
    if step_folder := step_folder_of(model.folder):
        files = sorted((step_folder / "policy" / "weights").iterdir())
    else:
        files = sorted({model.folder / tensor.file for tensor in model.tensors.values()})
    return [model.fingerprint, model.config.raw, [file.stat().st_mtime_ns for file in files]]


def _engine(engine: EngineSpec) -> list[Any]:
    policy = engine.policy
    if engine.backend != "vllm":
        return [engine.backend, policy.precision]
    arguments = policy.generation.vllm_kwargs
    return [
        engine.backend,
        policy.precision,
        policy.engine_precision,
        policy.generation.vllm_cfg.kv_cache_dtype,
        without_known_secrets(
            {key: arguments[key] for key in arguments.keys() - _MEMORY_ARGUMENTS}
        ),
    ]
