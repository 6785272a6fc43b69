"""A recipe's environment variables: checking them, and saying what they are."""

import logging
import shlex

from nemo_rl.config.policy import PolicyConfig
from nemo_rl.errors import UserError
from nemo_rl.redaction import HIDDEN, without_secrets

log = logging.getLogger(__name__)


def _by_key(policy: PolicyConfig) -> dict[str, dict[str, str]]:
    return {
        "policy.dtensor_cfg.env_vars": policy.dtensor_cfg.env_vars,
        "policy.generation.vllm_cfg.env_vars": policy.generation.vllm_cfg.env_vars,
    }


def check_variables(policy: PolicyConfig) -> None:
    """Ray would try again and again to start a process with one that no process can have."""
    for key, variables in _by_key(policy).items():
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise UserError(
                    f"{key} cannot set {name.partition('=')[0]!r}: a variable needs a name with no "
                    "`=` in it, and holds no NUL; write NAME: value"
                )


def log_variables(policy: PolicyConfig) -> None:
    for key, variables in _by_key(policy).items():
        if shown := sorted(without_secrets(variables, tuple(key.split("."))).items()):
            words = (f"{name}={it if it == HIDDEN else shlex.quote(it)}" for name, it in shown)
            log.info("Environment from %s: %s", key, " ".join(words))
