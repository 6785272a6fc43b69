r"""NVIDIA's NeMo Automodel is the peer in `benchmarks.training_pass`.

It pins other versions of our dependencies, so install it into a folder of its own, after `uv sync`.
It then runs on our torch, transformers and fla. The two variables spare mamba-ssm its CUDA build:

MAMBA_FORCE_BUILD=TRUE MAMBA_SKIP_CUDA_BUILD=TRUE uv pip install --target results/automodel \
    --no-deps --no-build-isolation \
    nemo-automodel==0.7.0 cut-cross-entropy==25.1.1 mamba-ssm==2.3.2.post1

Its own models run all in bfloat16, with grouped matmuls for the experts, fla's delta rule and
mamba_ssm's scan. They start from transformers' initial weights, so they route tokens as ours do.
Two libraries that it can use are missing, since both must be compiled: Transformer Engine, and
causal_conv1d, for which fla's Triton convolution stands in. Its fused loss runs in its compiled
form, because its default form passes arguments that this cut-cross-entropy does not take.
"""

import copy
import gc
import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

VERSIONS = {"nemo-automodel": "0.7.0", "cut-cross-entropy": "25.1.1", "mamba-ssm": "2.3.2.post1"}
# For each of transformers' model types, these are the module and the class of the peer's model.
MODELS = {
    "qwen3_5_moe": ("qwen3_5_moe.model", "Qwen3_5MoeForCausalLM"),
    "nemotron_h": ("nemotron_v3.model", "NemotronHForCausalLM"),
}
# For each loss, these are its module, its class and its settings. `masked` does not upcast the
# logits, as in the peer's own benchmark recipes.
LOSSES = {
    "fused": ("linear_ce", "FusedLinearCrossEntropy", {"impl": "torch_compile"}),
    "chunked": ("chunked_ce", "ChunkedCrossEntropy", {"chunk_len": 4096}),
    "masked": ("masked_ce", "MaskedCrossEntropy", {"fp32_upcast": False}),
}
COMPILED = "+compiled"
VARIANTS = [loss + blocks for blocks in ("", COMPILED) for loss in LOSSES]
CHECKED_TOKENS = 512
# The peer's logits may be this many times as far from float32's as transformers' own are in
# bfloat16. That rounding is 0.11 for Qwen3.5's slice, and two unrelated models are 1.4 apart.
TOLERANCE = 1.5

Outcome = tuple[float, float]
Timer = Callable[[str, Callable[[Tensor], None]], Outcome]


def check_installed(folder: Path) -> None:
    """Exit unless `folder` holds the pinned versions of the peer and its libraries."""
    found = {
        package.name.replace("_", "-"): package.version
        for package in distributions(path=[str(folder)])
    }
    if missing := [f"{name}=={pin}" for name, pin in VERSIONS.items() if found.get(name) != pin]:
        sys.exit(f"{folder} lacks {', '.join(missing)}. benchmarks/automodel.py has the command.")


def fastest(
    config: transformers.PreTrainedConfig,
    device: torch.device,
    folder: Path,
    variants: Sequence[str] | None,
    timed: Timer,
) -> Outcome:
    """Time each of `variants`, and return the best one's tokens a second and peak memory.

    By default it times each loss, and then the fastest again with every block compiled. A variant
    that fails, as one may for lack of memory, is reported and left out.
    """
    model = checked_model(config, device, folder)
    outcomes: dict[str, Outcome] = {}

    def attempt(variant: str) -> None:
        if variant.endswith(COMPILED):
            for block in model.model.layers.values():
                block.compile()
        try:
            run = training_pass(model, variant.removesuffix(COMPILED), device)
            outcomes[variant] = timed(f"automodel {variant}", run)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            print(f"automodel {variant} failed: {type(error).__name__}: {reason}", flush=True)
        model.zero_grad()
        gc.collect()

    # Blocks stay compiled once they are, so those variants come last.
    for variant in sorted(variants or LOSSES, key=VARIANTS.index):
        attempt(variant)
    if not outcomes:
        sys.exit("No variant of Automodel ran.")
    if not variants:
        attempt(max(outcomes, key=outcomes.__getitem__) + COMPILED)
    best = max(outcomes, key=outcomes.__getitem__)
    print(f"Automodel's best is {best}, at {outcomes[best][0]:,.0f} tokens/s.", flush=True)
    return outcomes[best]


