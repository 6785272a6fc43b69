"""This test holds the tables of docs/reference/metrics.md to what real runs log."""

from fnmatch import fnmatch

import pytest

from fixtures import tiny
from nemo_rl.config.grpo_run import GRPORun
from tests.functional.command import metrics
from tests.functional.documented import (
    IN_DISTILLATION,
    IN_PPO,
    WITH_A_DRAFT,
    WITH_A_TRAINED_DRAFT,
    WITH_AN_AGENT,
    WITH_AN_OWN_LOSS,
    WITH_OPD,
    WITH_TOOLS,
    documented_metrics,
    matches,
)
from tests.functional.jobs import write_dpo_config, write_sft_config
from tests.functional.launching import IN_PROCESS, dpo, grpo, sft

# A documented metric must be in the last step of a plain GRPO run, unless it matches one of these.
WITH_DYNAMIC_SAMPLING = ("train/filtered_reward", "train/dynamic_sampling_*")
IN_THE_ASYNC_RUN = (
    "train/env/*",
    "train/reward/*",
    "train/unscored_samples",
    "train/*_trajectory_age",
    "train/stale_kl_error",
    "train/extra_branches",
    "train/episode_restarts",
    "timing/train/mismatch_probe",
)
WHILE_GENERATING = ("performance/waves",)  # test_overlap.py reads it.
IN_SFT = ("validation/val_loss", "train/router_aux_loss", "train/expert_load/*")
IN_DPO = (
    "validation/loss",
    "validation/num_valid_samples",
    "train/accuracy",
    "*/preference_loss",
    "*/sft_loss",
    "*/rewards_*",
)
ONLY_ON_A_GPU = ("performance/train_fp_utilization", "ray/*")


@pytest.fixture
def logged_with_dynamic_sampling(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("dynamic")
    config = tiny.write_config(folder, model_folder)
    grpo(config, IN_PROCESS, "grpo={max_num_steps: 1, use_dynamic_sampling: true}")
    return metrics(folder)[1]


@pytest.fixture
def logged_by_sft(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    config = write_sft_config(folder, tiny.save_model(folder / "model", "qwen3_moe"))
    sft(config, IN_PROCESS, "sft.max_num_steps=3", "policy.router_aux_loss_coef=0.01")
    return metrics(folder)[3]


@pytest.fixture
def logged_by_dpo(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("dpo")
    dpo(write_dpo_config(folder, model_folder), IN_PROCESS, "dpo.max_num_steps=3")
    return metrics(folder)[3]


def test_every_documented_metric_is_logged(
    finished_grpo, finished_async, logged_with_dynamic_sampling, logged_by_sft, logged_by_dpo
):
    names = documented_metrics()
    assert len(names) > 50, "the page's tables were not read"
    names |= {name.replace("val:", "validation/").replace(":", "/") for name in GRPORun.rankings}
    logged_async = {name for line in metrics(finished_async.folder).values() for name in line}
    runs = {
        WITH_DYNAMIC_SAMPLING: logged_with_dynamic_sampling,
        IN_THE_ASYNC_RUN: logged_async,
        IN_SFT: logged_by_sft,
        IN_DPO: logged_by_dpo,
    }
    plain = metrics(finished_grpo.folder)[finished_grpo.steps]

    def is_logged(name):
        logged = next((runs[patterns] for patterns in runs if matches(name, patterns)), plain)
        return any(fnmatch(key, name) for key in logged)

    elsewhere = (*ONLY_ON_A_GPU, *WHILE_GENERATING, *WITH_TOOLS, *WITH_AN_AGENT, *WITH_A_DRAFT)
    elsewhere += WITH_AN_OWN_LOSS + IN_DISTILLATION + WITH_OPD + IN_PPO + WITH_A_TRAINED_DRAFT
    missing = [name for name in names if not matches(name, elsewhere) and not is_logged(name)]
    assert missing == []
