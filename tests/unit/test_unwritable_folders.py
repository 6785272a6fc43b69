"""A folder that cannot be written to is named before anything starts."""

import errno
import subprocess
import sys
import tempfile

import pytest

from nemo_rl.checkpoint import export
from nemo_rl.cli import main
from tests.functional.command import ROOT

STEP = ROOT / "tests/checkpoints/format_2/saved/step_2"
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


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs mount namespaces")
def test_each_command_names_a_folder_that_is_mounted_read_only(config_file, tmp_path):
    locked = tmp_path / "locked"
    locked.mkdir()
    command = [*WITH_READ_ONLY, locked, sys.executable, "-c", COMMANDS, config_file, STEP, locked]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["2"] * 4 and "Traceback" not in done.stderr
    for key in ("checkpointing.checkpoint_dir", "logger.log_dir", "OUT_DIR"):
        assert f"{key}: cannot write to the folder {locked}: Read-only file system" in done.stderr


@pytest.mark.parametrize("key", ["checkpointing.checkpoint_dir", "logger.log_dir", "OUT_DIR"])
def test_a_folder_that_refuses_a_file_is_named_with_its_key(
    config_file, tmp_path, monkeypatch, capsys, key
):
    locked, temporary_file = tmp_path / "locked", tempfile.TemporaryFile
    locked.mkdir()

    def read_only_in_locked(*arguments, **options):
        if options.get("dir") == locked:
            raise OSError(errno.EROFS, "Read-only file system")
        return temporary_file(*arguments, **options)

    monkeypatch.setattr(tempfile, "TemporaryFile", read_only_in_locked)
    if key == "OUT_DIR":
        assert main(["export", str(STEP), str(locked / "model")]) == 2
    else:
        assert main(["grpo", "--config", str(config_file), f"{key}={locked}"]) == 2
    assert f"{key}: cannot write to the folder {locked}: Read-only" in capsys.readouterr().err


def test_any_other_denied_path_is_named_without_a_traceback(tmp_path, monkeypatch, capsys):
    def deny(path):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    with monkeypatch.context() as patch:
        patch.setattr(export, "_check_free", deny)
        assert main(["export", "step_1", "theirs/out"]) == 2
    assert capsys.readouterr().err == "error: cannot use theirs/out: Permission denied\n"
