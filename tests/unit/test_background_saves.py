"""The controller goes on while a checkpoint is written, and publishes it only when it is whole."""

import threading
from types import SimpleNamespace

import pytest

from nemo_rl.checkpoint.store import verify_step
from nemo_rl.cluster.actors import ActorFailed, watching_actors
from nemo_rl.cluster.signals import StopRequest
from nemo_rl.config.load import load_config
from nemo_rl.errors import RunStopped
from nemo_rl.run import pending_save, train_state
from nemo_rl.run.generation import read_generation_inputs
from nemo_rl.run.train_state import TrainState
from nemo_rl.tracking.timer import Timer
from tests.unit.stores import WeightlessPolicy, open_store


class Run:
    """A run saves every other step, and keeps one checkpoint. Its writes end when the test says."""

    def __init__(self, config_file, *overrides):
        schedule = "grpo={max_num_steps: 6, max_num_epochs: 9}"
        config = load_config(config_file, [schedule, "checkpointing.save_period=2", *overrides])
        self.store = open_store(config_file.parent / "results", keep_top_k=1)
        self.stop = StopRequest()
        self.state = TrainState(read_generation_inputs(config)[0], self.store, 0, self.stop)
        self.policy = WeightlessPolicy(slow=True)
        self.steps = self.state.steps()

    def take(self, count):
        for _ in range(count):
            step = next(self.steps)
            self.state.rows.draw()
            with self.state.saving(self.policy, {"train/loss": step}, Timer()):
                pass

    def end_write(self, error=None):
        """End the newest write, and wait for the controller's thread to deal with it."""
        write = self.policy.writes[-1]
        write.set_exception(error) if error else write.set_result(None)
        for thread in threading.enumerate():
            if thread.name == "saving":
                thread.join()

    def end_write_soon(self):
        threading.Timer(0.1, self.policy.writes[-1].set_result, [None]).start()

    @property
    def saved(self):
        return sorted(path.name for path in self.store.folder.glob("*step*"))


@pytest.fixture
def run(config_file):
    return Run(config_file)


def test_a_checkpoint_has_its_own_steps_state_and_replaces_another_only_when_whole(run):
    run.take(2)
    run.end_write()
    run.take(2)
    position = (run.state.rows.epoch, run.state.rows.drawn)
    run.take(1)
    assert run.saved == ["step_2", "tmp_step_4"]

    run.end_write()
    assert run.saved == ["step_4"]
    info = verify_step(run.store.newest())
    assert (info.step, info.metrics) == (4, {"train/loss": 4})
    assert (info.epoch, info.prompts_drawn) == position
    assert position != (run.state.rows.epoch, run.state.rows.drawn)


def test_the_next_save_and_the_end_of_the_run_wait_for_the_write(run):
    run.take(2)
    for published, staged in ((2, 4), (4, 6)):
        run.end_write_soon()
        run.take(2)
        assert run.saved == [f"step_{published}", f"tmp_step_{staged}"]
    run.end_write_soon()
    assert list(run.steps) == []
    assert run.saved == ["step_6"] and run.state.checkpoint.name == "step_6"


def test_a_signal_waits_for_the_write(run):
    run.stop.signal = 15
    run.take(1)
    run.end_write_soon()
    assert list(run.steps) == [] and run.saved == ["step_1"]


def test_the_time_limit_allows_for_a_slow_write(config_file, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    for module in (train_state, pending_save):
        monkeypatch.setattr(module, "time", clock)
    run = Run(config_file, "checkpointing.checkpoint_must_save_by=00:00:00:50")
    run.take(2)
    clock.now = 12  # Another step of 12 s would fit twice, but not with a save of 12 s.
    run.end_write()
    run.take(1)
    run.end_write_soon()
    assert list(run.steps) == [] and run.state.out_of_time and run.saved == ["step_3"]


def test_a_failed_write_stops_the_next_step_and_publishes_nothing(run):
    run.take(2)
    run.end_write()
    run.take(2)
    run.end_write(RunStopped("No space left on device"))
    with pytest.raises(RunStopped, match="No space"):
        run.take(1)
    assert run.saved == ["step_2", "tmp_step_4"]


def test_an_error_in_a_later_step_does_not_cost_the_checkpoint(run):
    run.take(2)
    run.end_write_soon()
    with pytest.raises(ActorFailed, match="out of memory"), run.state.saving_despite_errors():
        raise ActorFailed("out of memory")
    assert run.saved == ["step_2"]


def test_a_failed_write_does_not_hide_the_first_error(run, caplog):
    run.take(2)
    run.end_write(ActorFailed("echo"))
    with pytest.raises(ActorFailed, match="first"), run.state.saving_despite_errors():
        raise ActorFailed("first")
    assert "Step 2 was not saved: echo" in caplog.text


def test_a_write_that_hangs_is_named_and_never_published(run):
    run.take(2)
    with pytest.raises(ActorFailed, match=r"policy 0 \(save_host_copy\)"), watching_actors(0.01):
        run.take(2)
    run.end_write()
    assert run.saved == ["tmp_step_2"]


def test_a_second_signal_abandons_the_write(run):
    run.take(2)
    with pytest.raises(KeyboardInterrupt), run.state.saving_despite_errors():
        raise KeyboardInterrupt
    run.end_write()
    assert run.saved == ["tmp_step_2"]
