"""These tests check what is said about actors that hang, given what each is doing."""

from nemo_rl.cluster.activity import Activity, Collective, _unfinished
from nemo_rl.cluster.hang_report import hang_report


def waiting(rank, ranks, operation="nccl:all_to_all", number=7, rows=4):
    return Activity("wait", rank, Collective(operation, number, "2", list(ranks), [[rows, 8]]))


def report(*activities):
    labeled = {f"policy {rank}": activity for rank, activity in enumerate(activities)}
    return hang_report(labeled, awaited=labeled)


def test_the_rank_that_has_not_joined_comes_first_and_a_large_group_takes_one_line():
    activities = [waiting(rank, range(128)) for rank in range(128)]
    activities[40], activities[77] = Activity("compile", 40), None
    assert report(*activities) == [
        "policy 40: in compile",
        "policy 77: frozen, stuck in native code, or not yet started",
        f"{', '.join(f'policy {rank}' for rank in range(8))} and 118 more: waiting in "
        "nccl:all_to_all #7 of ranks 0-127, without ranks 40, 77",
    ]


def test_ranks_in_different_collectives_each_miss_the_other():
    assert report(waiting(0, [0, 1]), waiting(1, [0, 1], "nccl:all_reduce")) == [
        "policy 0: waiting in nccl:all_to_all #7 of ranks 0-1, without rank 1",
        "policy 1: waiting in nccl:all_reduce #7 of ranks 0-1, without rank 0",
    ]


def test_if_all_ranks_are_in_the_collective_their_shapes_are_shown():
    assert report(waiting(0, [0, 1]), waiting(1, [0, 1], rows=5)) == [
        "policy 0: waiting in nccl:all_to_all #7 of ranks 0-1, with inputs of shape [4, 8]",
        "policy 1: waiting in nccl:all_to_all #7 of ranks 0-1, with inputs of shape [5, 8]",
    ]


def test_an_actor_that_is_not_awaited_is_left_out_unless_it_is_in_a_collective():
    activities = {"scorer": Activity("idle"), "generator": waiting(None, [], "nccl:broadcast")}
    assert hang_report(activities, awaited=[]) == ["generator: waiting in nccl:broadcast #7"]


def test_the_unmarked_parts_of_a_finished_coalesced_collective_do_not_count():
    marks = [(0, False), (1, False), (0, True), (0, False)]
    entries = [
        {"record_id": number, "pg_id": group, "retired": retired}
        for number, (group, retired) in enumerate(marks)
    ]
    assert [entry["record_id"] for entry in _unfinished(entries)] == [1, 3]
