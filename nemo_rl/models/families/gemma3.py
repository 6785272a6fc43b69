"""Gemma3 mixes sliding and global attention, and has a tied, scaled embedding."""

from dataclasses import replace

from nemo_rl.models.family import Family, Prefixes
from nemo_rl.models.layers.vision import GemmaTower
from nemo_rl.parallel.tensor import AttentionTP, MlpTP

_TEXT = Family(
    model_types=("gemma3_text",),
    splits={"Gemma3Attention": AttentionTP(), "Gemma3MLP": MlpTP()},
    norms={"Gemma3RMSNorm": "zero-centered"},
    refused=("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"),
)
_MULTIMODAL = replace(
    _TEXT,
    model_types=("gemma3",),
    ignored={"outer.logit_scale": (1,)},
    prefixes=(
        Prefixes("language_model.model.", "language_model.lm_head."),
        Prefixes("model.language_model."),
    ),
    tower=GemmaTower,
    towers={
        "vision_tower.vision_model.": "vision_tower",
        "vision_tower.": "vision_tower",
        "multi_modal_projector.": "multi_modal_projector",
        "model.vision_tower.vision_model.": "vision_tower",
        "model.vision_tower.": "vision_tower",
        "model.multi_modal_projector.": "multi_modal_projector",
    },
)
FAMILIES = [_TEXT, _MULTIMODAL]
