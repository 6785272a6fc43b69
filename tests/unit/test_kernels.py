"""These tests check the head, sampling, attention and compile settings on a CPU."""

import os

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from nemo_rl.kernels import attention, compiling
from nemo_rl.kernels.compiling import compiled, keep_caches
from nemo_rl.sampling import Sampling
from tests.oracle import target_logprobs

LOGITS = torch.tensor([[2.0, 1.0, 0.0]])


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(), -0.4076),
        (Sampling(temperature=0.5), -0.1429),
        (Sampling(top_p=0.8), -0.3133),
        (Sampling(top_k=2), -0.3133),
        (Sampling(top_k=99), -0.4076),
        (Sampling(top_k=2, top_p=0.7), 0.0),
    ],
)
def test_trainer_and_generator_see_the_same_distribution(sampling, expected):
    trained = target_logprobs(LOGITS, torch.eye(3), torch.tensor([0]), sampling).sampled
    ids, drawn = sampling.draw(LOGITS.expand(4000, 3), torch.Generator().manual_seed(0))
    assert trained.item() == pytest.approx(expected, abs=1e-4)
    assert drawn[ids == 0][0].item() == pytest.approx(expected, abs=1e-4)
    assert (ids == 0).float().mean().log().item() == pytest.approx(expected, abs=0.04)


def test_a_token_outside_the_nucleus_is_flagged_and_finite():
    logprobs = target_logprobs(LOGITS, torch.eye(3), torch.tensor([2]), Sampling(top_p=0.8))
    assert not logprobs.in_nucleus.item()
    assert logprobs.sampled.item() == pytest.approx(-2.3133, abs=1e-4)


@pytest.mark.parametrize("chunk_size", [1, 4, None])
@pytest.mark.parametrize("top_k", [None, 5])
def test_the_chunked_head_has_autograds_gradients(chunk_size, top_k):
    torch.manual_seed(0)
    hidden, head = (torch.randn(rows, 8, requires_grad=True) for rows in (10, 13))
    targets, grad_output = torch.randint(13, (10,)), torch.randn(2, 10)
    ours = target_logprobs(hidden, head, targets, Sampling(0.7, top_k=top_k), chunk_size)

    logits = hidden @ head.T / 0.7
    target_logit = logits[range(10), targets]
    plain = [
        target_logit - logits.topk(top_k or 13).values.logsumexp(1),
        target_logit - logits.logsumexp(1),
    ]
    outputs = [torch.stack(pair) for pair in (ours[:2], plain)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(
        *(torch.autograd.grad(output, (hidden, head), grad_output) for output in outputs)
    )


def test_the_head_keeps_no_logits_for_the_backward_pass():
    saved = []
    hidden, head = (torch.randn(rows, 2, requires_grad=True) for rows in (50, 60))
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.numel()), print
    ):
        target_logprobs(hidden, head, torch.zeros(50, dtype=torch.long), Sampling(top_p=0.9))
    assert 0 < sum(saved) < 50 * 60 / 4


@pytest.mark.parametrize("window", [None, 3])
def test_the_attention_reference_is_the_same_in_chunks(monkeypatch, window):
    torch.manual_seed(0)
    query, key, value = (torch.randn(16, heads, 8) for heads in (4, 2, 2))
    keys = torch.tensor([*range(9), 0, 1, 2, 3, *range(9, 16)])
    segments = attention.Segments([9, 7], [9, 11], keys)
    whole = attention.packed_attention(query, key, value, segments, 0.3, window)
    monkeypatch.setattr(attention, "_QUERY_CHUNK", 4)
    chunked = attention.packed_attention(query, key, value, segments, 0.3, window)
    torch.testing.assert_close(chunked, whole)


def test_a_function_is_compiled_for_more_variants_than_torch_allows_by_default(monkeypatch):
    """Past the limit, torch would run a block eagerly, and only log a warning."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(compiling, "_BACKEND", backend)
    default_limit = torch.compiler.config.recompile_limit
    add_length = compiled(lambda tensor, name: tensor + len(name))
    for length in range(default_limit + 2):
        add_length(torch.zeros(3), "x" * length)
    assert len(graphs) == default_limit + 2
    assert torch.compiler.config.recompile_limit == default_limit


@pytest.mark.parametrize("set_by", [None, "by torch", "by the user"])
def test_compile_caches_leave_tmp_unless_the_user_says_where(monkeypatch, tmp_path, set_by):
    """torch writes its own choice into the variable once it has used it."""
    folders = {None: None, "by torch": default_cache_dir(), "by the user": "/lasting"}
    environment = {"XDG_CACHE_HOME": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": folders[set_by]}
    monkeypatch.setattr(
        os, "environ", {name: value for name, value in environment.items() if value}
    )
    keep_caches()
    expected = "/lasting" if set_by == "by the user" else f"{tmp_path}/nemo_rl/inductor"
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == expected
