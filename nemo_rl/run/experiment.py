"""An experiment is identified by its rows, its reward and its seed.

Checkpoints record the seed and hashes of the rows and the reward, so that a second experiment
cannot take over the first's folder. The hashes cover the contents of data files, prompt files and
reward code, and not the paths of those files. No hash depends on rendered text, since some chat
templates write today's date.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

import numpy as np

from nemo_rl.checkpoint.classifier import fingerprint_of_classifier
from nemo_rl.checkpoint.hub import fetch
from nemo_rl.config.base_run import Config
from nemo_rl.config.built_in_rewards import BUILT_IN_REWARDS, REWARD_MODEL
from nemo_rl.data.chat.prompt_template import PromptTemplate
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.data.sources.dataset import Dataset
from nemo_rl.environments.user_code import code_of
from nemo_rl.files import locate, read_text
from nemo_rl.policy.trainer import SideModel
from nemo_rl.run.preflight import RunInputs
from nemo_rl.secret_names import is_credential

TRAINING_ROWS = "training rows"
VALIDATION_ROWS = "validation rows"
REWARD = "reward or environment"
SEED = "seed"
_PROBE = "The sum of 12 and 30 is 42."
# A judge's server may come back at another address, as when a job is requeued.
_CONNECTION_SETTINGS = ("base_url", "api_key", "max_retries", "request_timeout_seconds")


def identify_experiment(inputs: RunInputs[Any, Any]) -> dict[str, str]:
    """Return the seed, and hashes of the training rows, the validation rows and the reward.

    The keys are the words that an error message uses for those four parts. The hash of the training
    rows also covers the chat template, the algorithm's `rendering_settings`, and how the tokenizer
    encodes one fixed sentence. Each side model adds a hash of its starting weights and its config's
    overrides, under its own name.
    """
    config = inputs.config.model_dump(mode="json")
    data = inputs.config.data
    config["data"]["train"] = [source.model_dump() for source in data.train_sources]
    config["data"]["validation"] = [source.model_dump() for source in data.validation_sources]
    return {
        TRAINING_ROWS: hash_of(
            [*rows_of(inputs.train_rows), rendering_of(inputs.config, inputs.chat)]
        ),
        VALIDATION_ROWS: hash_of([*rows_of(inputs.held_out), len(inputs.validation_rows)]),
        REWARD: hash_of(rewards_of(config, code_of)),
        SEED: str(inputs.config.schedule.seed),
        **{name: identify_side_model(side) for name, side in inputs.side_models.items()},
    }


def identify_side_model(side: SideModel) -> str:
    return hash_of([side.base_model.fingerprint, side.config.hf_config_overrides])


def sources_of(config: dict[str, Any], side: str) -> list[dict[str, Any]]:
    """Return the `train` or `validation` sources of a config in its saved form."""
    sources = config["data"].get(side) or []
    return sources if isinstance(sources, list) else [sources]


def rewards_of(config: dict[str, Any], identify: Callable[[str], Any]) -> list[Any]:
    """Return the rewards and tools in use with their arguments, and any scaling and shaping.

    Time limits, numbers of workers, `concurrency`, the names of terms and credentials are left out,
    and a config with no `env` section gives [].

    A user's reward or environment is named as `file.py:name` or `module:name`. In the result, that
    text is replaced by what `identify` returns for it, so that the comparison need not depend on
    the file's path.
    """
    if "env" not in config:
        return []

    def term_of(entry: dict[str, Any]) -> Any:
        path, kwargs = entry["path"], _without_credentials(entry["kwargs"])
        if path == REWARD_MODEL:
            return [path, _reward_model_settings(kwargs), entry["weight"]]
        if path in BUILT_IN_REWARDS:
            return [path, _built_in_settings(kwargs), entry["weight"], entry["per"]]
        return [identify(path), kwargs, entry["weight"], entry["per"]]

    def reward_of(source: dict[str, Any]) -> Any:
        name = source.get("env_name") or "math"
        settings = config["env"].get(name, {})
        terms = [term_of(entry) for entry in settings.get("rewards", [])]
        if target := settings.get("reward") or settings.get("class_path") or settings.get("agent"):
            return [identify(target), _without_credentials(settings.get("kwargs")), *terms]
        if other := settings.get("openenv") or settings.get("verifiers"):
            # Where it runs may change, and which rows it gives is compared with the rows.
            unread = ("url", "python", "runtime", "num_seeds", "max_tasks")
            kept = {key: value for key, value in other.items() if key not in unread}
            return [_without_credentials(kept), *terms]
        tools = [identify(target) for target in settings.get("tools", [])]
        tools += [_server_settings(server) for server in settings.get("mcp_servers", {}).values()]
        if tools:
            return [tools, settings["max_tool_result_characters"], *terms]
        return terms or [name, settings.get("math_verify_impl")]

    sources = sources_of(config, "train") + sources_of(config, "validation")
    # One more source with the same reward changes the rows, and not the reward.
    rewards = [reward for reward, _ in groupby(map(reward_of, sources))]
    shaping = [
        section[key]
        for section in config.values()
        for key in ("reward_shaping", "reward_scaling")
        if section is not config["env"] and key in (section or ())
    ]
    return [*rewards, *(settings for settings in shaping if settings["enabled"])]


def hash_of(entries: Iterable[Any]) -> str:
    """Return a hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(list(entries), sort_keys=True).encode()).hexdigest()


