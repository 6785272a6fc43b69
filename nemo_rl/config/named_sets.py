"""This module lists the built-in data sets that `dataset_name` can name."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class NamedSet:
    """This says which columns of a built-in data set to read, and its hub name if it has one."""

    hub_name: str | None = None
    input_key: str = "input"
    output_key: str = "output"
    subset: str | None = None
    split: str = "train"
    answer_marker: str | None = None
    """If this is set, GRPO's answer is the text after its last occurrence in the output column."""
    context_key: str | None = None
    """If this is set, that column's text is the system message."""
    distractor_keys: tuple[str, ...] = ()
    """These columns hold the wrong options of a multiple-choice question.

    If there are any, the prompt lists them with the right one, and the answer is its letter.
    """


_DAPO_COLUMNS = ("prompt", "reward_model.ground_truth")
_GPQA = NamedSet(
    "Idavidrein/gpqa",
    "Question",
    "Correct Answer",
    subset="gpqa_main",
    distractor_keys=("Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3"),
)
OWN_ROWS = ("ResponseDataset", "openai_format", "PreferenceDataset", "BinaryPreferenceDataset")
"""These names all mean that the rows are the user's own, from `data_path`."""
NAMED_SETS = {
    **dict.fromkeys(OWN_ROWS, NamedSet()),
    "larger_number": NamedSet(),
    "GSM8K": NamedSet("openai/gsm8k", "question", "answer", subset="main", answer_marker="####"),
    "OpenMathInstruct-2": NamedSet(
        "nvidia/OpenMathInstruct-2", "problem", "expected_answer", split="train_1M"
    ),
    "DeepScaler": NamedSet("agentica-org/DeepScaleR-Preview-Dataset", "problem", "answer"),
    "DAPOMath17K": NamedSet("BytedTsinghua-SIA/DAPO-Math-17k", *_DAPO_COLUMNS),
    "DAPOMathAIME2024": NamedSet("BytedTsinghua-SIA/AIME-2024", *_DAPO_COLUMNS),
    "AIME2024": NamedSet("HuggingFaceH4/aime_2024", "problem", "answer"),
    "AIME2025": NamedSet("MathArena/aime_2025", "problem", "answer"),
    "MATH-500": NamedSet("HuggingFaceH4/MATH-500", "problem", "answer", split="test"),
    "GPQA": _GPQA,
    "GPQA-Diamond": replace(_GPQA, subset="gpqa_diamond"),
    "tulu3_sft_mixture": NamedSet("allenai/tulu-3-sft-mixture"),
    "Tulu3Preference": NamedSet("allenai/llama-3.1-tulu-3-8b-preference-mixture"),
    "HelpSteer3": NamedSet("nvidia/HelpSteer3", subset="preference"),
    "squad": NamedSet("rajpurkar/squad", "question", "answers.text.0", context_key="context"),
}
