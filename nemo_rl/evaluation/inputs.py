"""This module checks the models and reads the rows of `nemo-rl eval`, before any actor starts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nemo_rl.checkpoint.from_checkpoint import open_for_generation
from nemo_rl.checkpoint.held_out import HeldOut, read_held_out
from nemo_rl.checkpoint.hub import fetch
from nemo_rl.checkpoint.store import step_folder_of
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

log = logging.getLogger(__name__)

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
    held_out: HeldOut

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
    chat = open_chat(policy, folder, model)
    return _Opened(key, config, folder, model, chat, read_held_out(folder))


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
    # If a run recorded only its limit on length, the split is made again under that limit.
    trained = next((opened for opened in models if opened.held_out.max_prompt_length), models[0])
    longest = trained.held_out.max_prompt_length or trained.limits.max_length
    sources, numbers = [], []
    for entry in trained.config.data.scored_sources:
        is_split = bool(entry.split_validation_size)
        limits = replace(trained.limits, max_length=longest) if is_split else trained.limits
        source = Source(entry, PromptReader(entry, trained.chat, limits))
        sources.append(source)
        numbers.append(_held_out_rows(source, models) if is_split else _all_rows(source, models))
    return Dataset.concatenated(sources, numbers)


def _all_rows(source: Source[Prompt], models: Sequence[_Opened]) -> np.ndarray:
    """Return the numbers of a validation source's rows. The user may mean to score trained ones."""
    for opened in models:
        if source.digest.hexdigest() in opened.held_out.problems:
            log.warning(
                "%s was trained on %s, so its scores there are not those of unseen rows. Check "
                "that source's data_path and split in data.validation.",
                opened.config.policy.model_name,
                source.name,
            )
    return np.arange(len(source.row_cache))


def _held_out_rows(source: Source[Prompt], models: Sequence[_Opened]) -> np.ndarray:
    """Return the number of one row for each prompt of a training source that no model has seen.

    The config decides which prompts those are only if no model records a run on this source.
    """
    problems, numbers = np.unique(source.problems, return_index=True)
    unseen = first_rows = dict(zip(problems.tolist(), numbers.tolist(), strict=True))
    trained = []
    for opened in models:
        held_out = opened.held_out.of_source(source.digest.hexdigest(), first_rows)
        if held_out is not None:
            unseen = {problem: unseen[problem] for problem in held_out if problem in unseen}
            trained.append(f"{opened.key}={opened.config.policy.model_name}")
    if not trained:
        return split_source(source)[1]
    names = " and ".join(trained)
    if not unseen:
        raise UserError(
            f"no prompt of {source.name} was held out from the training of {names}; set that "
            "source's split_validation_size=null, and name unseen rows in data.validation"
        )
    log.info("%s: scoring the %d prompt(s) held out from %s", source.name, len(unseen), names)
    return np.array(list(unseen.values()))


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
