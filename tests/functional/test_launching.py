"""These tests check that a command which is run inside pytest leaves pytest as it was."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from tests.functional.launching import call_main


def test_the_process_is_restored_after_an_exit(tmp_path):
    def untidy_main(arguments):
        print(Path.cwd(), *arguments)
        os.environ["LEFT_BEHIND"] = "1"
        torch.rand(1)
        sys.exit(3)

    folder, random_state = Path.cwd(), torch.get_rng_state()
    done = call_main(untidy_main, "word", cwd=tmp_path, status=3)
    assert done.stdout == f"{tmp_path} word\n"
    assert Path.cwd() == folder and "LEFT_BEHIND" not in os.environ
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_ctrl_c_that_a_run_took_still_stops_pytest(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        call_main(lambda _: 128 + signal.SIGINT, cwd=tmp_path)
