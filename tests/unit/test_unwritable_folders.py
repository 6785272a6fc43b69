"""A folder that cannot be written to is named before anything starts."""

import errno
import subprocess
import sys

import pytest

from nemo_rl.checkpoint import export
from nemo_rl.cli import main
from tests.functional.command import ROOT

# Permissions do not stop root, so the folder is mounted read-only, in a namespace of its own.
WITH_READ_ONLY = ("unshare", "-rm", "sh", "-c", 'mount -o bind,ro "$0" "$0" && exec "$@"')
COMMANDS = """
import sys
from nemo_rl.cli import main
config, step, locked = sys.argv[1:]
for key in ("checkpointing.checkpoint_dir", "logger.log_dir"):
    print(main(["grpo", "--config", config, f"{key}={locked}"]))
print(main(["export", step, locked]), main(["export", step, f"{locked}/model"]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs mount namespaces")
def test_each_command_names_the_folder_and_its_key(config_file, tmp_path):
    locked, step = tmp_path / "locked", ROOT / "tests/checkpoints/format_2/saved/step_2"
    locked.mkdir()
    command = [*WITH_READ_ONLY, locked, sys.executable, "-c", COMMANDS, config_file, step, locked]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["2"] * 4 and "Traceback" not in done.stderr
    for key in ("checkpointing.checkpoint_dir", "logger.log_dir", "OUT_DIR"):
        assert f"{key}: cannot write to the folder {locked}: Read-only file system" in done.stderr


def test_any_other_denied_path_is_named_without_a_traceback(tmp_path, monkeypatch, capsys):
    def deny(path):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(export, "_check_free", deny)
        assert main(["export", "step_1", "theirs/out"]) == 2
    assert capsys.readouterr().err == "error: cannot use theirs/out: Permission denied\n"
