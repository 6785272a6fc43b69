"""These tests join a Ray cluster of two worker nodes, whose head holds only the controller."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from fixtures import tiny
from nemo_rl.checkpoint.dcp import read_weights
from tests.functional.command import NEMO_RL, ROOT, metrics, run
from tests.functional.launching import WITH_FAULTS, grpo
from tests.functional.nodes import ray_nodes
from tests.functional.outputs import samples

pytestmark = pytest.mark.slow

# This optimizer lies in the working folder, and notes by a relative path where its worker is.
WITNESS = """
import json, pathlib, ray, torch
from nemo_rl.parallel.mesh import axis, default_group

class AdamW(torch.optim.AdamW):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        group = torch.distributed.get_process_group_ranks(axis(default_group(), "cpu", 2).group)
        seen = {"node": ray.util.get_node_ip_address(), "tp": group}
        pathlib.Path(f"rank_{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
"""
RELATIVE = (
    "checkpointing.checkpoint_dir=results",
    "env.python.reward=reward.py:digits",
    "data.train.data_path=train.jsonl",
)
TP2 = "policy.dtensor_cfg.tensor_parallel_size=2"


def devices(nodes, per_node, generating):
    """Return the overrides. `generating` holds generation's nodes and its devices on each."""
    resources = "{{num_nodes: {}, gpus_per_node: {}}}".format(*generating)
    return (
        f"cluster={{num_nodes: {nodes}, gpus_per_node: {per_node}}}",
        f"policy.generation.colocated={{enabled: false, resources: {resources}}}",
    )


def with_gpus(count, name):
    return {"num_gpus": count, "resources": {f"accelerator_type:{name}": 1}}


@pytest.fixture(scope="module")
def nodes():
    with ray_nodes(with_gpus(2, "H100"), with_gpus(4, "H200")) as started:
        yield started


def train(folder, model_folder, *overrides, on=None):
    command = (*on.inside(folder), *NEMO_RL) if on else NEMO_RL
    grpo(tiny.write_config(folder, model_folder), *RELATIVE, *overrides, command=command)
    return folder


@pytest.fixture(scope="module")
def runs(nodes, tmp_path_factory, model_folder):
    """Two runs share the cluster and must not clash over ports. The same two then use one node."""
    names = ("both", "apart", "both_1", "apart_1")
    folders = {name: tmp_path_factory.mktemp(name) for name in names}
    (folders["both"] / "witness.py").write_text(WITNESS)
    witness = "policy.optimizer.name=witness.AdamW"
    plans = {
        "both": (nodes, *devices(2, 3, (2, 1)), TP2, witness),
        "apart": (nodes, *devices(2, 1, (1, 1))),
        "both_1": (None, *devices(1, 3, (1, 2))),
        "apart_1": (None, *devices(1, 2, (1, 1))),
    }
    for pair in (("both", "apart"), ("both_1", "apart_1")):
        with ThreadPoolExecutor() as pool:
            started = []
            for name in pair:
                cluster, *overrides = plans[name]
                started.append(
                    pool.submit(train, folders[name], model_folder, *overrides, on=cluster)
                )
        assert all(future.result() for future in started)
    return folders


@pytest.mark.parametrize("name", ["both", "apart"], ids=["policy-on-both", "generation-apart"])
def test_two_nodes_give_the_results_of_one(runs, model_folder, name):
    two, one = runs[name], runs[f"{name}_1"]
    for step in (1, 2):
        responses = [sample["response"] for sample in samples(two, step)]
        assert responses == [sample["response"] for sample in samples(one, step)]
        ours, theirs = metrics(two)[step], metrics(one)[step]
        assert ours["train/grad_norm"] == pytest.approx(theirs["train/grad_norm"], rel=1e-4)
        assert ours["train/token_mult_prob_error"] < 1.001
    start = load_file(model_folder / "model.safetensors")
    weights = "results/step_2/policy/weights"
    saved = [read_weights(folder / weights, set(start)) for folder in (two, one)]
    torch.testing.assert_close(*saved, atol=3e-4, rtol=0)  # That is a tenth of one update.
    assert all((saved[0][key] - start[key]).abs().max() > 3e-3 for key in start)


def test_tp_groups_stay_within_nodes_that_generation_takes_a_part_of(runs):
    seen = [json.loads((runs["both"] / f"rank_{rank}.json").read_text()) for rank in range(4)]
    homes = {frozenset(seen[rank]["node"] for rank in worker["tp"]) for worker in seen}
    assert homes == {frozenset(["127.0.0.11"]), frozenset(["127.0.0.12"])}


def test_a_loss_that_a_node_cannot_import_is_refused_before_a_model_loads(nodes, config_file):
    (config_file.parent / "own.py").write_text(
        "import ray\n"
        "if ray.is_initialized() and ray.util.get_node_ip_address() == '127.0.0.12':\n"
        "    import installed_elsewhere\n"
        "def loss(logprobs): return -logprobs\n"
    )
    command = (*nodes.inside(config_file.parent), *NEMO_RL)
    overrides = *devices(2, 3, (2, 1)), "loss_fn.path=own.py:loss"
    said = grpo(config_file, *overrides, command=command, status=2).stderr
    assert "on the node 127.0.0.12, loss_fn.path=own.py:loss" in said and "Kernels" not in said


def test_what_a_controller_meets_on_a_joined_cluster(nodes, tmp_path):
    tests = (sys.executable, "-m", "pytest", "tests/functional/on_the_head.py")
    own_mounts = ("unshare", "--mount")
    run(*nodes.inside(ROOT), *own_mounts, *tests, f"--basetemp={tmp_path / 'head'}", cwd=ROOT)


def test_vllm_has_a_node_that_joins_late_and_a_killed_worker_is_replaced(config_file, tmp_path):
    vllm = (*devices(2, 1, (1, 1)), "policy.generation.backend=vllm", "checkpointing.save_period=1")
    words = (*WITH_FAULTS, "2 kill policy 0", "grpo", "--config", config_file, *vllm)
    with (
        ray_nodes({}) as nodes,
        subprocess.Popen(
            [*nodes.inside(tmp_path), *words], stderr=subprocess.PIPE, text=True
        ) as job,
    ):
        assert any("to join: cluster.num_nodes=2, but Ray has 1" in line for line in job.stderr)
        nodes.add()
        said = job.stderr.read()
        print(said)
    assert job.returncode == 0
    assert "policy 0 died" in said and f"Restart 1 of 2, from {tmp_path}/results/step_1" in said
    errors = {step: line["train/token_mult_prob_error"] for step, line in metrics(tmp_path).items()}
    assert errors == pytest.approx({1: 1, 2: 1}, abs=1e-3)
    assert (tmp_path / "results/step_2").is_dir()
