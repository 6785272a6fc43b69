"""These layouts and settings are shared by the test matrices, on CPU ranks and on a GPU."""

import pytest

TE = dict.fromkeys(("attn", "linear", "experts", "rms_norm"), "te")
"""As `policy.backend`, this gives every operation to Transformer Engine."""
SCOPES = ["attn", "moe_router", "moe_preprocess"]
"""As `policy.cuda_graph_scope`, this captures all that can be captured."""


def case(*values, quick=False, id=None):
    """Return one case of a matrix. It is in the slow tier unless it is `quick`."""
    return pytest.param(*values, marks=() if quick else pytest.mark.slow, id=id)


def axes(tp=1, sp=False, cp=1, ep=1, replicas=1, pp=1, virtual=1, **more):
    return {
        "tensor_parallel_size": tp,
        "sequence_parallel": sp,
        "context_parallel_size": cp,
        "expert_parallel_size": ep,
        "dp_replicate_size": replicas,
        "pipeline_parallel_size": pp,
        "virtual_pipeline_parallel_size": virtual,
        **more,
    }


SAVING = {"activation_checkpointing": True, "cpu_offload": True}
ASYNC_TP = axes(tp=2, sp=True, async_tensor_parallel=True)
LAYOUTS = {
    "one rank": (1, axes()),
    "fsdp3": (3, axes()),
    "hsdp2x2": (4, axes(replicas=2)),
    "checkpointed": (2, axes(activation_checkpointing=True)),
    "offloaded": (2, axes(cpu_offload=True)),
    "tp2": (2, axes(tp=2)),
    "tp4 above the kv heads": (4, axes(tp=4)),
    "tp2 sp": (2, axes(tp=2, sp=True)),
    "cp2": (2, axes(cp=2)),
    "cp4 above the kv heads": (4, axes(cp=4)),
    "ep2": (2, axes(ep=2)),
    "ep8": (8, axes(ep=8)),
    "tp2 ep2 without sp": (2, axes(tp=2, ep=2)),
    "tp2 sp cp2 ep2": (4, axes(tp=2, sp=True, cp=2, ep=2)),
    "fsdp2 tp2 cp2 ep2 without sp": (8, axes(tp=2, cp=2, ep=2)),
    "hsdp2x2 tp2 sp ep2": (8, axes(replicas=2, tp=2, sp=True, ep=2)),
    "fsdp2 tp2 sp cp2 ep4": (8, axes(tp=2, sp=True, cp=2, ep=4)),
    "fsdp2 tp2 sp cp2 ep2 saving": (8, axes(tp=2, sp=True, cp=2, ep=2, **SAVING)),
    "pp2": (2, axes(pp=2)),
    "pp2 tp2 sp cp2 ep2": (8, axes(pp=2, tp=2, sp=True, cp=2, ep=2)),
    "ep4 fused": (4, axes(ep=4, dispatcher="fused")),
    "ep2 fused pp2 tp2 sp saving": (
        8,
        axes(pp=2, tp=2, sp=True, ep=2, dispatcher="fused", **SAVING),
    ),
    "ep4 fused tp2 cp2 without sp": (4, axes(tp=2, cp=2, ep=4, dispatcher="fused")),
    "async tp4 above the kv heads": (4, ASYNC_TP | axes(tp=4, sp=True)),
    "async tp2 pp2 cp2 ep2 saving": (8, ASYNC_TP | axes(tp=2, sp=True, pp=2, cp=2, ep=2, **SAVING)),
}
EVERYTHING = axes(tp=2, sp=True, cp=2, ep=2, activation_checkpointing=True)
"""This layout uses every axis on 4 ranks."""


# These changes give a tiny model enough blocks for interleaved stages.
DEEP = {
    "llama": {"num_hidden_layers": 6},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "full_attention"] * 3,
    },
    "qwen3_5_moe": {
        "num_hidden_layers": 6,
        "layer_types": ["linear_attention", "full_attention"] * 3,
    },
    "nemotron_h": {"num_hidden_layers": 7, "hybrid_override_pattern": "ME*-EM*"},
}
