"""A slow start names the actors that it is waiting for."""

from concurrent.futures import Future
from unittest.mock import Mock

import pytest

from nemo_rl.cluster import progress
from nemo_rl.cluster.actors import ActorFailed, Pending, watching_actors


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(progress, "_PERIOD_SECONDS", 0.001)
    warming = [Pending(Future(), f"policy {rank}", "warm_up") for rank in range(2)]
    return [*warming, Pending(Future(), "generator 0", "start-up")]


def test_each_report_names_those_that_have_not_answered(calls, monkeypatch):
    reports = []

    def answer_one(_, seconds, waiting):
        reports.append(waiting)
        calls[len(reports) - 1].future.set_result(None)

    monkeypatch.setattr(progress, "log", Mock(info=answer_one))
    progress.wait_for_start(calls)
    assert reports == [
        "policy 0, policy 1 (warm_up) and generator 0 (start-up)",
        "policy 1 (warm_up) and generator 0 (start-up)",
        "generator 0 (start-up)",
    ]


def test_reports_do_not_put_off_the_timeout_of_a_hang(calls):
    with pytest.raises(ActorFailed, match="no answer"), watching_actors(0.02):
        progress.wait_for_start(calls)
