"""These helpers make tiny reward models, and score with unmodified transformers as the oracle."""

import torch
import torch.nn.functional as F
import transformers
import yaml

from fixtures import tiny
from nemo_rl.models.meta_init import without_fla
from tests.functional.jobs import write_dpo_config


def save_reward_model(folder, family="llama", num_labels=1, **changes):
    """Save a tiny model with a random score head, as transformers would."""
    body = tiny.save_model(folder / "body", family, **changes)
    with without_fla():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            body, num_labels=num_labels
        )
    model.score.weight.data += 0.05 * torch.randn_like(model.score.weight)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def hf_classifier(folder):
    """Load a reward model, and check that every one of its weights came from the files."""
    with without_fla():
        model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def conversation(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


def hf_scores(model, folder, conversations):
    """Score conversations in one padded batch, with the tokenizer in `folder`."""
    tokenizer = transformers.TokenizersBackend.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
    return model(**inputs, use_cache=False).logits[:, 0]


def hf_pair_scores(model, folder, rows):
    """Return the scores of the rows' chosen replies, and those of their rejected ones."""
    return [
        hf_scores(model, folder, [conversation(row["prompt"], row[key]) for row in rows])
        for key in ("chosen", "rejected")
    ]


def hf_pair_loss(model, folder, rows):
    chosen, rejected = hf_pair_scores(model, folder, rows)
    return F.softplus(rejected - chosen).mean()


def hf_token_scores(model, head, batch):
    """Apply `head` [1, width] to a language model's last hidden state before each target."""
    parts = []
    for tokens, mask in zip(*batch.samples(), strict=True):
        hidden = model.model(input_ids=tokens.long()[None], use_cache=False).last_hidden_state
        parts.append(hidden[0, :-1][mask[1:]] @ head[0])
    return torch.cat(parts)


def write_rm_config(folder, model):
    """Write the run of `write_dpo_config`, as one that trains a reward model."""
    config = yaml.safe_load(write_dpo_config(folder, model).read_text())
    of_dpo = ("reference_policy_kl_penalty", "sft_loss_weight")
    config["rm"] = {key: value for key, value in config.pop("dpo").items() if key not in of_dpo}
    (folder / "rm.yaml").write_text(yaml.safe_dump(config))
    return folder / "rm.yaml"
