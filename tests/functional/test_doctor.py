"""`nemo-rl doctor` names each fault that is planted, and no other."""

import re

import pytest

from fixtures import tiny
from tests.functional.command import NEMO_RL, WITH_MISMATCH, run

VLLM = "policy.generation.backend=vllm"
REPLAY = "policy.router_replay.enabled=true"
BFLOAT16 = "policy.precision=bfloat16"
SPLIT = ("cluster.gpus_per_node=2", "policy.dtensor_cfg={expert_parallel_size: 2}")


def case(name, family, fault, overrides, report, slow=True):
    return pytest.param(family, fault, overrides, report, id=name, marks=[pytest.mark.slow] * slow)


CASES = [
    case(
        "swapped",
        "llama",
        "swapped",
        (),
        r"weights\n.* 2 of.*\n.*1.*k_proj.weight\n.*v_proj",
        False,
    ),
    case("swapped-vllm", "llama", "swapped", (VLLM,), r"weights\n.* 1 of.*\n.*\.1\..*qkv_proj"),
    case("stale", "llama", "stale", (), r"weights\n.* differ from"),
    case("withheld", "llama", "withheld", (), r"weights\n.*unset or NaN:\n.*0.mlp.up_proj"),
    case("sampling", "qwen3_moe", "sampling", (), r"sampling.*\n.*\n.*=0.7 top_p=1 top_k=20,"),
    case("routing", "qwen3_5_moe", "routing", SPLIT, r"expert routing\n.*\n.*router_replay"),
    case("replayed", "nemotron_h", "routing", (REPLAY,), "rounding"),
    case("activation", "llama", "activation", (), "unexplained"),
    case("bfloat16", "gemma3", None, (BFLOAT16,), "rounding"),
    case("bfloat16-vllm", "llama", None, (BFLOAT16, VLLM), "rounding"),
    case("nucleus", "llama", "nucleus", (BFLOAT16, VLLM), r"sampling.*\n.*\n.*=1 top_p=0.95 top_k"),
    case("vllm", "nemotron_h", None, (VLLM,), "rounding"),
]


@pytest.mark.parametrize(("family", "fault", "overrides", "report"), CASES)
def test_the_cause_is_named(tmp_path, family, fault, overrides, report):
    config = tiny.write_config(tmp_path, tiny.save_model(tmp_path / "model", family))
    command, status = (*WITH_MISMATCH, fault) if fault else NEMO_RL, int(report != "rounding")
    done = run(*command, "doctor", "--config", config, *overrides, cwd=tmp_path, status=status)
    assert re.search(f"Cause: {report}", done.stdout) and "Traceback" not in done.stderr
    assert not (tmp_path / "results").exists() and not (tmp_path / "logs").exists()
    if fault != "withheld":
        rows = re.findall(r"^ +(-[\d.]+) +(-[\d.]+) .* after .*train.jsonl", done.stdout, re.M)
        gaps = [abs(float(generator) - float(trainer)) for generator, trainer in rows]
        assert len(gaps) == 8 and (gaps[0] > 0.01 or not status)
