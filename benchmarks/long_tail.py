"""This module gives replies log-normal lengths, in any program that generates with vLLM.

Name `SCHEDULER` in vLLM's `scheduler_cls`, and let no token end a reply. A reply's length then
depends only on its prompt's tokens and on how many replies to that prompt came before it. So two
programs get the same lengths, and neither knows them in advance.
"""

import zlib
from collections import Counter
from typing import Any

import numpy as np

SCHEDULER = "benchmarks.long_tail.scheduler"
MEDIAN, LONGEST = 1000, 8192
SIGMA = 1.0  # This is the deviation of a length's logarithm. One reply in 56 reaches the limit.


def reply_length(prompt_hash: int, sample: int, limit: int) -> int:
    """Draw a length of at most `limit`. A limit other than `LONGEST` scales the median with it."""
    factor = np.random.default_rng([prompt_hash, sample]).lognormal(0, SIGMA)
    return min(max(round(factor * MEDIAN * limit / LONGEST), 1), limit)


def scheduler(vllm_config: Any, **arguments: Any) -> Any:
    """Build vLLM's usual scheduler, and make it shorten each request that it is given."""
    from vllm.v1.core.sched.async_scheduler import AsyncScheduler
    from vllm.v1.core.sched.scheduler import Scheduler

    usual: Any = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    built = usual(vllm_config=vllm_config, **arguments)
    add_request = built.add_request
    earlier: Counter[int] = Counter()

    def add_shortened(request: Any) -> None:
        prompt_hash = zlib.crc32(np.array(request.prompt_token_ids, np.int64).tobytes())
        request.max_tokens = reply_length(prompt_hash, earlier[prompt_hash], request.max_tokens)
        earlier[prompt_hash] += 1
        add_request(request)

    built.add_request = add_shortened
    return built
