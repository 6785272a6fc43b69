"""This module checks and logs the environment variables that a config sets for its actors."""

import logging
import os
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


def check_variables(policy: PolicyConfig, in_process: bool) -> None:
    """Refuse an environment variable in the config that cannot be set for its actors.

    Given a malformed one, Ray would try again and again to start the actor's process. With
    `in_process`, no process starts, so each variable must already have its value in this one.
    """
    for key, variables in _by_key(policy).items():
        for name, value in variables.items():
            if not name or "=" in name or "\0" in name + value:
                raise UserError(
                    f"{key} cannot set {name.partition('=')[0]!r}: a variable needs a name with no "
                    "`=` in it, and holds no NUL; write NAME: value"
                )
            # Libraries read their variables as they are imported, which has happened by now.
            if in_process and os.environ.get(name) != value:
                raise UserError(
                    f"{key} cannot set {name} under cluster.in_process=true, which starts no new "
                    "process; export the same value in your shell, or remove the key"
                )


def log_variables(policy: PolicyConfig) -> None:
    """Log the variables, with their secrets hidden."""
    for key, variables in _by_key(policy).items():
        redacted = without_secrets(variables, tuple(key.split(".")))
        words = [
            f"{name}={value if value == HIDDEN else shlex.quote(value)}"
            for name, value in sorted(redacted.items())
        ]
        if words:
            log.info("Environment from %s: %s", key, " ".join(words))
