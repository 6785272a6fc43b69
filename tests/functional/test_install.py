"""These tests check that installing compiles nothing, and train with an installed package."""

import shutil
import sys
import sysconfig

import pytest

from tests.functional.command import ROOT, metrics, run

X86, ARM = "x86_64-manylinux_2_31", "aarch64-manylinux_2_34"
pytestmark = pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")


def _plan_install(folder, platform, *options, status=0):
    """Have uv list what it would install from the lock file, if it may build no package."""
    only_wheels = ("--no-build", "--no-dev", "--no-install-project")
    target = ("--python", sys.executable, "--python-platform", platform)
    command = ("uv", "sync", "--project", ROOT, "--frozen", "--offline", "--dry-run")
    environment = {"UV_PROJECT_ENVIRONMENT": str(folder / "venv")}
    words = (*command, *only_wheels, *target, *options)
    return run(*words, cwd=folder, env=environment, status=status).stderr


@pytest.mark.parametrize("platform", [X86, ARM])
def test_every_dependency_is_a_wheel_so_installing_needs_no_cuda_compiler(tmp_path, platform):
    planned = _plan_install(tmp_path, platform)
    assert "+ vllm==" in planned and "+ torch==" in planned


def test_a_dependency_that_must_be_compiled_is_noticed(tmp_path):
    refusal = _plan_install(tmp_path, X86, "--extra", "te", status=2)
    assert "transformer-engine-torch" in refusal and "no binary distribution" in refusal


def _wheel(folder):
    run("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def _git_url(folder):
    """Commit the working tree to a new repository, so that uncommitted changes are tested too."""
    run("git", "init", "-q", "source", cwd=folder)
    git = ("git", f"--git-dir={folder}/source/.git", f"--work-tree={ROOT}")
    wanted = (
        "nemo_rl",
        "configs",
        "examples",
        "3rdparty",
        "pyproject.toml",
        "README.md",
        "LICENSE",
    )
    run(*git, "add", *wanted, cwd=ROOT)
    run(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "test", cwd=ROOT)
    return f"git+{(folder / 'source').as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("package", [_wheel, _git_url])
def test_the_installed_command_trains_with_its_own_config_and_prompts(
    tmp_path, model_folder, package
):
    """The dependencies are borrowed from this environment, without its link to the checkout."""
    venv, work = tmp_path / "venv", tmp_path / "work"
    work.mkdir()
    run("uv", "venv", "--python", sys.executable, venv, cwd=work)
    run("uv", "pip", "install", "--no-deps", "--python", venv, package(tmp_path), cwd=work)
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    overrides = (f"policy.model_name={model_folder}", "grpo.max_num_steps=1")
    run(venv / "bin/nemo-rl", "grpo", *overrides, cwd=work, env={"PYTHONPATH": ""})
    assert list(metrics(work)) == [0, 1]
    assert (work / "results/quickstart/step_1/training_info.json").exists()
