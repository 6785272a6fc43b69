"""A row's own marks and masks decide which of its tokens carry loss."""

import pytest

from nemo_rl.errors import UserError
from tests.rendering import PLAIN, assistant, chat_with, examples, sft_text, sft_texts, user

MARKS_OFF = [
    *({mark: 0} for mark in ("weight", "loss", "loss_mask", "step_loss_mask", "loss_weight")),
    *({mark: False} for mark in ("loss", "train", "training", "trainable")),
    {"weight": 0.0},
    {"loss_scale": 0},
    {"masked": True},
]


@pytest.mark.parametrize("mark", MARKS_OFF)
def test_a_marked_reply_stays_in_the_text_without_loss(mark):
    on = {name: not value for name, value in mark.items()}
    row = {
        "messages": [
            user("2+2?", **mark),
            assistant("5", **mark),
            user("No."),
            assistant("4", **on),
        ]
    }
    assert sft_text(row) == "user:2+2?</s>assistant:5</s>user:No.</s>«assistant:4</s>»"


def test_sharegpts_weights_count_and_a_weight_of_one_changes_nothing():
    turns = [("human", "a", 1), ("gpt", "b", 1.0), ("human", "c", None), ("gpt", "d", 0.0)]
    row = {
        "conversations": [
            dict(zip(("from", "value", "weight"), turn, strict=True)) for turn in turns
        ]
    }
    assert sft_text(row) == "user:a</s>«assistant:b</s>»user:c</s>assistant:d</s>"


@pytest.mark.parametrize("only_final", [False, True])
def test_a_row_whose_loss_is_all_turned_off_is_dropped_and_counted(only_final, caplog):
    earlier = [user("a"), assistant("b", weight=int(only_final))]
    rows = [{"messages": [*earlier, user("c"), assistant("d", weight=weight)]} for weight in (0, 1)]
    assert len(sft_texts(rows, sft={"only_unmask_final": only_final})) == 1
    assert "dropped 1 of 2 rows that have no token to learn" in caplog.text


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([user("a"), assistant("b", weight=0.5)], "weight=0.5.*use 0 or 1"),
        ([user("a"), assistant("b", train="no")], "train='no'"),
        ([user("a"), assistant("b", weight=1, loss=0)], "loss and weight disagree"),
        ([user("a", train=True), assistant("b")], "only the assistant's can carry loss"),
        ([user("a"), assistant([{"type": "text", "text": "b", "train": False}])], "whole messages"),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(messages, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        sft_text({"messages": messages})


@pytest.mark.parametrize(
    ("masks", "tokens", "trained"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [4, 5, 6, 7], [6, 7]),
        ({"assistant_masks": [False, True, False, True]}, [4, 5, 6, 7], [5, 7]),
        ({"loss_mask": [0.0, 1.0, 1.0, 0.0], "labels": [4, 5, -100, 7]}, [4, 5, 6, 7], [5]),
        ({"attention_mask": [1, 1, 0, 0], "labels": [4, 5, 6, 7]}, [4, 5], [5]),
        ({"attention_mask": [0, 1, 1, 1], "position_ids": [1, 0, 1, 2]}, [5, 6, 7], [6, 7]),
        ({"attention_mask": None, "seq_lengths": [4]}, [4, 5, 6, 7], [5, 6, 7]),
    ],
)
def test_masks_beside_input_ids_count_and_padding_is_removed(masks, tokens, trained):
    (example,) = examples([{"input_ids": [4, 5, 6, 7], **masks}], chat_with(PLAIN))
    assert example.tokens.tolist() == tokens
    assert example.tokens[example.loss_mask].tolist() == trained


def test_a_row_of_only_padding_is_dropped():
    rows = [{"input_ids": [4, 5], "attention_mask": [mask, mask]} for mask in (0, 1)]
    assert len(examples(rows, chat_with(PLAIN))) == 1


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ({"completion_mask": [1, 1]}, "completion_mask must hold a 0 or a 1 for each of the 3"),
        ({"loss_mask": [0, 0.5, 1]}, "loss_mask must hold a 0 or a 1"),
        ({"attention_mask": [1, 1, 2]}, "attention_mask must hold a 0 or a 1"),
        ({"position_ids": [0, 1, 0]}, "packs several samples"),
        ({"seq_lengths": [2, 1]}, "packs several samples"),
    ],
)
def test_a_mask_that_cannot_be_followed_is_refused(masks, cause):
    with pytest.raises(UserError, match=cause):
        examples([{"input_ids": [4, 5, 6], **masks}], chat_with(PLAIN))
