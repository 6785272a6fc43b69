"""`main` can be called from Python, and leaves the process as it found it."""

import io
import logging
import os
import sys
from contextlib import redirect_stdout, suppress

import pytest

from nemo_rl.cli import main
from nemo_rl.redaction import redact

SECRET = "Zq81mVx0OnlyInThisFile"


def process_state():
    logger = logging.getLogger("nemo_rl")
    return {
        "logger": (list(logger.handlers), logger.level, logger.propagate),
        "streams": (sys.stdout, sys.stderr, sys.stdout.encoding, sys.stdout.errors),
        "variables": dict(os.environ),
        "redacted": redact(SECRET),
    }


@pytest.mark.parametrize("last_word", ["grpo.seed=1", "grpo.sed=1", "--no-such-flag"])
def test_main_leaves_the_process_as_it_found_it(monkeypatch, last_word):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")):
        before = process_state()
        with suppress(SystemExit):
            main(["config", f"logger.wandb.api_key={SECRET}", last_word])
        assert process_state() == before
