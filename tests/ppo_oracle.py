"""This is PPO on unmodified transformers, written out one episode and one token at a time."""

import numpy as np
import torch
import yaml

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.rollouts.types import chain_to
from tests.oracle import hf_logprobs
from tests.reward_models import hf_token_scores


def write_ppo_config(folder, model):
    """Write the run of `tiny.write_config`, as one of PPO with one reply to each prompt."""
    config = yaml.safe_load(tiny.write_config(folder, model).read_text())
    sizes = {"num_prompts_per_step": 8, "num_generations_per_prompt": 1, "ppo_epochs": 2}
    config["ppo"] = config.pop("grpo") | sizes
    config["policy"]["train_global_batch_size"] = 8
    (folder / "ppo.yaml").write_text(yaml.safe_dump(config))
    return folder / "ppo.yaml"


def gae_by_loop(rewards, values, gamma, lam):
    """Return one episode's advantages, from a reward and a value for each of its tokens."""
    advantages, later_value, later_advantage = [], 0.0, 0.0
    for reward, value in zip(rewards[::-1], values[::-1], strict=True):
        later_advantage = reward + gamma * later_value - value + gamma * lam * later_advantage
        later_value = value
        advantages.insert(0, later_advantage)
    return advantages


def value_loss_by_formula(values, old, returns, scale=0.4, limit=0.2):
    clipped = old + (values - old).clamp(-limit, limit)
    return 0.5 * scale * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean()


def turn_by_turn(rollouts):
    """Return a batch in which each turn is a sample, with all that it continues as its prompt."""
    prompts, replies = [], []
    for rollout in rollouts:
        for index, turn in enumerate(rollout.turns):
            chain = chain_to(index, rollout.turns)
            parts = [part for link in chain for part in (link.observed, link.reply.tokens)]
            prompts.append(torch.tensor(np.concatenate(parts[:-1])))
            replies.append(torch.tensor(turn.reply.tokens))
    return Batch.of(prompts, replies)


def _descend(loss, model, optimizer):
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), norm.item()


class PlainPPO:
    """Each epoch takes one update of the critic, and one of the policy for each half of a step."""

    def __init__(self, policy, reference, critic, rates, gamma, lam, kl_penalty):
        self.policy, self.reference, self.critic = policy, reference, critic
        self.optimizers = [
            torch.optim.SGD(model.parameters(), lr=rate)
            for model, rate in zip((policy, critic), rates, strict=True)
        ]
        self.gamma, self.lam, self.kl_penalty = gamma, lam, kl_penalty

    def values(self, batch):
        return hf_token_scores(self.critic, self.critic.score.weight, batch)

    @torch.no_grad()
    def estimates(self, rollouts):
        """Return the old values, the advantages and the returns of all sampled tokens."""
        values, advantages = [], []
        for rollout in rollouts:
            batch = turn_by_turn([rollout])
            log_ratios = hf_logprobs(self.policy, batch) - hf_logprobs(self.reference, batch)
            rewards = (-self.kl_penalty * log_ratios).tolist()
            rewards[-1] += rollout.score.reward
            own = self.values(batch).tolist()
            advantages += gae_by_loop(rewards, own, self.gamma, self.lam)
            values += own
        values, advantages = torch.tensor(values), torch.tensor(advantages)
        whitened = (advantages - advantages.mean()) / advantages.std(correction=0)
        return values, whitened, advantages + values

    def step(self, rollouts, epochs, trains_policy):
        """Take a step on `rollouts`, and return what a run should log of it."""
        values, advantages, returns = self.estimates(rollouts)
        whole, middle = turn_by_turn(rollouts), len(rollouts) // 2
        halves = turn_by_turn(rollouts[:middle]), turn_by_turn(rollouts[middle:])
        olds = [hf_logprobs(self.policy, half).detach() for half in halves]
        by_half = advantages.split([half.num_targets for half in halves])
        of_critic, of_policy = [], []
        for _ in range(epochs):
            loss = value_loss_by_formula(self.values(whole), values, returns)
            of_critic.append(_descend(loss, self.critic, self.optimizers[1]))
            for half, old, gains in (
                zip(halves, olds, by_half, strict=True) if trains_policy else ()
            ):
                ratio = (hf_logprobs(self.policy, half) - old).exp()
                loss = -torch.minimum(gains * ratio, gains * ratio.clamp(0.8, 1.2)).mean()
                of_policy.append(_descend(loss, self.policy, self.optimizers[0]))
        names = ("value_loss", "value_grad_norm", "loss", "grad_norm")
        means = *np.mean(of_critic, 0), *np.mean(of_policy or [(0, 0)], 0)
        return {f"train/{name}": mean for name, mean in zip(names, means, strict=True)} | {
            "train/values_mean": values.mean().item(),
            "train/returns_mean": returns.mean().item(),
            "train/explained_variance": (1 - (returns - values).var() / returns.var()).item(),
            "train/global_valid_toks": len(values),
        }
