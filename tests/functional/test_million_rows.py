"""This test measures the memory that a large data set takes before the first step."""

import pytest

from benchmarks.data_start import measure, write
from benchmarks.processes import apart


@pytest.mark.slow
@pytest.mark.parametrize("case", ["prompts.jsonl", "messages.parquet"])
def test_a_million_rows_are_not_held_in_memory(tmp_path, case):
    """Their text alone is 300 MB and 1,000 MB."""
    path = apart(write, tmp_path, case, 1_000_000)
    start = apart(measure, path, case, tmp_path / "cache")
    path.unlink()
    assert start.peak_mib - start.import_mib < 200
