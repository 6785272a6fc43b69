"""This reference for the sampling distribution uses transformers' own filters, on whole logits."""

import transformers

# With -inf as the logit of a filtered token, autograd would give the entropy a gradient of NaN.
FILTERED = -1e4


def entropy_and_logprobs(logits, sampling):
    """Return the entropy [tokens] and the log-softmax [tokens, vocab]."""
    logits = logits / sampling.temperature
    if sampling.top_k:
        logits = transformers.TopKLogitsWarper(sampling.top_k, FILTERED)(None, logits)
    if sampling.top_p < 1:
        logits = transformers.TopPLogitsWarper(sampling.top_p, FILTERED)(None, logits)
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs).sum(-1), logprobs