def training_pass(model: Any, loss_name: str, device: torch.device) -> Callable[[Tensor], None]:
    """Return a function that runs forward and backward. Its first call checks the gradients."""
    module, name, settings = LOSSES[loss_name]
    loss = _peer(f"loss.{module}", name)(**settings)
    checked = False

    def run(tokens: Tensor) -> None:
        nonlocal checked
        ids = tokens[None].to(device)
        labels, count = F.pad(ids[:, 1:], (0, 1), value=-100), len(tokens) - 1
        if loss_name == "masked":
            loss(model(input_ids=ids).logits, labels, num_label_tokens=count).backward()
        else:
            hidden = model(input_ids=ids, logits_to_keep=1, output_hidden_states=True).hidden_states
            hidden = hidden[-1] if isinstance(hidden, tuple | list) else hidden
            loss(hidden, labels, model.lm_head.weight, num_label_tokens=count).backward()
        if not checked:
            _check_gradients(model)
            checked = True
        model.zero_grad()

    return run


def checked_model(config: transformers.PreTrainedConfig, device: torch.device, folder: Path) -> Any:
    """Build the peer's model, and exit unless it computes the same function as transformers'."""
    text = copy.deepcopy(config.get_text_config())
    text.dtype, text.use_cache = torch.bfloat16, False
    # transformers picks its kernels as it builds this, before it could find the peer's libraries.
    with device:
        stock = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(text))
    sys.path.append(str(folder.absolute()))
    model = _build(config.model_type, text, device)
    _copy_weights(model, stock)
    ids = torch.randint(3, text.vocab_size, (1, CHECKED_TOKENS), device=device)
    # Code that was compiled for this length would be compiled again for any length, and be slower.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        in_bfloat16 = [each(input_ids=ids).logits.float().cpu() for each in (model, stock)]
        # On the GPU, fla would tune all its kernels again for float32.
        exact = stock.cpu().float()(input_ids=ids.cpu()).logits
    error, rounding = (
        ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median().item()
        for logits in in_bfloat16
    )
    print(
        f"At the median, Automodel's logits are {error:.4f} from transformers' in float32, and "
        f"transformers' own in bfloat16 are {rounding:.4f}.",
        flush=True,
    )
    if not error < TOLERANCE * rounding:
        sys.exit(f"That is over {TOLERANCE} times as far, so it computes another function.")
    return model


def _peer(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"nemo_automodel.components.{module}"), name)


def _build(model_type: str, text: transformers.PreTrainedConfig, device: torch.device) -> Any:
    if model_type == "nemotron_h":
        _prepare_mamba_ssm()
    else:
        _prepare_qwen3_5()
    backend = _peer("models.common", "BackendConfig")(
        attn="sdpa",
        linear="torch",
        rms_norm="torch",
        rope_fusion=False,
        experts="torch_mm",
        dispatcher="torch",
        enable_hf_state_dict_adapter=False,
    )
    module, name = MODELS[model_type]
    with device:
        # Our side has no MTP head and no auxiliary loss.
        model = _peer(f"models.{module}", name)(
            text, backend=backend, num_nextn_predict_layers=0, moe_overrides={"aux_loss_coeff": 0.0}
        )
        model.initialize_weights(device, torch.bfloat16)
    for layer in model.modules():
        if hasattr(layer, "chunk_gated_delta_rule"):
            vars(layer)["causal_conv1d_fn"] = _convolve_channels_first
    return model.to(device).train()


