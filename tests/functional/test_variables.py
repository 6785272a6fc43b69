"""These tests check that a recipe's env_vars reach the processes of its workers."""

import json
from contextlib import ExitStack

import pytest

from nemo_rl.cli import main
from tests.functional.command import ROOT
from tests.functional.launching import WITH_FAULTS, grpo
from tests.functional.nodes import ray_nodes

SECRET = "hf_Zq81mVx0PlantedValue"
# Python imports this before any code of ours or of Ray's. Like Transformer Engine, it reads its
# variables once; it looks again at the first import of a library that might have read them.
WITNESS = """
import json, os, pathlib, sys

def variables():
    return {name: value for name, value in os.environ.items() if name.startswith("WITNESS_")}

AT_START = variables()

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name in ("torch", "transformers", "triton", "transformer_engine", "vllm"):
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            node = sys.modules["ray"].util.get_node_ip_address()
            seen = json.dumps({"start": AT_START, "import": variables(), "node": node})
            pathlib.Path(__file__).with_name(f"{os.getpid()}.json").write_text(seen)

sys.meta_path.insert(0, Finder())
"""


def recipe_variables(folder, role):
    return {
        "PYTHONPATH": f"{folder}:{ROOT}",
        "WITNESS_ROLE": role,
        "WITNESS_FUSED": "a b",
        "WITNESS_GRAPH_PASS": "fuse",  # It only looks like a secret.
        "WITNESS_TOKEN": SECRET,
        "WITNESS_JUDGE": "Kq27-no-secret-by-name",
    }


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_they_reach_each_worker_before_any_import_and_are_logged(config_file, tmp_path, nodes):
    """On two nodes, they must also reach the workers of a restart."""
    folder = tmp_path / "witness"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(WITNESS)
    keys = {"policy": "policy.dtensor_cfg", "generator": "policy.generation.vllm_cfg"}
    configured = {role: recipe_variables(folder, role) for role in keys}
    overrides = [f"{key}.env_vars={json.dumps(configured[role])}" for role, key in keys.items()]
    with ExitStack() as stack:
        options = {}
        if nodes == 2:
            inside = stack.enter_context(ray_nodes({}, {})).inside(tmp_path)
            options["command"] = (*inside, *WITH_FAULTS, "1 kill policy 1")
        steps = "grpo.max_num_steps=1"
        done = grpo(config_file, *overrides, steps, f"cluster.num_nodes={nodes}", **options)

    seen = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    starts = 1 + done.stderr.count("Restart 1 of")
    assert starts == nodes
    for role, variables in configured.items():
        workers = [worker for worker in seen if worker["start"].get("WITNESS_ROLE") == role]
        assert len(workers) == nodes * starts
        assert len({worker["node"] for worker in workers}) == nodes
        for worker in workers:
            assert worker["start"] == {"WITNESS_ROLE": role, "WITNESS_FUSED": "a b"}
            assert worker["import"] | {"PYTHONPATH": variables["PYTHONPATH"]} == variables
        assert (
            f"Environment from {keys[role]}.env_vars: PYTHONPATH={folder}:{ROOT} "
            "WITNESS_FUSED=<hidden> WITNESS_GRAPH_PASS=<hidden> WITNESS_JUDGE=<hidden> "
            "WITNESS_ROLE=<hidden> WITNESS_TOKEN=<hidden>\n"
        ) in done.stderr
    logged = (tmp_path / "logs/exp_001/config.yaml").read_text()
    assert "WITNESS_FUSED: <hidden>" in logged and SECRET not in logged + done.stdout + done.stderr


@pytest.mark.parametrize("variables", ['{"LEVEL=1": x}', '{"": x}', r'{LEVEL: "a\0b"}'])
def test_one_that_no_process_can_have_is_refused(config_file, capsys, variables):
    recipe = config_file.with_name("recipe.yaml")
    recipe.write_text(f"defaults: run.yaml\npolicy: {{dtensor_cfg: {{env_vars: {variables}}}}}")
    assert main(["grpo", "--config", str(recipe)]) == 2
    assert "policy.dtensor_cfg.env_vars cannot set" in capsys.readouterr().err
