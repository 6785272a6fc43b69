"""A format-1 checkpoint knows its own experiment from its config, and keeps its tokens."""

import pytest
import yaml

from fixtures import tiny
from fixtures.configs import SFT_EXAMPLE
from nemo_rl.algorithms.sft import read_examples
from nemo_rl.config.load import load_config, to_yaml
from nemo_rl.errors import UserError
from nemo_rl.run import format_1
from nemo_rl.run.preflight import read_inputs


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("data.validation.data_path=copy.jsonl", []),
        ("data.validation.data_path=train.jsonl", ["validation rows"]),
        ("data.validation.data_path=owner/hub-set", ["validation rows"]),
        ("env.python.reward=moved.py:digits", []),
        ("env.python.reward=moved.py:letters", ["reward or environment"]),
        ("grpo.seed=1", ["seed"]),
    ],
)
def test_a_file_may_move_or_be_copied_but_not_change(config_file, monkeypatch, override, changed):
    monkeypatch.chdir(folder := config_file.parent)
    for name in ("val.jsonl", "copy.jsonl"):
        tiny.write_rows(folder / name, [{"input": "a", "output": "1"}])
    (folder / "reward.py").rename(folder / "moved.py")
    before, after = (
        yaml.safe_load(
            to_yaml(load_config(config_file, ["data.validation.data_path=val.jsonl", *more]))
        )
        for more in ([], [override])
    )
    assert format_1.changed_parts(before, after, has_same_rows=True) == changed


def test_a_bos_that_the_old_default_added_is_not_dropped_halfway(tmp_path):
    model = tiny.save_model(tmp_path / "model")
    tiny.tokenizer(adds_bos=False).save_pretrained(model)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"input": "a", "output": "b"}] * 32)

    def check(*overrides):
        settings = [
            f"policy={{model_name: {model}, max_total_sequence_length: 32}}",
            "policy.tokenizer.chat_template=null",
            f"data.train={{dataset_name: ResponseDataset, data_path: {rows}}}",
            "data.validation=null",
            "sft={val_period: 0, val_at_start: false}",
        ]
        config = load_config(SFT_EXAMPLE, [*settings, *overrides])
        inputs = read_inputs(config, "cpu", read_examples)
        format_1.check_same_bos({"data": {"add_bos": True}}, inputs)

    check("data.add_bos=true")
    with pytest.raises(UserError, match=r"set data\.add_bos=true"):
        check()