def rows_of(rows: Dataset[Any]) -> list[Any]:
    """Return the values to hash for each source of `rows`.

    They are a digest of the source's contents, a digest of the row numbers in use, and the source's
    column and prompt settings.
    """
    entries = []
    for owner in np.unique(rows.owners):
        source, numbers = rows.sources[owner], rows.numbers[rows.owners == owner]
        config, prompt_template = source.config, PromptTemplate(source.config)
        columns = config.input_column, config.output_column, *config.reply_columns
        entries += [
            source.digest.hexdigest(),
            hashlib.sha256(numbers.astype("<i8").data).hexdigest(),
            [*columns, config.named.answer_marker],
            [prompt_template.template, prompt_template.system, bool(config.continue_final_message)],
        ]
    return entries


def rendering_of(config: Config, chat: ChatTokenizer) -> list[Any]:
    """Return the values to hash for the tokenizer, the chat template and `rendering_settings`."""
    tokenizer = chat.tokenizer
    settings = [
        tokenizer.encode(_PROBE, add_special_tokens=False),
        tokenizer.chat_template,
        config.policy.tokenizer.chat_template_kwargs or {},
    ]
    return [*settings, *config.rendering_settings(chat.adds_bos)]


def _built_in_settings(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the kwargs that decide a built-in reward's scores, with a file's text for its path."""
    return {
        name: read_text(locate(str(value))) if name.endswith("_file") and value else value
        for name, value in kwargs.items()
        if name not in _CONNECTION_SETTINGS
    }


def _reward_model_settings(kwargs: dict[str, Any]) -> list[Any]:
    """Return what decides a reward model's scores: its weights, and its template's variables."""
    folder = fetch(kwargs["model_name"], "a reward's kwargs.model_name", weights=True)
    return [fingerprint_of_classifier(folder), kwargs.get("chat_template_kwargs") or {}]


def _server_settings(server: dict[str, Any]) -> list[Any]:
    """Return what identifies an MCP server: its choice of tools, and the code of its scripts.

    Its address, its command's other arguments and its variables may hold credentials, or change
    when a job is requeued, so they are left out.
    """
    scripts = [argument for argument in server["args"] if argument.endswith(".py")]
    return [server["tools"], *(code_of(f"{script}:")[1:] for script in scripts)]


def _without_credentials(tree: Any, name: str = "") -> Any:
    if isinstance(tree, dict):
        return {key: _without_credentials(value, key) for key, value in tree.items()}
    if isinstance(tree, list):
        return [_without_credentials(value, name) for value in tree]
    return None if is_credential(name, tree) else tree
