"""This module checks the models and reads the rows of `nemo-rl eval`, before any actor starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nemo_rl.checkpoint.from_checkpoint import open_for_generation
from nemo_rl.checkpoint.hub import fetch
from nemo_rl.checkpoint.store import read_saved_config, step_folder_of
from nemo_rl.cluster.base import DeviceType
from nemo_rl.cluster.env_vars import check_variables
from nemo_rl.config.eval_run import EvalRun
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.prompts import Prompt, PromptLimits, PromptReader
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.data.sources.source import Source
from nemo_rl.data.sources.splits import split_source
from nemo_rl.errors import UserError
from nemo_rl.generation.engine import EngineSpec
from nemo_rl.generation.settings import choose_backend
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.checks import check_model
from nemo_rl.plan.planning import with_precision
from nemo_rl.run.generation import engine_spec
from nemo_rl.run.preflight import open_chat

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Candidate:
    """A candidate is one of the models to score: `policy.model_name`, or `eval.baseline`."""

    config: EvalRun
    """In this config, `policy.model_name` names the candidate."""
    chat: ChatTokenizer
    engine: EngineSpec
    rows: Dataset[Prompt]
    """These are the rows to score, which are the same for both models."""
    prompts: Sequence[Prompt | None]
    """There is one for each row. It is None if the row is too long in this model's tokens."""


class _Opened(NamedTuple):
    """This is a model whose config and tokenizer have been read, but not its weights."""

    key: str
    config: EvalRun
    folder: Path
    model: ModelConfig
    chat: ChatTokenizer

    @property
    def limits(self) -> PromptLimits:
        return PromptLimits.of(self.config, self.model.text.vocab_size)


def read_candidates(config: EvalRun, device_type: DeviceType) -> list[Candidate]:
    """Return the model followed by any baseline, each with the prompts to score.

    The quick checks of both models come first, and the download of their weights comes last.
    """
    backend = choose_backend(config, device_type)
    config = with_precision(config, device_type)
    policy = config.policy
    check_variables(policy, config.cluster.in_process)
    models = [_open(config, "policy.model_name")]
    if policy.init == "random" and not step_folder_of(models[0].folder):
        raise UserError(
            f"policy.init=random leaves {policy.model_name} no weights to score; name a step "
            "folder in policy.model_name, or set policy.init=pretrained"
        )
    if baseline := config.eval.baseline:
        models.append(_open(_for_baseline(config, baseline), "eval.baseline"))
    rows = _read_rows(models)
    has_images = models[0].chat.processor.is_needed or models[-1].chat.processor.is_needed
    prompts = [_tokenize(rows, opened, has_images) for opened in models]
    candidates = []
    for opened, own_prompts in zip(models, prompts, strict=True):
        folder = fetch(opened.config.policy.model_name, opened.key, weights=True)
        weights = open_for_generation(folder, opened.model.with_tower(True, has_images))
        engine = engine_spec(opened.config, backend, weights, opened.chat, device_type)
        candidates.append(Candidate(opened.config, opened.chat, engine, rows, own_prompts))
    return candidates


def _open(config: EvalRun, key: str) -> _Opened:
    policy = config.policy
    folder = fetch(policy.model_name, key)
    model = ModelConfig.read(folder, policy.hf_config_overrides)
    try:
        check_model(model, config)
    except UserError as error:
        raise UserError(f"{key}={policy.model_name}: {error}") from error
    return _Opened(key, config, folder, model, open_chat(policy, folder, model))


def _for_baseline(config: EvalRun, baseline: str) -> EvalRun:
    """Return the config with `baseline` as its model, as an override of the name would give it."""
    policy = config.policy
    tokenizer = policy.tokenizer
    if tokenizer.name == policy.model_name:
        tokenizer = tokenizer.model_copy(update={"name": None})
    policy = policy.model_copy(update={"model_name": baseline, "tokenizer": tokenizer})
    return config.model_copy(update={"policy": policy})


def _read_rows(models: Sequence[_Opened]) -> Dataset[Prompt]:
    """Return the held-out rows, and every row of each validation source, however long it is."""
    trained = next((opened for opened in models if step_folder_of(opened.folder)), models[0])
    sources, numbers = [], []
    for entry in trained.config.data.scored_sources:
        is_split = bool(entry.split_validation_size)
        limits = _training_limits(trained) if is_split else trained.limits
        source = Source(entry, PromptReader(entry, trained.chat, limits))
        sources.append(source)
        numbers.append(split_source(source)[1] if is_split else np.arange(len(source.row_cache)))
    return Dataset.concatenated(sources, numbers)


def _training_limits(opened: _Opened) -> PromptLimits:
    """Return the limits under which a checkpoint was trained, or for another model the config's.

    Rows that are too long are dropped before any are held out. Under other limits, the split would
    therefore hold out other rows, which the model has been trained on.
    """
    step_folder = step_folder_of(opened.folder)
    saved = read_saved_config(step_folder) if step_folder else {}
    if "grpo" not in saved:
        return opened.limits
    longest = saved["policy"]["max_total_sequence_length"] - 1
    longest = min(longest, saved["data"]["max_input_seq_length"] or longest)
    return replace(opened.limits, max_length=longest)


def _tokenize(rows: Dataset[Prompt], opened: _Opened, has_images: bool) -> list[Prompt | None]:
    """Make a prompt of each row for one model. Unlike in training, a broken row is refused."""
    if has_images:
        opened.chat.processor.require(f"the data for {opened.key}")
    prompts: list[Prompt | None] = []
    for owner, source in enumerate(rows.sources):
        reader = PromptReader(source.config, opened.chat, opened.limits)
        numbers = rows.numbers[rows.owners == owner].tolist()
        for start in range(0, len(numbers), _ROWS_AT_ONCE):
            chunk = [source.row_cache[number] for number in numbers[start : start + _ROWS_AT_ONCE]]
            prompts += [outcome.row for outcome in reader.tokenize(chunk)]
    return prompts
