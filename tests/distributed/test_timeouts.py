"""Every process group of a model waits as long as its stage does, whatever torch's default is."""

from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_rl.parallel.layout import Layout
from nemo_rl.parallel.mesh import Mesh
from tests.distributed.ranks import run_on_ranks


def timeouts_of_the_groups():
    """Return them in days, for the world as a stage and then for a stage of its own."""
    found = []
    for stage, days in ((dist.group.WORLD, 7), (dist.new_group(), 3)):
        dist.set_timeout(timedelta(days), stage)
        mesh = Mesh.build(Layout(tensor_parallel_size=2, context_parallel_size=2), "cpu", stage)
        groups = [mesh.tp.group, mesh.cp.group, *mesh.fsdp_mesh(mesh.tp).get_all_groups()]
        backends = [group._get_backend(torch.device("cpu")) for group in groups]
        found.append({backend.options._timeout.days for backend in backends})
    return found


def test_the_groups_of_a_mesh_inherit_the_timeout_of_their_stage():
    assert run_on_ranks(4, timeouts_of_the_groups) == [[{7}, {3}]] * 4
