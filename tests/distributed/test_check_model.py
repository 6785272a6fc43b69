"""`nemo-rl check-model` passes right models, and names the layer in which a fault is planted."""

import json
import re
from functools import partial

import pytest

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.cluster import local_ranks
from nemo_rl.diagnostics.check_model import command, comparison
from nemo_rl.models.layers import attention, experts, recurrent
from nemo_rl.plan.shapes import ARCHITECTURES
from tests.distributed import ranks  # noqa: F401 (It makes the ranks start quickly.)
from tests.distributed.cases import case

GEMMA3 = ARCHITECTURES["google/gemma-3-1b-it"]
QWEN3_5 = ARCHITECTURES["Qwen/Qwen3.5-35B-A3B"] | {"num_hidden_layers": 8}
NEMOTRON = ARCHITECTURES["nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"]


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    """Give a function that runs the command on a config, and returns its status and output."""
    monkeypatch.setattr(local_ranks, "start_fork_server", lambda _: None)

    def run(config, *flags, fault=None):
        (tmp_path / "config.json").write_text(json.dumps(config))
        if fault:
            monkeypatch.setattr(command, "errors_on_rank", partial(_with_fault, fault))
        status = main(["check-model", str(tmp_path), *flags])
        return status, "".join(capsys.readouterr())

    return run


def _with_fault(fault, config):
    fault()
    return comparison.errors_on_rank(config)


def lost_window():
    attend = attention._attend_whole_row
    attention._attend_whole_row = lambda kernel, row, scale, _, *states: attend(
        kernel, row, scale, None, *states
    )


def lost_decay():
    mixed = recurrent.GatedDeltaNet._mixed
    recurrent.GatedDeltaNet._mixed = lambda self, inputs, log_decay, *rest: mixed(
        self, inputs, 0 * log_decay, *rest
    )


def untrained_experts():
    """The forward pass stays right, and no gradient reaches the experts' last matmul."""

    def linear(self, name, tokens, counts):
        weight = getattr(self, name)
        weight = weight.detach() + 0 * weight if name == "down_proj" else weight
        return self.grouped_linear(tokens, weight, counts)

    experts.Experts._linear = linear


def crash():
    experts.Experts._linear = None


@pytest.mark.parametrize("name", [case(name) for name in ARCHITECTURES if "Base" not in name])
def test_a_real_model_passes_under_the_most_axes_that_it_allows(check, name):
    status, output = check(ARCHITECTURES[name])
    assert status == 0 and "--pp 2" in output, output


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "phi3"])
def test_a_tiny_model_passes(check, family):
    config = tiny.model_config(family).to_dict()
    status, output = check(config, *(["--tp", "2"] if family in tiny.FAMILIES else []))
    assert status == 0, output


@pytest.mark.slow
def test_qwen3_next_passes_with_dense_blocks_and_unnormalized_routing(check):
    config = {"model_type": "qwen3_next", "decoder_sparse_step": 2, "norm_topk_prob": False}
    status, output = check(config, "--tp", "2", "--ep", "2")
    assert status == 0, output


def test_a_right_model_passes_under_the_axes_that_are_asked_for(check):
    """Its limit on the time step is beyond float32, as a real model's is."""
    config = NEMOTRON | {"hybrid_override_pattern": "ME*ME", "time_step_limit": [0.0, 1e308]}
    status, output = check(config, "--cp", "2", "--ep", "2")
    assert status == 0 and "on 2 CPU rank(s): --cp 2 --ep 2\n" in output, output


@pytest.mark.parametrize(
    ("config", "flags", "fault", "finding"),
    [
        case(GEMMA3, "--dp 1", lost_window, "output of model.layers.0.self_attn is the first"),
        case(QWEN3_5, "--tp 2 --sp --pp 2", lost_decay, "output of model.layers.0.linear_attn is"),
        case(
            {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 3},
            "--cp 2 --pp 2",
            lost_window,
            "output of model.layers.3.self_attn is the first",
        ),
        (QWEN3_5, "--dp 1", untrained_experts, "gradient of model.layers.3.mlp.experts.down_proj"),
        case(QWEN3_5, "--ep 2", crash, "(?s)the trainer's pass failed: .*not callable"),
    ],
)
def test_a_planted_fault_fails_and_is_named(check, config, flags, fault, finding):
    status, output = check(config, *flags.split(), fault=fault)
    assert status == 1 and re.search(finding, output), output


@pytest.mark.parametrize(
    ("config", "flags", "reason"),
    [
        (
            {"model_type": "vaultgemma", "num_hidden_layers": 2},
            "",
            "vaultgemma model, which is not supported: it scales or caps",
        ),
        (GEMMA3 | {"quantization_config": {"bits": 4}}, "", "is quantized"),
        (GEMMA3, "--tp 8", "tensor_parallel_size=8 does not divide the 4 attention heads"),
        (GEMMA3, "--ep 2", "expert_parallel_size=2 needs experts"),
        (GEMMA3, "--dp 64", "takes 64 processes"),
    ],
)
def test_what_a_run_would_refuse_gets_the_same_reason(check, config, flags, reason):
    status, output = check(config, *flags.split())
    assert status == 2 and reason in output, output
