"""This benchmark measures the time and memory that a large data set takes before the first step.

uv run python -m benchmarks.data_start [--rows 1000000] [CASE ...]
"""

import argparse
import csv
import json
import math
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from benchmarks.processes import apart

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PER_STEP, STEPS = 128, 10
CASES = [
    *(f"prompts.{form}" for form in ("jsonl", "json", "csv", "parquet", "shards", "arrow")),
    *(f"{kind}.{form}" for kind in ("messages", "input_ids") for form in ("jsonl", "parquet")),
    "text.csv",
]

_RANDOM = random.Random(0)
_WORDS = ["the", "sum", "of", "two", "numbers", "is", "what", "remains", "if", "each", "café", "42"]
_TEXT = " ".join(_RANDOM.choices(_WORDS, k=100_000))
_IDS = _RANDOM.choices(range(49_000), k=100_000)


def _text(number: int, length: int) -> str:
    start = _RANDOM.randrange(len(_TEXT) - length)
    return f"{number} {_TEXT[start : start + length]}"


ROWS: dict[str, Callable[[int], dict[str, Any]]] = {
    "prompts": lambda n: {"input": _text(n, 300), "output": str(n)},
    "messages": lambda n: {
        "messages": [
            {"role": "user", "content": _text(n, 300)},
            {"role": "assistant", "content": _text(n, 700)},
        ]
    },
    "text": lambda n: {"text": _text(n, 1000)},
    "input_ids": lambda n: {"input_ids": [n // 49_000, *_IDS[n % 99_000 : n % 99_000 + 127]]},
}


def _write_file(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    if path.suffix in (".parquet", ".arrow"):
        table = pa.Table.from_pylist(list(rows))
        if path.suffix == ".parquet":
            return pyarrow.parquet.write_table(table, path)
        with pa.ipc.new_stream(path, table.schema) as stream:
            return stream.write_table(table, 1000)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif path.suffix == ".json":
            json.dump(list(rows), file)
        else:
            first, *others = rows
            csv.writer(file).writerows([first, first.values(), *(row.values() for row in others)])


def write(folder: Path, case: str, count: int) -> Path:
    """Write `count` rows in the form that `case` names, and return their path.

    The forms `shards` and `arrow` are folders. `arrow` has a data set card, so the `datasets`
    library prepares it.
    """
    kind, form = case.split(".")
    rows = map(ROWS[kind], range(count))
    if form not in ("shards", "arrow"):
        _write_file(folder / case, rows)
        return folder / case
    (folder / "set").mkdir()
    if form == "arrow":
        card = "---\nconfigs: [{config_name: default, data_files: '*.arrow'}]\n---\n"
        (folder / "set/README.md").write_text(card)
    for shard in range(4):
        name = f"train-{shard}.{'parquet' if form == 'shards' else form}"
        _write_file(folder / "set" / name, islice(rows, math.ceil(count / 4)))
    return folder / "set"


@dataclass(frozen=True)
class Start:
    """This records what it cost to get from a new process to the rows of a first step."""

    seconds: float
    import_seconds: float
    cpu_seconds: float
    peak_mib: float
    import_mib: float
    draw_seconds: float

    def __str__(self) -> str:
        return (
            f"{self.seconds:5.1f} s ({self.import_seconds:.1f} s of imports), "
            f"{self.cpu_seconds:5.1f} CPU s, peak {self.peak_mib:.0f} MiB "
            f"({self.import_mib:.0f} of imports), {self.draw_seconds:.2f} s a draw of {PER_STEP}"
        )


def measure(path: Path, case: str, cache: Path) -> Start:
    """Measure the imports, the first step's rows and the validation rows. Use a new process."""
    began = time.perf_counter()
    import datasets

    from fixtures.configs import SFT_EXAMPLE
    from nemo_rl.checkpoint.hub import fetch
    from nemo_rl.config.load import load_config
    from nemo_rl.data.chat.tokenizer import ChatTokenizer
    from nemo_rl.data.prompts import PromptLimits, load_prompts
    from nemo_rl.data.sft import load_examples
    from nemo_rl.data.sources.sampler import RowSampler

    datasets.config.HF_DATASETS_CACHE = cache
    source = f"{{_override_: true, data_path: {path}, split_validation_size: 0.05}}"
    overrides = [f"data.train={source}", "data.validation=null"]
    config = load_config(SFT_EXAMPLE, [*overrides, "policy.tokenizer.chat_template=null"])
    chat = ChatTokenizer(fetch(TOKENIZER, "the tokenizer"), config.policy.tokenizer)
    import_seconds = time.perf_counter() - began
    import_mib = _peak_mib()
    if case.startswith("prompts"):
        train, held_out = load_prompts(config.data, chat, PromptLimits(512, len(chat.tokenizer)))
    else:
        train, held_out = load_examples(config, chat, len(chat.tokenizer))
    sampler = RowSampler(train, PER_STEP, seed=0)
    assert held_out[:256] and sampler.fingerprint and sampler.draw()
    started = time.perf_counter()
    cpu_seconds = time.process_time()
    for _ in range(STEPS):
        sampler.draw()
    draw = (time.perf_counter() - started) / STEPS
    return Start(started - began, import_seconds, cpu_seconds, _peak_mib(), import_mib, draw)


def _peak_mib() -> float:
    """Return the peak resident memory. `getrusage` would start from the parent's size."""
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    for case in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            path = apart(write, Path(scratch), case, arguments.rows)
            size = sum(file.stat().st_size for file in Path(scratch).rglob("*")) / 1e6
            result = apart(measure, path, case, Path(scratch, "cache"))
            print(f"{case:17} {size:5.0f} MB: {result}", flush=True)
