"""Gemma2 mixes sliding and global attention, and caps both attention's scores and its logits."""

from nemo_rl.models.family import Family
from nemo_rl.parallel.tensor import AttentionTP, MlpTP

FAMILIES = [
    Family(
        model_types=("gemma2",),
        splits={"Gemma2Attention": AttentionTP(), "Gemma2MLP": MlpTP()},
        norms={"Gemma2RMSNorm": "zero-centered"},
        unusual_attention="capped attention scores",
        attends_in_chunks=True,
        caps_logits=True,
        refused=("use_bidirectional_attention",),
    )
]
