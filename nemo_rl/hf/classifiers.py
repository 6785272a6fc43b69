"""This module knows how transformers describes a model with a score head: a sequence classifier."""

from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from nemo_rl.errors import UserError
from nemo_rl.models.families import FAMILIES

_CLASSES = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
_SUFFIX = "ForSequenceClassification"


def is_classifier(raw: dict[str, Any]) -> bool:
    """Say whether the content of a config.json describes a sequence classifier."""
    return any(name.endswith(_SUFFIX) for name in raw.get("architectures") or ())


def check_has_classifier(model_type: str, model_name: str) -> None:
    """Refuse a type of model that transformers cannot load as a sequence classifier."""
    if model_type not in _CLASSES:
        supported = ", ".join(name for name in FAMILIES if name in _CLASSES)
        raise UserError(
            f"{model_name} is a {model_type} model, for which transformers has no sequence "
            f"classifier, so nothing could load it as a reward model; use one of {supported}"
        )


def as_classifier(raw: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a config.json, changed to describe a classifier with one output.

    A critic may be of a type for which transformers has no such class. Its name is then made up.
    """
    architecture = _CLASSES.get(raw["model_type"], raw["model_type"] + _SUFFIX)
    kept = {key: value for key, value in raw.items() if key != "num_labels"}
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return kept | {"architectures": [architecture]} | labels


def with_pad_token(raw: dict[str, Any], pad_token_id: int | None) -> dict[str, Any]:
    """Return the content of a config.json with this pad token.

    A classifier scores the last token that is not the pad token of its config. If the tokenizer
    padded with another, it would score the padding.
    """
    if "text_config" in raw:
        raw = raw | {"text_config": with_pad_token(raw["text_config"], pad_token_id)}
    return raw | {"pad_token_id": pad_token_id}
