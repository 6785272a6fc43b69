"""A layout is accepted only if it fits the model and the ranks."""

import random
import re
from dataclasses import replace

import pytest

from nemo_rl.cli import main
from nemo_rl.errors import UserError
from nemo_rl.parallel.layout import Dimensions, Layout, check_layout

MODEL = Dimensions(
    "qwen", True, query_heads=24, kv_heads=6, mlp_widths=frozenset([100]), experts=12, blocks=8
)


def refusal(ranks, **sizes):
    with pytest.raises(UserError) as caught:
        check_layout(Layout(**sizes), ranks, MODEL)
    return str(caught.value)


@pytest.mark.parametrize(
    ("ranks", "sizes", "clash", "nearest"),
    [
        (
            16,
            {"context_parallel_size": 3},
            "context_parallel_size=3 does not divide the 16 policy workers",
            "context_parallel_size=4",
        ),
        (
            16,
            {"tensor_parallel_size": 2, "context_parallel_size": 8},
            "tensor_parallel_size=2 x context_parallel_size=8 does not divide the 24 attention",
            "context_parallel_size=4",
        ),
        (
            4,
            {"tensor_parallel_size": 4},
            "nor a multiple of the 6 key-value",
            "tensor_parallel_size=2",
        ),
        (6, {"tensor_parallel_size": 3}, "the MLP width 100", "tensor_parallel_size=2"),
        (
            8,
            {"expert_parallel_size": 8},
            "does not divide the 12 experts",
            "expert_parallel_size=4",
        ),
        (
            4,
            {"dp_replicate_size": 2, "expert_parallel_size": 4},
            "dp_replicate_size=2 x expert_parallel_size=4 does not divide the 4 policy workers",
            "dp_replicate_size=1",
        ),
    ],
)
def test_a_refusal_names_the_clash_and_the_nearest_layouts(ranks, sizes, clash, nearest):
    cause, *options = refusal(ranks, **sizes).split("\n  ")
    assert clash in cause and nearest in options


def test_every_layout_that_is_suggested_is_accepted():
    draw, suggested = random.Random(0), 0
    names = [name for name in Layout.__annotations__ if name.endswith("_size")]
    for _ in range(60):
        ranks = draw.choice([1, 2, 6, 8, 12, 16])
        layout = Layout(**{name: draw.choice([1, 1, 2, 3, 4, 8]) for name in names})
        try:
            check_layout(layout, ranks, MODEL)
        except UserError as error:
            options = str(error).split("\n  ")[1:]
        else:
            continue
        assert options
        for option in options:
            changes = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", option)}
            check_layout(replace(layout, **changes), ranks, MODEL)
            suggested += 1
    assert suggested > 60


def test_the_config_command_checks_the_ranks_with_no_model(capsys):
    assert main(["config", "policy.dtensor_cfg.tensor_parallel_size=2"]) == 2
    assert "does not divide the 1 policy workers" in capsys.readouterr().err
