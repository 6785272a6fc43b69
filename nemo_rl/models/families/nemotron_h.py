"""NemotronV3 has one `mixer` in each block: Mamba2, attention, experts or an MLP."""

import math
from typing import Any

from nemo_rl.models.family import Family, MtpLayout, Prefixes
from nemo_rl.models.layers.experts import PlainExperts
from nemo_rl.models.layers.recurrent import Mamba2
from nemo_rl.models.layers.shared_expert import nemotron_forward
from nemo_rl.parallel.tensor import AttentionTP, MlpTP, SequenceSharded


def _mtp(config: Any) -> MtpLayout | None:
    if not (blocks := config.mtp_layers_block_type * config.num_nextn_predict_layers):
        return None
    return MtpLayout(
        depth=config.num_nextn_predict_layers,
        blocks={"layers_block_type": blocks},
        embedding_norm="mtp.layers.0.enorm",
        hidden_norm="mtp.layers.0.hnorm",
        join="mtp.layers.0.eh_proj",
        last_norm=f"mtp.layers.{len(blocks) - 1}.final_layernorm",
    )


FAMILIES = [
    Family(
        model_types=("nemotron_h",),
        splits={
            "NemotronHAttention": AttentionTP(),
            "NemotronHMamba2Mixer": SequenceSharded(),
            "NemotronHMoE": SequenceSharded(),
            "NemotronHMLP": MlpTP(inputs=("up_proj",)),
        },
        swaps={"NemotronHMamba2Mixer": Mamba2, "NemotronHExperts": PlainExperts},
        overlapped={"NemotronHMoE": nemotron_forward},
        routers={"NemotronHTopkRouter": "sigmoid"},
        norms={"NemotronHRMSNorm": "plain"},
        float32_weights=(".A_log", ".dt_bias", ".D", ".e_score_correction_bias"),
        not_in_peft=("out_proj",),
        refused=("sliding_window",),
        ignored={
            "attention_bias": (False,),
            "mamba_proj_bias": lambda config: (False, config.use_bias),
            "n_shared_experts": (1,),
            "tie_word_embeddings": (False,),
        },
        vllm_needs={
            "time_step_limit": ([0.0, math.inf],),
            "mlp_hidden_act": ("relu2",),
            # vLLM's shared experts have no bias.
            "mlp_bias": lambda config: (False, "moe" not in config.layers_block_type),
        },
        partial_rotary="any",  # It has no rotary embedding.
        prefixes=(Prefixes("backbone."), Prefixes()),
        mtp=_mtp,
        vllm_args={"moe_backend": "triton"},
    )
]
