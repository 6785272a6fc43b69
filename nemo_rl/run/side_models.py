"""This module checks a run's side models against its tokenizer, and opens their weights."""

import json
from typing import Any

from nemo_rl.checkpoint.from_checkpoint import open_weights
from nemo_rl.checkpoint.hub import fetch, tokenizer_folder
from nemo_rl.cluster.base import DeviceType
from nemo_rl.config.base_run import Config
from nemo_rl.config.side_keys import naming_section
from nemo_rl.data.chat.tokenizer import ChatTokenizer
from nemo_rl.errors import UserError
from nemo_rl.hf.model_config import ModelConfig
from nemo_rl.plan.precision import check_for_run
from nemo_rl.plan.side_models import as_used, side_architecture
from nemo_rl.policy.optimizer import check_installed, check_optimizer
from nemo_rl.policy.trainer import SideModel
from nemo_rl.tokenizer import load_tokenizer

_PROBE = "The sum of 12 and 3045 isn't 42.\n\n  def f(x):\treturn x  # Déjà vu, 你好"


def check_side_models(
    config: Config, chat: ChatTokenizer, vocab_size: int, device_type: DeviceType
) -> None:
    """Refuse a side model that cannot run here, or that reads token ids unlike the policy.

    `vocab_size` is the policy's, with its padding.
    """
    for name, side in config.side_models.items():
        settings, is_trained = side
        with naming_section(name):
            check_for_run(settings, device_type)
            if is_trained:
                check_installed(settings.optimizer)
                check_optimizer(settings)
            source = settings.tokenizer.name or settings.model_name
            key = "policy.tokenizer.name" if settings.tokenizer.name else "policy.model_name"
            tokenizer = load_tokenizer(tokenizer_folder(fetch(source, key)))
        if difference := tokenizer_difference(chat.tokenizer, tokenizer):
            raise UserError(
                f"the {name} {settings.model_name} has another tokenizer than the policy "
                f"{config.policy.model_name}: {difference}. The {name} reads the policy's token "
                f"ids, so set {name}.model_name to a model with the same tokenizer. If one only "
                "adds tokens to the other, you can give both the larger, with "
                f"policy.tokenizer.name or {name}.tokenizer.name"
            )
        own_size = side_architecture(side, config.schedule.seed).text.vocab_size
        if lacking := _tokens_among(range(own_size, vocab_size), chat.tokenizer):
            raise UserError(
                f"the {name} {settings.model_name} has a vocabulary of {own_size:,}, and so lacks "
                f"{len(lacking):,} of the policy's tokens, such as {_shown(lacking[0])}; set "
                f"{name}.model_name to a model that has them all"
            )


def open_side_models(config: Config, has_images: bool) -> dict[str, SideModel]:
    """Download the side models' weights if need be, and check them against their configs."""
    opened = {}
    for name, (settings, is_trained) in config.side_models.items():
        if has_images:
            raise UserError(f"some rows have images, and the {name} reads only text; remove them")
        with naming_section(name):
            folder = fetch(settings.model_name, "policy.model_name", weights=True)
            model = ModelConfig.read(folder, settings.hf_config_overrides)
            model = as_used(model, settings, config.schedule.seed)
            opened[name] = SideModel(settings, open_weights(folder, model), is_trained)
    return opened


def tokenizer_difference(own: Any, other: Any) -> str | None:
    """Say how the tokenizer `other` differs from the policy's `own`, or return None.

    Chat templates are not compared, and nor are the sizes to which models pad their vocabularies.
    """
    ours, theirs = (
        {number: text for text, number in it.get_vocab().items()} for it in (own, other)
    )
    if differing := sorted({number for number, _ in ours.items() ^ theirs.items()}):
        first = differing[0]
        return (
            f"{len(differing):,} id(s) differ, of which {first} is {_shown(theirs.get(first))} "
            f"to it and {_shown(ours.get(first))} to the policy"
        )
    if own.encode(_PROBE, add_special_tokens=False) != other.encode(
        _PROBE, add_special_tokens=False
    ):
        return "they have the same tokens, but cut a text into them differently"
    return None


def _tokens_among(ids: range, tokenizer: Any) -> list[str]:
    """Return the tokens that have these ids. Gemma's text models lack only its image token."""
    image_token = getattr(tokenizer, "image_token", None)
    tokens = {number: text for text, number in tokenizer.get_vocab().items()}
    return [tokens[number] for number in ids if number in tokens and tokens[number] != image_token]


def _shown(token: str | None) -> str:
    return "unknown" if token is None else json.dumps(token, ensure_ascii=False)
