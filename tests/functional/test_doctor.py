"""`nemo-rl doctor` names each fault that is planted, and no other."""

import re

import pytest

from fixtures import tiny
from tests.functional.launching import IN_PROCESS, TWO_WORKERS, doctor

VLLM = "policy.generation.backend=vllm"
REPLAY = "policy.router_replay.enabled=true"
BFLOAT16 = "policy.precision=bfloat16"
COARSE_VLLM = "policy.generation.vllm_cfg.precision=bfloat16"
SPLIT = (TWO_WORKERS, "policy.dtensor_cfg={expert_parallel_size: 2}")
ROUTING = r"expert routing\n.*\n.*router_replay"


def case(name, family, fault, report, *overrides):
    """Return a case. It is slow if it needs vLLM or several workers, and in-process otherwise."""
    if VLLM in overrides or TWO_WORKERS in overrides:
        return pytest.param(family, fault, overrides, report, id=name, marks=pytest.mark.slow)
    return pytest.param(family, fault, (*overrides, IN_PROCESS), report, id=name)


def first_differs(layer):
    return rf"unexplained\n(.*\n)+The first layer that differs is model.layers.{layer}\.\n"


CASES = [
    case("swapped", "llama", "swapped", r"weights\n.* 2 of.*\n.*1.*k_proj.weight\n.*v_proj"),
    case("swapped-vllm", "llama", "swapped", r"weights\n.* 1 of.*\n.*\.1\..*qkv_proj", VLLM),
    case("stale", "llama", "stale", r"weights\n.* differ from"),
    case("withheld", "llama", "withheld", r"weights\n.*unset or NaN:\n.*0.mlp.up_proj"),
    case("sampling", "qwen3_moe", "sampling", r"sampling.*\n.*\n.*=0.7 top_p=1 top_k=20,"),
    case("routing", "qwen3_5_moe", "routing", ROUTING),
    case("routing-ep2", "qwen3_5_moe", "routing", ROUTING, *SPLIT),
    case("replayed", "nemotron_h", "routing", "rounding", REPLAY),
    case("activation", "llama", "activation", first_differs("0.mlp")),
    case(
        "window-vllm-tp2",
        "gemma3",
        "overridden sliding_window 2",
        first_differs("0.self_attn"),
        *(VLLM, TWO_WORKERS, "policy.generation.vllm_cfg.tensor_parallel_size=2"),
        "policy.dtensor_cfg={tensor_parallel_size: 2, sequence_parallel: true}",
    ),
    case(
        "scale-vllm-pp2",
        "nemotron_h",
        "overridden routed_scaling_factor 9.0",
        first_differs("1.mixer"),
        *(VLLM, TWO_WORKERS, "policy.dtensor_cfg.pipeline_parallel_size=2"),
    ),
    case(
        "last-layer-cp2",
        "glm4_moe",
        "overridden routed_scaling_factor 9.0",
        first_differs("1.mlp"),
        *(TWO_WORKERS, BFLOAT16, "policy.dtensor_cfg.context_parallel_size=2"),
    ),
    case(
        "latent-vllm",
        "deepseek_v3",
        "overridden routed_scaling_factor 9.0",
        first_differs("1.mlp"),
        VLLM,
    ),
    case(
        "cap-vllm",
        "gemma4",
        "overridden final_logit_softcapping 9.0",
        r"unexplained\n(.*\n)+No layer stands out",
        VLLM,
    ),
    case("vllm-settings-unused", "llama", None, r"rounding\n.* in float32", COARSE_VLLM),
    case("bfloat16", "gemma3", None, "rounding", BFLOAT16),
    case("bfloat16-vllm", "llama", None, "rounding", BFLOAT16, VLLM),
    case("nucleus", "llama", "nucleus", r"sampling.*\n.*\n.*=1 top_p=0.95 top_k", BFLOAT16, VLLM),
    case("vllm", "nemotron_h", None, "rounding", VLLM),
]


@pytest.mark.parametrize(("family", "fault", "overrides", "report"), CASES)
def test_the_cause_is_named(tmp_path, family, fault, overrides, report):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", family))
    status = 0 if report.startswith("rounding") else 1
    done = doctor(config, *overrides, mismatch=fault, status=status)
    assert re.search(f"Cause: {report}", done.stdout) and "Traceback" not in done.stderr
    assert not (tmp_path / "results").exists() and not (tmp_path / "logs").exists()
    if fault != "withheld":
        rows = re.findall(r"^ +(-[\d.]+) +(-[\d.]+) .* after .*train.jsonl", done.stdout, re.M)
        gaps = [abs(float(generator) - float(trainer)) for generator, trainer in rows]
        assert len(gaps) == 8 and (gaps[0] > 0.01 or not status)
