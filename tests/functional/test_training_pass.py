"""The benchmark of forward and backward passes, as far as it runs without a GPU or its peer."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.training_pass import parse


@pytest.mark.slow
def test_a_rehearsal_compares_both_sides():
    command = [sys.executable, "-m", "benchmarks.training_pass", "NEMOTRON_SLICE", "32"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "times as fast as stock" in done.stdout, done.stderr


def test_a_folder_with_another_version_of_the_peer_is_refused(tmp_path):
    for name, version in (("nemo_automodel", "0.6.0"), ("mamba_ssm", "2.3.2.post1")):
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        metadata = tmp_path / f"{name}-{version}.dist-info/METADATA"
        metadata.write_text(f"Name: {name}\nVersion: {version}\n")
    with pytest.raises(SystemExit, match=r"lacks nemo-automodel==0\.7\.0, cut-\S+==25\.1\.1\. "):
        parse(["NEMOTRON_SLICE", "32", "--automodel", str(tmp_path)])
