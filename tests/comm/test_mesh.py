import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from stretto.comm import Group
from stretto.comm.mesh import Mesh, host_max, host_sum
from tests.ranks import DEVICE


def members(group):
    return None if group is None else dist.get_process_group_ranks(group)


def arranged(world, tp):
    with Mesh(tp, DEVICE) as mesh:
        axes = mesh.device_mesh
        assert axes.mesh_dim_names == ("pp", "dp", "tp") and axes.shape == (1, mesh.replicas, tp)
        assert (axes.get_local_rank("dp"), axes.get_local_rank("tp")) == (mesh.replica, mesh.tp_rank)
        assert (Group(axes).rank, Group(axes).size) == (mesh.tp_rank, tp)
        assert members(mesh.control) == members(mesh.background) == [0, 1, 2, 3]
        assert mesh.control is not mesh.background
        groups = members(mesh.dp_group), members(mesh.tp_group)
    mesh.close()  # a second time is harmless
    return groups


@pytest.mark.parametrize(
    ("tp", "groups"), [(1, ([0, 1, 2, 3], None)), (2, ([0, 2], [2, 3])), (4, (None, [0, 1, 2, 3]))]
)
def test_neighbours_share_a_model(ranks, tp, groups):
    assert ranks.run(4, arranged, tp)[2] == groups


def staged(world):
    with Mesh(1, DEVICE, pp=2) as mesh:
        groups = [members(group) for group in (mesh.pp_group, mesh.dp_group, mesh.stage_control)]
        return groups, host_sum(mesh, mesh.rank), host_max(mesh, mesh.rank, -mesh.rank)


def test_a_pipeline_runs_over_the_most_distant_ranks(ranks):
    assert ranks.run(4, staged)[2] == ([[0, 2], [2, 3], [2, 3]], [6], [3, 0])


def test_one_process_has_no_groups():
    with Mesh(1, DEVICE) as mesh:
        assert {mesh.device_mesh, mesh.tp_group, mesh.dp_group, mesh.control, mesh.background} == {None}


def left_alone(world):
    dist.barrier(world)  # the ranks must meet within the mesh's short timeout
    mesh = Mesh(2, "cpu", timedelta(seconds=5))
    # Each of these groups is used by one of its ranks only.
    group = {0: mesh.tp_group, 1: mesh.dp_group, 2: mesh.control, 3: mesh.background}[mesh.rank]
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=r"[Tt]imed out"):
        dist.all_reduce(torch.ones(1), group=group)
    seconds = time.monotonic() - start
    dist.barrier(world)
    return seconds


def test_every_group_has_the_timeout(ranks):
    assert max(ranks.run(4, left_alone)) < 60