@torch.no_grad()
def _copy_weights(model: nn.Module, stock: nn.Module) -> None:
    """Copy every tensor by its name. The peer holds its experts as [experts, in, out]."""
    source = stock.state_dict()
    for name, tensor in model.state_dict().items():
        if name.endswith("_extra_state"):
            continue
        plain = name.replace("._fp32_params", "")
        candidates = (
            plain,
            plain.replace("embed_tokens", "embeddings").replace("model.norm.", "model.norm_f."),
            plain.replace("shared_experts", "shared_expert"),
            plain.replace("gate_and_up_projs", "gate_up_proj").replace("down_projs", "down_proj"),
            plain.replace("gate_and_up_projs", "up_proj"),
        )
        weight = source[next((each for each in candidates if each in source), name)]
        tensor.copy_(weight.mT if name.endswith("_projs") else weight)


def _check_gradients(model: nn.Module) -> None:
    for name, weight in model.named_parameters():
        if weight.grad is None or not weight.grad.isfinite().all():
            raise ArithmeticError(f"{name} has no finite gradient")


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Apply a causal convolution, and then SiLU, to `x` [batch, tokens, channels]."""
    if x.is_cuda:
        from fla.modules.causal_conv1d.ops import causal_conv1d

        return causal_conv1d(x=x.contiguous(), weight=weight, bias=bias, activation=activation)[0]
    padded = F.conv1d(x.mT, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    return F.silu(padded[..., : x.shape[1]]).mT


@torch.compiler.disable
def _convolve_channels_first(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "silu", **_: Any
) -> Tensor:
    return _convolve(x.mT, weight, bias, activation).mT


def _prepare_qwen3_5() -> None:
    """Restore a class of outputs that the peer imports, and that transformers 5.27 has dropped."""
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as modeling

    @dataclass
    class Output(modeling.Qwen3_5MoeBaseModelOutputWithPast):
        rope_deltas: Tensor | None = None

    modeling.Qwen3_5MoeModelOutputWithPast = Output


def _prepare_mamba_ssm() -> None:
    """Let mamba_ssm's Triton kernels run without any CUDA extension."""
    # The package's __init__ imports an extension, so the package is registered without running it.
    sys.modules["mamba_ssm"] = importlib.util.module_from_spec(
        importlib.util.find_spec("mamba_ssm")
    )
    kernels = importlib.import_module("mamba_ssm.ops.triton.ssd_combined")
    kernels.mamba_split_conv1d_scan_combined = _mamba_mixer


@torch.compiler.disable
def _mamba_mixer(
    projected: Tensor,
    conv_weight: Tensor,
    conv_bias: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    *,
    D: Tensor,
    chunk_size: int,
    activation: str,
    headdim: int,
    ngroups: int,
    rmsnorm_weight: Tensor,
    rmsnorm_eps: float,
    outproj_weight: Tensor,
    outproj_bias: Tensor | None,
    dt_limit: Sequence[float] = (0.0, float("inf")),
    **_: Any,
) -> Tensor:
    """Run the four parts of mamba_ssm's combined call, which itself needs causal_conv1d."""
    from mamba_ssm.ops.triton import layernorm_gated, ssd_combined

    heads, width = len(A), len(A) * headdim
    states = (len(conv_weight) - width) // 2
    z, xBC, dt = projected.split([width, len(conv_weight), heads], -1)
    x, B, C = _convolve(xBC, conv_weight, conv_bias, activation).split([width, states, states], -1)
    x, B, C = x.unflatten(-1, (heads, -1)), *(each.unflatten(-1, (ngroups, -1)) for each in (B, C))
    if x.is_cuda:
        scan = partial(ssd_combined.mamba_chunk_scan_combined, dt_limit=tuple(dt_limit))
        norm = layernorm_gated.rmsnorm_fn
    else:
        scan, norm = ssd_combined.ssd_chunk_scan_combined_ref, layernorm_gated.rms_norm_ref
        x, B, C = x.float(), B.float(), C.float()
    y = scan(x, dt, A, B, C, chunk_size, D=D, dt_bias=dt_bias, dt_softplus=True)
    y = norm(
        y.flatten(2).to(z.dtype),
        rmsnorm_weight,
        None,
        z=z,
        eps=rmsnorm_eps,
        group_size=width // ngroups,
        norm_before_gate=False,
    )
    return F.linear(y, outproj_weight, outproj_bias)
