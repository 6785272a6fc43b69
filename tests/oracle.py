"""The reference: stock transformers in float32, in one process, one sample at a time."""

import torch

from nemo_rl.data.batch import Batch
from nemo_rl.kernels.logits import HeadSlice
from nemo_rl.kernels.logprobs import Logprobs, head_scores
from nemo_rl.policy.objective import Loss
from tests import tiny


def random_batch(groups, group_size, seed=0, longest=12):
    """Groups share a prompt. Lengths start at one token."""
    random = torch.Generator().manual_seed(seed)

    def tokens():
        length = int(torch.randint(1, longest, (), generator=random))
        return torch.randint(tiny.VOCAB, (length,), generator=random)

    prompts = [prompt for prompt in [tokens() for _ in range(groups)] for _ in range(group_size)]
    responses = [tokens() for _ in prompts]
    return Batch.of(
        prompts,
        responses,
        advantages=torch.randn(len(prompts), generator=random),
        generation_logprobs=-4 + torch.rand(sum(map(len, responses)), generator=random),
    )


def batch_of(lengths, vocab=tiny.VOCAB):
    """Random samples, each with the given lengths of prompt and response."""
    random = torch.Generator().manual_seed(0)
    prompts, responses = (
        [torch.randint(vocab, (length,), generator=random) for length in part]
        for part in zip(*lengths, strict=True)
    )
    return Batch.of(
        prompts,
        responses,
        advantages=torch.randn(len(lengths), generator=random),
        generation_logprobs=torch.zeros(sum(map(len, responses))),
    )


def stock_logprobs(model, batch):
    parts = []
    for tokens, mask in zip(*batch.samples(), strict=True):
        tokens, mask = tokens.to(model.device, torch.long), mask.to(model.device)
        logits = model(tokens[None], use_cache=False).logits[0, :-1].float()
        parts.append(logits.log_softmax(-1).gather(-1, tokens[1:, None])[mask[1:], 0])
    return torch.cat(parts)


def target_logprobs(hidden, head, targets, sampling, chunk_size=None):
    """Our head, over a whole vocabulary."""
    whole = HeadSlice(0, len(head))
    return Logprobs.of(*head_scores(hidden, head, targets, sampling, chunk_size, whole))


def weighted_likelihood(logprobs, batch):
    """An objective in which every sample pulls with its own weight."""
    total = -(batch.for_each_target(batch.advantages) * logprobs.sampled).sum()
    return Loss(total, batch.target_counts.sum(), {})


def stock_gradients(folder, batch):
    """The loss of `weighted_likelihood`, and each parameter's gradient."""
    model = tiny.stock_model(folder)
    loss = -(batch.for_each_target(batch.advantages) * stock_logprobs(model, batch)).mean()
    loss.backward()
    return loss.item(), {
        name: weight.grad for name, weight in tiny.text_tensors(model.named_parameters()).items()
    }


def assert_near(actual, expected, tolerance):
    """Each tensor, relative to its own norm."""
    assert actual.keys() == expected.keys()
    errors = {
        name: float((actual[name].cpu() - tensor).norm() / tensor.norm().clamp(min=1e-12))
        for name, tensor in expected.items()
    }
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}
