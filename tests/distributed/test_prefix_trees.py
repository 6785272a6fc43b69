"""An agent's branches share their prefixes, and still give the gradients of stock transformers."""

import pytest

from fixtures import tiny
from tests.distributed.cases import LAYOUTS, case
from tests.distributed.ranks import assert_equal_to_hf, make_trainer, run_on_ranks
from tests.oracle import agent_batch

BATCH = agent_batch(4)
FAMILIES = ["gemma3_text", "qwen3_5_moe", "nemotron_h"]
NAMES = [
    "one rank",
    "checkpointed",
    "cp4 above the kv heads",
    "tp2 sp cp2 ep2",
    "fsdp2 tp2 cp2 ep2 without sp",
    "pp2 tp2 sp cp2 ep2",
    "ep2 fused pp2 tp2 sp saving",
]
QUICK = {("qwen3_5_moe", "tp2 sp cp2 ep2"), ("nemotron_h", "checkpointed")}


@pytest.mark.parametrize(
    ("family", "layout"),
    [case(it, name, quick=(it, name) in QUICK) for it in FAMILIES for name in NAMES],
)
def test_sharing_changes_no_gradient(model_and_oracle, family, layout):
    ranks, settings = LAYOUTS[layout]
    if family not in tiny.WITH_EXPERTS:
        settings = settings | {"expert_parallel_size": 1, "dispatcher": "all_to_all"}
    folder, oracle = model_and_oracle(family)
    assert_equal_to_hf(folder, BATCH, ranks, 1024, settings, oracle=oracle)


def _packed_length(folder):
    return len(make_trainer(folder).policy.pack(BATCH).tokens)


@pytest.mark.parametrize("family", FAMILIES[1:])
def test_a_recurrent_model_computes_half_of_the_tokens(model_and_oracle, family):
    (length,) = run_on_ranks(1, _packed_length, model_and_oracle(family)[0])
    assert length < 0.55 * len(BATCH.tokens)
