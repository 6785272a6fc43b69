"""This script is GRPO, with its reward, its advantages and its loss written out.

python examples/own_loop.py [key=value ...]
"""

import re
import sys

import torch
from torch import Tensor

from nemo_rl.api import open_run


def correct(prompt: str, response: str, answer: str) -> float:
    return float(re.findall(r"\d+", response)[:1] == [answer])


def clipped(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor) -> Tensor:
    ratio = (logprobs - old_logprobs).exp()  # Each tensor is [tokens], for one sample.
    return torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))


saving = {"checkpoint_dir": "results/own_loop"}
config = "configs/quickstart.yaml"
with open_run(config, *sys.argv[1:], reward=correct, checkpointing=saving) as run:
    for _ in run.steps():
        run.sync_weights()
        groups = run.sample()
        rewards = groups.rewards  # [prompts, samples]
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        run.train(groups, clipped, advantages=advantages)
        run.log({"own/solved": rewards.amax(1).mean().item()})
    print(f"The trained model is in {run.save()}")
