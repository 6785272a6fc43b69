"""These helpers write the log folders that the tests of `nemo-rl report` read."""

import numpy as np
import yaml

from nemo_rl.tracking.sinks import FileSink, SampleLog
from nemo_rl.tracking.token_log import TokenLog


def sample(group, reward, tokens=("a", "b"), source="sums", logprobs=None, gaps=0, **fields):
    """Return the record of a sample of one turn, whose tokens have the texts `tokens`."""
    text = "".join(tokens)
    generator = np.float32(logprobs or [-1] * len(tokens))
    record = {
        "prompt": f"question {group}",
        "response": text,
        "answer": "7",
        "environment": "mine",
        "reward": reward,
        "response_tokens": len(tokens),
        "source": source,
        "row": f"{source}.jsonl, line {group + 1}",
        "group": group,
        "transcript": [{"role": "assistant", "text": text, "tokens": len(tokens)}],
        "tokens": TokenLog(np.uint16([*map(len, tokens)]), generator, generator + np.float32(gaps)),
    }
    return record | fields


def four_groups(step):
    """Groups 0 and 1 are sums, and 2 and 3 are words. The mean reward of group g is g / 4."""
    return [
        sample(group, float(member < group), source="sums" if group < 2 else "words")
        for group in range(4)
        for member in range(4)
    ]


def write_run(folder, steps, samples=four_groups, metrics=None, checkpoints="results", **config):
    """Log `steps` into the new `folder`. The reward at a step is a tenth of its number."""
    folder.mkdir(parents=True)
    config["checkpointing"] = {"enabled": True, "checkpoint_dir": checkpoints}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    sink = FileSink(folder)
    for step in steps:
        logged = {"train/reward": step / 10} | (metrics(step) if metrics else {})
        sink.log(step, logged, {"train": SampleLog.of(samples(step))} if samples else {})
    return folder
