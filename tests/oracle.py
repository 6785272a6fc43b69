"""The oracle is unmodified transformers in float32, in one process, one sample at a time."""

from dataclasses import replace

import PIL.Image
import pytest
import torch
import transformers

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.kernels.logits import HeadSlice
from nemo_rl.kernels.logprobs_chunked import Logprobs, head_scores
from nemo_rl.losses.base import Loss


def random_batch(groups, group_size, seed=0, longest=12):
    """Groups share a prompt. Lengths start at one token."""
    random = torch.Generator().manual_seed(seed)

    def tokens():
        length = int(torch.randint(1, longest, (), generator=random))
        return torch.randint(tiny.VOCAB, (length,), generator=random)

    prompts = [prompt for prompt in [tokens() for _ in range(groups)] for _ in range(group_size)]
    responses = [tokens() for _ in prompts]
    batch = Batch.of(prompts, responses)
    batch = with_advantages(batch, torch.randn(len(batch), generator=random))
    drawn = -4 + torch.rand(batch.num_targets, generator=random)
    return batch.with_columns("target", generation_logprobs=drawn)


def agent_batch(episodes, seed=0, calls=4):
    """Return the branches of episodes that share a system prompt, and in pairs a whole prompt.

    A later call keeps any amount of an earlier branch's history, and adds an observation.
    """
    random = torch.Generator().manual_seed(seed)

    def number(least, most):
        return int(torch.randint(least, most + 1, (), generator=random))

    def tokens(least, most):
        return torch.randint(tiny.VOCAB, (number(least, most),), generator=random)

    system, contexts, replies = tokens(64, 80), [], []
    for episode in range(episodes):
        if episode % 2 == 0:
            prompt = torch.cat([system, tokens(1, 40)])
        first = len(contexts)
        contexts.append(prompt)
        replies.append(tokens(1, 70))
        for _ in range(calls - 1):
            earlier = number(first, len(contexts) - 1)
            history = torch.cat([contexts[earlier], replies[earlier]])
            kept = number(len(history) * 3 // 4, len(history))
            contexts.append(torch.cat([history[:kept], tokens(1, 30)]))
            replies.append(tokens(1, 70))
    batch = Batch.of(contexts, replies)
    batch = with_advantages(batch, torch.randn(len(batch), generator=random))
    return batch.with_columns("target", generation_logprobs=torch.zeros(batch.num_targets))


def pair_batch(pairs):
    """Return random preference pairs, whose prompts are long enough for any family to share."""
    random = torch.Generator().manual_seed(0)

    def tokens(least, most):
        length = int(torch.randint(least, most, (), generator=random))
        return torch.randint(tiny.VOCAB, (length,), generator=random)

    prompts = [prompt for prompt in [tokens(40, 70) for _ in range(pairs)] for _ in range(2)]
    batch = Batch.of(prompts, [tokens(1, 20) for _ in prompts])
    return replace(batch, group_ids=[sample // 2 for sample in range(len(batch))])


def hf_dpo_loss(batch, logprobs, reference, beta, sft_weight):
    """Return DPO's loss, written out one pair at a time."""
    counts, losses = batch.target_counts.tolist(), []
    ours, fixed = ([part.sum() for part in it.split(counts)] for it in (logprobs, reference))
    for chosen in range(0, len(counts), 2):
        margin = (ours[chosen] - ours[chosen + 1]) - (fixed[chosen] - fixed[chosen + 1])
        losses.append(-(beta * margin).sigmoid().log() - sft_weight * ours[chosen])
    return torch.stack(losses).mean()


def with_advantages(batch, per_sample):
    return batch.with_columns("target", advantages=batch.for_each_target(per_sample))


def with_random_experts(batch, routed_layers):
    """Give each token 2 of the tiny models' 8 experts in each layer, for router replay."""
    random = torch.Generator().manual_seed(0)
    scores = torch.rand(len(batch.tokens), routed_layers, 8, generator=random)
    return batch.with_columns("token", routed_experts=scores.topk(2).indices.to(torch.uint8))


def force_stock_routers(monkeypatch, batch):
    """Their last top-k is their choice. The oracle runs one whole sample at a time."""
    samples = batch["routed_experts"].long().split(batch.lengths.tolist())
    choices = (layer for sample in samples for layer in sample.unbind(1))

    def forced(scores, k, dim, **options):
        if scores.shape[dim] != 8:
            return scores.topk(k, dim, **options)
        chosen = next(choices)
        return scores.gather(1, chosen), chosen

    monkeypatch.setattr(torch, "topk", forced)


def with_experts_by_token(batch, routed_layers):
    """Route equal tokens alike, for router replay, except for token 70 of every third sample."""
    random = torch.Generator().manual_seed(0)
    by_token = torch.rand(tiny.VOCAB, routed_layers, 8, generator=random).topk(2).indices
    batch = batch.with_columns("token", routed_experts=by_token[batch.tokens].to(torch.uint8))
    for experts in batch.routed_experts()[::3]:
        experts[70:71] = (experts[70:71] + 1) % 8
    return batch


def batch_of(lengths, vocab=tiny.VOCAB):
    """Return random samples, each with the given lengths of prompt and response."""
    random = torch.Generator().manual_seed(0)
    prompts, responses = (
        [torch.randint(vocab, (length,), generator=random) for length in part]
        for part in zip(*lengths, strict=True)
    )
    batch = with_advantages(
        Batch.of(prompts, responses), torch.randn(len(lengths), generator=random)
    )
    return batch.with_columns("target", generation_logprobs=torch.zeros(batch.num_targets))


def hf_inputs(model_folder, data_folder, rows):
    """Return what the Hugging Face processor makes of each row. Images are in `data_folder`."""
    # For Qwen3.5, transformers would rebuild the tiny tokenizer by the real one's rules.
    words = transformers.TokenizersBackend.from_pretrained(model_folder)
    processor = transformers.AutoProcessor.from_pretrained(model_folder, tokenizer=words)
    inputs = []
    for row in rows:
        listed = (
            message["content"]
            for message in row["messages"]
            if isinstance(message["content"], list)
        )
        names = [part["image"] for parts in listed for part in parts if part["type"] == "image"]
        images = [PIL.Image.open(data_folder / name).convert("RGB") for name in names]
        text = processor.apply_chat_template(row["messages"])
        inputs.append(dict(processor(images=images or None, text=text, return_tensors="pt")))
    return inputs


def hf_logprobs(model, batch, inputs=None):
    """Return the targets' log-probabilities. With `inputs`, `batch` only says which are targets."""
    parts = []
    for number, (tokens, mask) in enumerate(zip(*batch.samples(), strict=True)):
        tokens, mask = tokens.to(model.device, torch.long), mask.to(model.device)
        given = inputs[number] if inputs else {"input_ids": tokens[None]}
        assert given["input_ids"][0].tolist() == tokens.tolist()
        logits = model(**given, use_cache=False).logits[0, :-1].float()
        parts.append(logits.log_softmax(-1).gather(-1, tokens[1:, None])[mask[1:], 0])
    return torch.cat(parts)


def target_logprobs(hidden, head, targets, sampling, chunk_size=None):
    """Run our head over a vocabulary that is not sharded."""
    whole = HeadSlice(0, len(head))
    return Logprobs.of(*head_scores(hidden, head, targets, sampling, chunk_size, whole))


def weighted_likelihood(logprobs, batch):
    """This loss weights every sample's log-likelihood by its advantage."""
    total = -(batch["advantages"] * logprobs.sampled).sum()
    return Loss(total, batch.target_counts.sum(), {})


def hf_gradients(folder, batch, inputs=None, with_tower=False):
    """Return the loss of `weighted_likelihood`, and each parameter's gradient."""
    model = tiny.hf_model(folder)
    loss = -(batch["advantages"] * hf_logprobs(model, batch, inputs)).mean()
    loss.backward()
    weights = tiny.text_tensors(model.named_parameters())
    weights |= tiny.tower_tensors(model.named_parameters()) if with_tower else {}
    return loss.item(), {name: weight.grad for name, weight in weights.items()}


def hf_gradients_and_norm(folder, batch):
    """Return what `hf_gradients` does, and the norm of all the gradients together."""
    loss, gradients = hf_gradients(folder, batch)
    return loss, gradients, torch.nn.utils.get_total_norm(gradients.values()).item()


def assert_step_follows(logged, loss, model, optimizer):
    """Take a stock training step on `loss`, and compare it with the one that a run `logged`."""
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    assert logged["train/loss"] == pytest.approx(loss.item(), rel=1e-3)
    assert logged["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-2)


def assert_near(actual, expected, tolerance):
    """Compare each tensor, relative to its own norm, and return the largest error."""
    assert actual.keys() == expected.keys()
    errors = {
        name: float((actual[name].cpu() - tensor).norm() / tensor.norm().clamp(min=1e-12))
        for name, tensor in expected.items()
    }
    too_far = {name: error for name, error in errors.items() if not error <= tolerance}
    assert not too_far, too_far
    return max(errors.values(), default=0.0)
