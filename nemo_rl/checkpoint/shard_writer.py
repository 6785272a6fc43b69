"""This module adapts torch's writer of checkpoints, so that it needs little host memory."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from nemo_rl.checkpoint.disk import system_error

FILE_BYTES = 2**32
"""A file of shards holds at most this many bytes of tensors, or else a single tensor."""


class ShardWriter(FileSystemWriter):
    """This writes a rank's shards into files of at most `FILE_BYTES`, and pins no memory.

    torch 2.14 keeps the host's copy of each tensor until its file is closed, and by default it has
    one file for each rank. If it may copy ahead, those copies are also pinned, and stay in torch's
    cache for the rest of the run.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Write the files `__RANK_0.distcp`, `__RANK_1_0.distcp`, `__RANK_2_0.distcp` and so on."""
        written: list[WriteResult] = []
        for number, items in enumerate(_in_files(plan.items)):
            naming = plan.storage_data
            if number > 0:
                naming = replace(naming, prefix=f"{naming.prefix}{number}_")
            written += self._write_file(replace(plan, items=items, storage_data=naming), planner)
        future: Future[list[WriteResult]] = Future()
        future.set_result(written)
        return future

    def _write_file(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        try:
            return super().write_data(plan, planner).wait()
        except RuntimeError as error:
            # torch 2.14 reports a full disk as "unexpected pos". The cause is found here, because
            # it is lost when the error is sent to the other ranks.
            raise system_error(error) or error from None


def _in_files(items: list[WriteItem]) -> Iterator[list[WriteItem]]:
    """Yield the items of each file. There is always at least one file."""
    file: list[WriteItem] = []
    size = 0
    for item in items:
        data = item.tensor_data
        item_size = data.chunk.sizes.numel() * data.properties.dtype.itemsize if data else 0
        if file and size + item_size > FILE_BYTES:
            yield file
            file, size = [], 0
        file.append(item)
        size += item_size
    yield file
