"""These tests read checkpoints that earlier releases wrote.

Add one for each format, and never write one anew. Each folder holds a run of four steps: its
config, model and rows, its checkpoint of step 2, and the losses that it went on to have.
"""

import json
import shutil

import pytest
import torch

from fixtures import tiny
from nemo_rl.checkpoint.store import FORMAT_VERSION
from nemo_rl.cli import main
from tests.functional.command import ROOT, metrics, read_lines
from tests.functional.launching import IN_PROCESS, cli, sft
from tests.mtp_oracle import HfMtpHead
from tests.reward_models import hf_classifier, hf_pair_loss


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def old(request, tmp_path):
    shutil.copytree(ROOT / f"tests/checkpoints/format_{request.param}", tmp_path / "old")
    return tmp_path / "old"


def losses(folder):
    by_step = json.loads((folder / "losses.json").read_text())
    return {int(step): loss for step, loss in by_step.items()}


def test_it_resumes_as_its_own_run_went_on(old):
    """Step 3 needs the weights and the place in the rows, and step 4 the optimizer's state."""
    done = sft(old / "sft.yaml", IN_PROCESS)
    resumed = {step: line["train/loss"] for step, line in metrics(old).items()}
    assert resumed == pytest.approx(losses(old), rel=1e-4)
    assert "have changed" not in done.stderr


def test_it_exports_the_model_that_took_step_three(old):
    assert main(["export", str(old / "saved/step_2"), str(old / "out")]) == 0
    ids = torch.tensor([row["input_ids"] for row in read_lines(old / "rows.jsonl")[4:6]])
    loss = tiny.hf_model(old / "out")(ids, labels=ids).loss
    assert loss.item() == pytest.approx(losses(old)[3], rel=1e-4)


def test_a_damaged_shard_of_it_is_not_exported(old, capsys):
    shard = old / "saved/step_2/policy/weights/__0_0.distcp"
    content = shard.read_bytes()
    middle = len(content) // 2
    shard.write_bytes(content[:middle] + bytes(range(200)) * 2 + content[middle + 400 :])
    assert main(["export", str(old / "saved/step_2"), str(old / "out")]) == 2
    assert f"{shard.parent}, which may be damaged: {shard.name}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "part"),
    [
        ("sft.seed=1", "seed"),
        ("data.train.data_path=others.jsonl", "training rows"),
        ("data.validation.data_path=others.jsonl", "validation rows"),
    ],
)
def test_another_experiment_cannot_take_it_over(old, monkeypatch, capsys, override, part):
    monkeypatch.chdir(old)
    tiny.write_rows(old / "others.jsonl", read_lines(old / "rows.jsonl")[1:])
    assert main(["sft", "--config", "sft.yaml", override]) == 2
    assert f"differs in its {part}. " in capsys.readouterr().err


@pytest.mark.parametrize("algorithm", ["rm", "ppo"])
def test_a_checkpoint_with_a_score_head_resumes_as_its_own_run_went_on(tmp_path, algorithm):
    """These runs start from the model of format 2, and logged `metrics.json` at steps 3 and 4."""
    folder = shutil.copytree(ROOT / "tests/checkpoints", tmp_path / "old") / algorithm
    assert_resumes_as_logged(folder, algorithm)


def assert_resumes_as_logged(folder, algorithm):
    cli(algorithm, "--config", f"{algorithm}.yaml", IN_PROCESS, cwd=folder)
    resumed = metrics(folder)
    assert list(resumed) == [3, 4]
    for step, logged in json.loads((folder / "metrics.json").read_text()).items():
        assert {name: resumed[int(step)][name] for name in logged} == pytest.approx(
            logged, rel=1e-4
        )


def test_the_old_reward_model_exports_the_model_that_took_step_three(tmp_path):
    old, out = ROOT / "tests/checkpoints/rm", tmp_path / "out"
    assert main(["export", str(old / "saved/step_2"), str(out)]) == 0
    loss = hf_pair_loss(hf_classifier(out), out, read_lines(old / "rows.jsonl")[4:6])
    logged = json.loads((old / "metrics.json").read_text())["3"]
    assert loss.item() == pytest.approx(logged["train/loss"], rel=1e-4)


@pytest.fixture(params=["mtp", "transposed_experts", "expert_lora"])
def with_optional_part(request, tmp_path):
    """Give a run that wrote an optional part of format 2. The LoRA adapts transposed experts."""
    return shutil.copytree(ROOT / "tests/checkpoints" / request.param, tmp_path / "old")


@pytest.mark.slow
def test_a_checkpoint_with_an_optional_part_resumes_as_its_own_run_went_on(with_optional_part):
    assert_resumes_as_logged(with_optional_part, "sft")


def test_a_checkpoint_with_an_optional_part_exports_what_took_step_three(with_optional_part):
    old, out = with_optional_part, with_optional_part / "out"
    words = ["export", str(old / "saved/step_2"), str(out), "--base-model", str(old / "model")]
    assert main(words) == 0
    logged = json.loads((old / "metrics.json").read_text())["3"]
    ids = torch.tensor([row["input_ids"] for row in read_lines(old / "rows.jsonl")[4:6]])
    model = tiny.hf_model(out)
    assert model(ids, labels=ids).loss.item() == pytest.approx(logged["train/loss"], rel=1e-4)
    if "train/mtp_loss" in logged:
        head = HfMtpHead(out, model)
        logits = torch.cat([head(model, tokens) for tokens in ids])
        loss = torch.nn.functional.cross_entropy(logits, ids[:, 2:].flatten())
        assert loss.item() == pytest.approx(logged["train/mtp_loss"], rel=1e-4)
