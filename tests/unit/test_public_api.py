"""The documented Python names keep their signatures, so that users' programs keep working.

A change that fails here breaks a released interface. It needs an upgrade step in CHANGELOG.md.
"""

import inspect
import subprocess
import sys

import pytest
import torch

import nemo_rl.environments
from nemo_rl import api, cli
from nemo_rl.checkpoint.from_checkpoint import FromCheckpoint
from nemo_rl.plan.shapes import as_first_of

SIGNATURES = {
    cli: {"main": "(argv=None)"},
    api: {
        "Layout": (
            "(*, dp_replicate_size=1, tensor_parallel_size=1, sequence_parallel=False, "
            "async_tensor_parallel=False, "
            "context_parallel_size=1, expert_parallel_size=1, pipeline_parallel_size=1, "
            "virtual_pipeline_parallel_size=1, activation_checkpointing=False, "
            "cpu_offload=False, precision='bfloat16', dispatcher='all_to_all', "
            "dispatcher_num_sms=20, max_length=4096)"
        ),
        "Groups": None,
        "Run": None,
        "RunStopped": None,
        "UserError": None,
        "clip_grad_norm": "(model, max_norm)",
        "open_model": "(name)",
        "open_run": "(config=None, *overrides, reward=None, **sections)",
        "parallelize": "(model, layout, device)",
        "parameter_groups": "(model)",
        "save_model": "(model, weights, folder, dtype=None)",
    },
    nemo_rl.environments: {
        "End": "(reward)",
        "Observation": "(text, reward=0.0, role='user')",
        "answer_line_reward": "(prompt, response, answer)",
        "math_reward": "(prompt, response, answer)",
    },
}
# Only this many leading parameters are documented. `parallelize` also takes a private `group`.
DOCUMENTED_PARAMETERS = {"parallelize": 3}


def signature(function, documented=None):
    """Return the signature without its types.

    Any parameters after the first `documented` ones are private, and must be optional.
    """
    parameters = list(inspect.signature(function).parameters.values())
    if documented is not None:
        assert all(extra.default is not extra.empty for extra in parameters[documented:])
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return str(inspect.Signature(untyped[:documented]))


@pytest.mark.parametrize("module", SIGNATURES, ids=lambda module: module.__name__)
def test_a_public_module_exports_exactly_these_signatures(module):
    pinned = SIGNATURES[module]
    assert sorted(module.__all__) == sorted(pinned)
    for name, expected in pinned.items():
        if expected is not None:
            found = signature(getattr(module, name), DOCUMENTED_PARAMETERS.get(name))
            assert found == expected, name


def test_a_run_and_its_groups_have_exactly_these_members():
    def public(cls):
        return {name: member for name, member in vars(cls).items() if not name.startswith("_")}

    assert {name: signature(verb) for name, verb in public(api.Run).items()} == {
        "steps": "(self)",
        "sync_weights": "(self)",
        "sample": "(self)",
        "logprobs": "(self, groups, model='policy')",
        "train": "(self, /, groups, loss=None, **columns)",
        "evaluate": "(self)",
        "log": "(self, metrics)",
        "save": "(self)",
        "close": "(self)",
    }
    members = ["prompts", "responses", "rewards", "reward_terms", "lengths", "truncated"]
    assert list(public(api.Groups)) == members


@pytest.mark.slow
def test_a_torchrun_script_does_not_import_ray():
    code = "import sys; from nemo_rl.api import parallelize; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_errors_and_outcomes_keep_what_callers_read():
    assert issubclass(api.UserError, Exception) and str(api.UserError("why")) == "why"
    observation = nemo_rl.environments.Observation("Again.", -1.0, "tool")
    assert (observation.text, observation.reward, observation.role) == ("Again.", -1.0, "tool")
    assert nemo_rl.environments.End(1.0).reward == 1.0


def test_the_objects_that_the_api_returns_have_their_documented_members(model_folder):
    model, weights = api.open_model(str(model_folder))
    assert signature(weights.load_into) == "(model)"
    assert signature(FromCheckpoint.load_into) == "(self, model)"  # A step folder gives these.
    assert signature(model.pack, documented=2) == "(samples, loss_masks)"
    assert signature(model.forward, documented=1) == "(row)"

    with as_first_of(1):
        mesh = api.parallelize(model, api.Layout(precision="float32"), torch.device("cpu"))
        weights.load_into(model)
        optimizer = torch.optim.SGD(api.parameter_groups(model))
        row = model.pack([torch.arange(4)], [torch.ones(4, dtype=torch.bool)])
        logprobs = model(row).logprobs.unfiltered
        logprobs.sum().backward()
        norm = api.clip_grad_norm(model, 1.0)
        optimizer.step()
    assert (mesh.data_rank, mesh.data_size) == (0, 1)
    assert logprobs.shape == (3,)  # The first token is never a target.
    assert isinstance(norm, float) and norm > 0
