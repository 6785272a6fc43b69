"""This module writes the one notice of all the keys of a config that have no effect."""

from collections.abc import Sequence
from dataclasses import dataclass

_MOST_NAMED = 25
_PAGE = "docs/start/from-nemo-rl.md"
# NeMo RL's base files set the keys that end so, in sections where nothing reads them.
_IDLE_IN_BASE_FILES = (
    "_mb_tokens",
    "lora_A_init",
    "max_response_length",
    "teacher.dtensor_cfg.activation_checkpointing",
)


@dataclass(frozen=True)
class IgnoredKeys:
    """These keys of a config were dropped, because only NeMo RL needs them."""

    keys: frozenset[str]
    has_base_file: bool
    """If this is true, most are from a base file, and so not worth naming as a recipe's own are."""

    def notice(self, idle_keys: Sequence[str]) -> str:
        """Return the notice, or "". `idle_keys` are ours, and have no effect given the others."""
        outermost = [key for key in sorted(self.keys) if not self._is_in_a_dropped_map(key)]
        sentences = []
        if self.has_base_file or len(outermost) > _MOST_NAMED:
            sentences.append(
                f"Ignoring {len(outermost)} keys that only NeMo RL needs ({_PAGE} says which)"
            )
        elif outermost:
            sentences.append(f"Ignoring keys that only NeMo RL needs: {', '.join(outermost)}")
        if self.has_base_file:
            idle_keys = [key for key in idle_keys if not key.endswith(_IDLE_IN_BASE_FILES)]
        if idle_keys:
            sentences.append(f"These keys have no effect, given the others: {', '.join(idle_keys)}")
        return ". ".join(sentences)

    def _is_in_a_dropped_map(self, key: str) -> bool:
        return any(key.startswith(f"{other}.") for other in self.keys)
