"""Samples that are long enough to change a model's rotary frequencies are refused."""

import pytest
import torch

from fixtures import tiny
from nemo_rl.cli import main
from nemo_rl.errors import UserError
from nemo_rl.models.causal_lm import CausalLM
from nemo_rl.models.rotary import fixed_rotary_length

FACTORS = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
LONGROPE = {"rope_type": "longrope", "factor": 32.0, "original_max_position_embeddings": 16}
LONGROPE |= FACTORS
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}


@pytest.mark.parametrize("rope", [LONGROPE, DYNAMIC, {"rope_type": "yarn", "factor": 4.0}])
def test_the_limit_is_where_transformers_changes_the_first_tokens_result(rope):
    config = tiny.model_config("llama", rope_parameters=rope)
    rotary, limit = tiny.from_config(config).model.rotary_emb, fixed_rotary_length(config)

    def of_second_token(length):
        return rotary(torch.zeros(1), torch.arange(length)[None])[1][0, 1]

    short, longest = of_second_token(2), limit or 1000
    assert torch.equal(of_second_token(longest), short)
    assert torch.equal(of_second_token(longest + 1), short) == (limit is None)


def test_a_longer_sample_is_not_packed():
    model, tokens = CausalLM(tiny.model_config("llama", rope_parameters=LONGROPE)), torch.arange(17)
    with pytest.raises(UserError, match="a sample of 17 tokens is longer than the 16 tokens"):
        model.pack([tokens], [tokens > 0])


def test_a_run_that_allows_longer_samples_is_refused(tmp_path, capsys):
    tiny.model_config("llama", rope_parameters=LONGROPE).save_pretrained(tmp_path / "model")
    assert main(["plan", "--config", str(tiny.write_config(tmp_path, tmp_path / "model"))]) == 2
    assert "max_total_sequence_length=32 is longer than the 16" in capsys.readouterr().err
