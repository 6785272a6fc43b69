"""A secret is hidden however a free-form map passes it on."""

import pytest

from nemo_rl.config.algorithms import ALGORITHMS
from nemo_rl.config.load import load_config, to_yaml

GENERATED = "q7Zr41mXw09LkT3vB8"


@pytest.mark.parametrize(
    ("kwargs", "secret"),
    [
        ("{conn: 'host=db user=a password=hunter2a'}", "hunter2a"),
        ("{cmd: 'judge --password=hunter2b --fast'}", "hunter2b"),
        ("{cmd: 'judge --hf-token hunter2c'}", "hunter2c"),
        ("{args: [--fast, --api-key, hunter2d]}", "hunter2d"),
        ("{headers: [[Authorization, Basic hunter2e]]}", "hunter2e"),
        ("{env: [{name: API_KEY, value: hunter2f}]}", "hunter2f"),
        ("{MYSQL_PWD: 1234.5678}", "1234.5678"),
        ("{NEW_TOKEN: hunter2g}", "hunter2g"),
        *(
            (f"{{{name}: {GENERATED}{number}}}", GENERATED)
            for number, name in enumerate(["SLACK_TOKEN_USER", "REWARD_KEY", "wandbkey"])
        ),
    ],
)
def test_it_is_not_in_the_saved_config(config_file, kwargs, secret):
    saved = to_yaml(load_config(config_file, [f"policy.optimizer.kwargs={kwargs}"]))
    assert secret not in saved and "<hidden>" in saved


def test_settings_in_the_same_forms_stay_readable(config_file):
    kwargs = "{args: [--max-new-tokens, 64], reward_key: final_score, stop: [token, halt]}"
    assert "<hidden>" not in to_yaml(
        load_config(config_file, [f"policy.optimizer.kwargs={kwargs}"])
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_default_of_any_algorithm_is_taken_for_a_secret(algorithm):
    assert "<hidden>" not in to_yaml(load_config(ALGORITHMS[algorithm].default_config))
