import json

import pytest

from nemo_rl.checkpoint.model_config import ModelConfig

YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    "in_file",
    [{"rope_theta": 1e6}, {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}],
    ids=["transformers 4", "transformers 5"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 1e6}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 1e6}),
        ({"rope_theta": 5e6}, {"rope_type": "default", "rope_theta": 5e6}),
    ],
)
def test_a_rotary_override_changes_only_what_it_names(tmp_path, in_file, overrides, expected):
    stated = {"model_type": "qwen3", "num_hidden_layers": 1} | in_file
    (tmp_path / "config.json").write_text(json.dumps(stated))
    config = ModelConfig.read(tmp_path, overrides)
    assert config.parsed.rope_parameters.items() >= expected.items()
    assert config.changes == {"rope_parameters": expected}
