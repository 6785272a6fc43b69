"""A trace records what one worker does during a step, with torch's profiler."""

import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, record_function


class Trace:
    """A trace starts as it is created. It records operators, and on a GPU also their kernels.

    One of the controller's phases spans many calls to a worker, so it cannot be a `with` statement
    here. All methods must be called on the same thread.
    """

    def __init__(self, device: torch.device) -> None:
        activities = [ProfilerActivity.CPU]
        if device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        self._phases: list[record_function] = []
        self._profile = profile(activities=activities)
        self._profile.start()

    def begin_phase(self, name: str) -> None:
        self._phases.append(record_function(name))
        self._phases[-1].__enter__()

    def end_phase(self) -> None:
        """End the phase that began last."""
        self._phases.pop().__exit__(None, None, None)

    def stop(self) -> None:
        while self._phases:
            self.end_phase()
        self._profile.stop()

    def export(self) -> bytes:
        """Return the stopped trace in Chrome's JSON format, compressed with gzip."""
        with tempfile.TemporaryDirectory() as scratch:
            file = Path(scratch, "trace.json.gz")
            self._profile.export_chrome_trace(str(file))
            return file.read_bytes()
