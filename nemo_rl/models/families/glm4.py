"""The dense GLM-4 fuses its MLP's gate and up projections, so TP splits the MLP by tokens."""

from nemo_rl.models.family import Family
from nemo_rl.parallel.tensor import AttentionTP, SequenceSharded

FAMILIES = [
    Family(
        model_types=("glm4",),
        splits={"Glm4Attention": AttentionTP(), "Glm4MLP": SequenceSharded()},
        norms={"Glm4RMSNorm": "plain"},
        partial_rotary="any",
    )
]
