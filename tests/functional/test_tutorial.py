"""The tutorial's files and commands work exactly as its page gives them."""

import json
import re
import runpy
import shlex
from pathlib import Path

import torch
from safetensors.torch import load_file

from nemo_rl.cli import main

PAGE = Path(__file__).parents[2] / "docs/start/tutorial.md"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = re.compile(r"(?:Save this as `(\S+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def follow_tutorial(model):
    """Save each file and run each command in the working folder, with `model` for the hub's."""
    for file_name, language, text in BLOCK.findall(PAGE.read_text()):
        if file_name:
            Path(file_name).write_text(text.replace(HUB_MODEL, str(model)))
            continue
        assert language == "sh", f"this block is neither a file nor a command: {text}"
        for line in text.splitlines():
            run_command(line)


def run_command(line):
    match shlex.split(line):
        case ["uv", "run", "python", script]:
            runpy.run_path(script, run_name="__main__")
        case ["uv", "run", "nemo-rl", "grpo", *arguments]:
            assert main(["grpo", *arguments, "cluster.in_process=true"]) == 0, line
        case ["uv", "run", "nemo-rl", *arguments]:
            assert main(arguments) == 0, line
        case _:
            raise AssertionError(f"the test cannot run this command: {line}")


def logged_steps(experiment):
    lines = Path("logs", experiment, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def test_the_tutorial_leads_from_data_and_a_reward_to_an_exported_model(
    tmp_path, model_folder, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    follow_tutorial(model_folder)

    first_run, resumed_run = logged_steps("exp_001"), logged_steps("exp_002")
    assert [step["step"] for step in first_run] == list(range(11))
    assert [step["step"] for step in resumed_run] == [11, 12]
    assert "validation/accuracy" in first_run[0] and "validation/accuracy" in first_run[-1]
    assert all(step["train/reward_errors"] == 0 for step in first_run[1:])
    assert Path("logs/exp_001/train_data_step1.jsonl").exists()

    start = load_file(model_folder / "model.safetensors")
    exported = load_file("my-model/model.safetensors")
    assert exported.keys() == start.keys()
    assert not any(torch.equal(exported[name], start[name]) for name in start if "mlp" in name)
    assert "Reply:" in capsys.readouterr().out
