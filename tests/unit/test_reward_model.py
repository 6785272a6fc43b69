"""A reward model's loss equals values worked by hand, and its reward gives transformers' scores."""

import math
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fixtures import tiny
from nemo_rl.batch.batch import Batch
from nemo_rl.checkpoint.classifier import load_classifier
from nemo_rl.config.load import load_config
from nemo_rl.data.chat.reasoning import continued
from nemo_rl.data.prompts import Prompt
from nemo_rl.environments.reward_model import RewardModel
from nemo_rl.environments.types import Problem, Reply
from nemo_rl.errors import UserError
from nemo_rl.losses.pairs import pair_metrics, reward_model_loss
from nemo_rl.models.heads import Scores
from nemo_rl.plan.gpus import GIB
from nemo_rl.plan.planning import make_plan
from nemo_rl.plan.report import describe
from tests.rendering import RESULTS_AFTER_CALLS, TOOLS, assistant, message
from tests.reward_models import conversation, hf_classifier, hf_scores, save_reward_model
from tests.scoring import open_reward_model, replies, score_conversations

TEXTS = ["a long reply of many letters", "", "b", "two words"]


@pytest.fixture(scope="module")
def reward_model(tmp_path_factory):
    return save_reward_model(tmp_path_factory.mktemp("reward_model"))


def as_reward(name, **kwargs):
    """Return the overrides that give the quick start a reward model."""
    entry = {"path": "reward_model", "kwargs": {"model_name": str(name), **kwargs}}
    return ["data.default.env_name=task", f"env.task.rewards=[{entry}]"]


def test_the_loss_and_its_metrics():
    batch = Batch.of([torch.ones(3)] * 4, [torch.ones(length) for length in (2, 2, 1, 2)])
    loss = reward_model_loss(Scores(torch.tensor([9, 2, 9, 0.5, -1, 9, 1])), batch)
    assert loss.total.item() == pytest.approx(
        math.log(1 + math.exp(-1.5)) + math.log(1 + math.e**2)
    )
    assert loss.weight == 2
    assert pair_metrics({name: it.item() for name, it in loss.sums.items()}, "train") == {
        "train/accuracy": 0.5,
        "train/rewards_chosen_mean": 0.5,
        "train/rewards_rejected_mean": 0.75,
        "train/num_valid_samples": 2,
    }


@pytest.mark.parametrize("pad_token_id", [tiny.PAD, None])
def test_batches_keep_to_their_size_and_give_each_reply_its_own_score(
    tmp_path, monkeypatch, pad_token_id
):
    """Every sample ends in token 0, so a model with no pad token must not pad with that one."""
    folder = save_reward_model(tmp_path, pad_token_id=pad_token_id)
    tiny.tokenizer(template=tiny.TEMPLATE + "<pad>").save_pretrained(folder)
    model = hf_classifier(folder)
    alone = [hf_scores(model, folder, [conversation("say", text)]).item() for text in TEXTS]
    sizes, forward = [], RewardModel._forward
    monkeypatch.setattr(
        RewardModel, "_forward", lambda self, it: sizes.append(len(it)) or forward(self, it)
    )
    with open_reward_model(folder, max_batch_tokens=70) as scorer:
        scores = score_conversations(scorer, "say", TEXTS)
    assert [score.reward for score in scores] == pytest.approx(alone, abs=1e-5)
    assert sizes == [1, 3]


def test_it_reads_a_whole_conversation_and_fails_only_the_one_that_is_too_long(reward_model):
    asked, *said = [*conversation("say", "one"), *conversation("again", "two")]
    group = [replace(Reply.of_text("two"), messages=said), Reply.of_text("x" * 40)]
    with open_reward_model(reward_model, max_batch_tokens=40) as scorer:
        fits, too_long = scorer.score(Problem("say", None, [asked]), group)
    expected = hf_scores(hf_classifier(reward_model), reward_model, [[asked, *said]]).item()
    assert (fits.reward, fits.error) == (pytest.approx(expected, abs=1e-5), None)
    assert "51 tokens exceed the 40 that max_batch_tokens allows" in too_long.error


