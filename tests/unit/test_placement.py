"""Which layouts the nodes can hold, and what is said when devices are missing."""

import itertools
import socket

import pytest

from nemo_rl.cli import main
from nemo_rl.cluster import placement, runtime
from nemo_rl.cluster.node import NodeProbe
from nemo_rl.config.common_sections import ClusterConfig
from nemo_rl.config.load import load_config
from nemo_rl.config.topology import check_groups
from nemo_rl.errors import UserError
from nemo_rl.parallel.layout import Layout

GRPO, SFT = "configs/grpo_math_1B.yaml", "configs/sft.yaml"


def layout(nodes, per_node, tp, cp, generation=None):
    """`generation` is its nodes, and its devices on each."""
    overrides = [
        f"cluster={{num_nodes: {nodes}, gpus_per_node: {per_node}}}",
        f"policy.dtensor_cfg={{tensor_parallel_size: {tp}, context_parallel_size: {cp}}}",
    ]
    if generation:
        resources = "{{num_nodes: {}, gpus_per_node: {}}}".format(*generation)
        overrides.append(f"policy.generation.colocated={{enabled: false, resources: {resources}}}")
    return overrides


@pytest.mark.parametrize(
    ("base", "overrides", "message"),
    [
        (SFT, layout(2, 8, 16, 1), "=16 is wider than a node (cluster.gpus_per_node=8); use 8 or"),
        (SFT, layout(2, 6, 1, 4), "groups of context_parallel_size=4 would straddle nodes"),
        (SFT, layout(4, 6, 4, 2), "groups of tensor_parallel_size=4 would straddle nodes"),
        (GRPO, layout(2, 8, 4, 2, (2, 4)), "tensor_parallel_size=4 x context_parallel_size=2 wo"),
        (
            GRPO,
            layout(3, 8, 4, 1, (2, 2)),
            "the policy has 8 and 6 devices; make the group's size 2 or 1, or give the policy a "
            "multiple of 4 on each node with cluster.gpus_per_node and policy.generation.colocated",
        ),
        (GRPO, layout(2, 8, 3, 1), "does not divide the 16 policy workers"),
        (GRPO, layout(2, 8, 4, 1, ("null", 2)), "needs policy.generation.colocated.resources.num"),
    ],
)
def test_groups_that_would_straddle_nodes_are_refused(base, overrides, message, capsys):
    assert main(["config", "--config", base, *overrides]) == 2
    assert message in capsys.readouterr().err


def test_a_row_wider_than_a_node_gets_a_notice_and_others_get_none(capsys):
    assert main(["config", "--config", GRPO, *layout(2, 8, 2, 2, (1, 4))]) == 0
    assert capsys.readouterr().err == ""
    assert main(["config", "--config", GRPO, *layout(2, 8, 4, 4)]) == 0
    assert capsys.readouterr().err.count("context parallelism crosses nodes") == 1
    assert main(["config", "--config", GRPO, *layout(1, 2, 2, 2)]) == 2
    assert "crosses nodes" not in capsys.readouterr().err


def test_a_layout_is_accepted_exactly_when_its_groups_are_within_nodes():
    sizes, verdicts = (1, 2, 3, 4, 8), set()
    for nodes, per_node in itertools.product((2, 3, 4), (4, 6)):
        for generation in (None, (1, 2), (2, 1), (2, 2), (1, per_node)):
            config = load_config(GRPO, layout(nodes, per_node, 1, 1, generation))
            homes = [device.node for device in config.policy_devices]
            shares = [homes.count(node) for node in set(homes)]
            for tp, cp in itertools.product(sizes, sizes):
                if len(homes) % (tp * cp):
                    continue
                size = tp * cp if tp * cp <= per_node else tp
                within = homes[::size] == homes[size - 1 :: size]
                verdicts.add(within)
                axes = Layout(tensor_parallel_size=tp, context_parallel_size=cp)
                if within:
                    check_groups(axes, shares, per_node)
                else:
                    with pytest.raises(ValueError, match="node"):
                        check_groups(axes, shares, per_node)
    assert verdicts == {True, False}


@pytest.mark.parametrize("address", ["http://127.0.0.1:8265", "ray://127.0.0.1:10001"])
def test_the_address_of_a_dashboard_or_of_ray_client_is_refused(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setattr(runtime.ray, "init", lambda *_, **__: pytest.fail("it was dialled"))
    with pytest.raises(UserError, match="RAY_ADDRESS=HEAD:PORT"):
        placement.choose_device_type(ClusterConfig())


def test_a_held_port_is_taken_and_yet_a_server_can_listen_on_it():
    probe = NodeProbe()
    port = probe.hold_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", port))
    socket.create_server(("127.0.0.1", port)).close()