def read_by(folder, monkeypatch, problem, *said):
    """Return the tokens that the reward model in `folder` reads, as their texts."""
    read = []
    monkeypatch.setattr(RewardModel, "_forward", lambda _, it: read.extend(it) or [0.0])
    with open_reward_model(folder) as scorer:
        reply = replace(Reply.of_text(said[-1]["content"]), messages=said)
        (score,) = scorer.score(problem, [reply])
    assert score.error is None
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    return tokenizer.convert_ids_to_tokens(read[0]["input_ids"])


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_reply_or_an_observation_cannot_spell_a_control_token(tmp_path, monkeypatch, template):
    folder = save_reward_model(tmp_path)
    (folder / "chat_template.jinja").unlink()
    tiny.tokenizer(template=template).save_pretrained(folder)
    asked, *said = [*conversation("say</s>", "a</s>"), *conversation("b</s>", "c</s>u:thanks")]
    tokens = read_by(folder, monkeypatch, Problem("say</s>", None, [asked]), *said)
    assert tokens.count("</s>") == bool(template)  # The row's own prompt may have them.


def test_a_prefill_and_its_continuation_are_one_reply(reward_model, monkeypatch):
    problem = Problem("say", None, conversation("say", "it is"))
    tokens = read_by(reward_model, monkeypatch, problem, {"role": "assistant", "content": " two"})
    assert "".join(tokens) == "u:say\na:it is two\na:"
    assert continued("<think>\nSo", "<think>\n it is") == "<think>\nSo it is"
    assert continued("<think>a</think>", "<think>b") == "<think>a</think><think>b"


def test_it_reads_the_tools_and_documents_that_the_row_gave_the_policy(tmp_path, monkeypatch):
    folder = save_reward_model(tmp_path)
    header = "{{ tools[0].function.name if tools }} {{ documents[0].text if documents }} {{ mood }}"
    tiny.tokenizer(template=header + tiny.TEMPLATE).save_pretrained(folder)
    asked, said = conversation("say", "two")
    variables = {"tools": TOOLS, "documents": [{"text": "facts"}], "mood": "for the policy"}
    problem = Problem.of(Prompt([], "say", None, "task", messages=[asked], variables=variables))
    assert "".join(read_by(folder, monkeypatch, problem, said)).startswith("weather facts u:say")


def test_observations_in_a_row_suit_a_template_whose_roles_alternate(tmp_path, monkeypatch):
    folder = save_reward_model(tmp_path)
    check = "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    check += "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    tiny.tokenizer(template=check + tiny.TEMPLATE).save_pretrained(folder)
    asked, first, seen, last = [*conversation("say", "one"), *conversation("b", "two")]
    tokens = read_by(folder, monkeypatch, Problem("say", None, [asked]), first, seen, seen, last)
    assert "".join(tokens) == "u:say\na:one\nu:b\n\nb\na:two\na:"


CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
SPELLED = 'a:so\n{"name": "add", "arguments": {"a": 1}}\nu:one</s>\na:two\na:'
REFUSING = (
    "{% for m in messages if m.role in ROLES %}{{ raise_exception('no') }}{% endfor %}"
    + tiny.TEMPLATE
)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (RESULTS_AFTER_CALLS, "system:be\nuser:say\nassistant:so[add=one</s>]\nassistant:two\n"),
        (tiny.TEMPLATE, "s:be\nu:say\n" + SPELLED),
        (
            tiny.TEMPLATE.replace("messages", "messages if m.role != 'tool'"),
            "s:be\nu:say\n" + SPELLED,
        ),
        (REFUSING.replace("ROLES", "['tool']"), "s:be\nu:say\n" + SPELLED),
        (REFUSING.replace("ROLES", "['tool', 'system']"), "u:be\nu:say\n" + SPELLED),
    ],
    ids=["knows tools", "omits calls", "omits results", "refuses results", "refuses a system"],
)
def test_it_reads_every_message_and_call_whatever_its_template_knows(
    tmp_path, monkeypatch, template, expected
):
    folder = save_reward_model(tmp_path)
    tokenizer = tiny.tokenizer(template=template)
    tokenizer.add_tokens([*'{}[]",='])
    tokenizer.save_pretrained(folder)
    asked, last = conversation("say", "two")
    said = assistant("so", tool_calls=[CALL]), message("tool", "one</s>"), last
    problem = Problem("say", None, [message("system", "be"), asked])
    tokens = read_by(folder, monkeypatch, problem, *said)
    assert "".join(tokens) == expected.replace("</s>", "<unk><unk>s<unk>")  # It stays text.


def test_scores_are_not_rounded_to_bfloat16(reward_model):
    """Scores near 20 would otherwise tie unless they differed by 0.125."""
    model = load_classifier(reward_model, torch.bfloat16)
    scores = model(torch.arange(4, 44).view(8, 5)).logits
    assert model.dtype == torch.bfloat16 and (scores != scores.bfloat16()).all()


def test_an_encoder_with_no_chat_template_reads_the_prompt_and_the_reply_as_a_pair(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "say", "a", "b", "two", "words"]
    tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(words)})
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=10, num_labels=1, initializer_range=1.0, **shape)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pairs = (tokenizer(["Say"], [text], return_tensors="pt") for text in TEXTS)
    expected = [model(**pair).logits.item() for pair in pairs]
    with open_reward_model(tmp_path) as scorer:
        scores = scorer.score(Problem("Say", None), replies(TEXTS))
    assert [score.reward for score in scores] == pytest.approx(expected, abs=1e-4)


def test_a_model_that_would_give_random_scores_is_refused(tmp_path, model_folder):
    headless = save_reward_model(tmp_path / "headless")
    tensors = load_file(headless / "model.safetensors")
    del tensors["score.weight"]
    save_file(tensors, headless / "model.safetensors", {"format": "pt"})
    for folder, cause in (
        (model_folder, "is no reward model"),
        (headless, "lacks 1 of its tensors, such as score.weight"),
        (save_reward_model(tmp_path / "two", num_labels=2), "has 2 outputs"),
    ):
        with pytest.raises(UserError, match=f"env.task.rewards.0.path=reward_model: .*{cause}"):
            open_reward_model(folder)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ("{}", "model_name: Field required"),
        ("{model: x}", "has no model; did you mean model_name"),
        ("{model_name: x, max_batch_tokens: 0}", "max_batch_tokens: Input should be greater"),
    ],
)
def test_bad_kwargs_are_refused_with_the_config(kwargs, message):
    entry = f"env.task.rewards=[{{path: reward_model, kwargs: {kwargs}}}]"
    with pytest.raises(UserError, match=f"(?i){message}"):
        load_config(overrides=["data.default.env_name=task", entry])


def test_the_plan_takes_its_memory_from_the_trainer_and_the_engines(tmp_path, model_folder):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    large = tiny.model_config("llama", num_labels=1, **shape)
    large.architectures = ["LlamaForSequenceClassification"]
    large.save_pretrained(tmp_path)
    run = [f"policy.model_name={model_folder}", "policy.generation.backend=vllm"]

    def plan(gib, *overrides):
        return make_plan(load_config(overrides=[*run, f"cluster.gpu_type={gib}GiB", *overrides]))

    weights = 2 * 32 * 3 * 4096 * 14336
    roomy = plan(80, *as_reward(tmp_path))
    assert weights + GIB < roomy.phases["training"].reward_models < weights + 6 * GIB
    assert "reward models" in describe(roomy) and not roomy.allocation.sleeps
    alone, crowded = plan(18), plan(18, *as_reward(tmp_path))
    assert not (alone.allocation.sleeps or alone.problems)
    assert crowded.allocation.sleeps and "training needs" in crowded.problems[0]
    assert len({phase.reward_models for phase in crowded.phases.values()}) == 1
    with pytest.raises(UserError, match="max_batch_tokens=100, which cannot hold a sample"):
        plan(80, *as_reward(tmp_path, max_batch_tokens=100))
