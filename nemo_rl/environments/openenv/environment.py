"""This module defines the environment class that `env.NAME.openenv` runs."""

from collections.abc import Mapping
from typing import Any

from nemo_rl.config.ecosystem import OpenEnvConfig
from nemo_rl.environments import End, Observation
from nemo_rl.environments.openenv.session import ServerError, Session, begin_session
from nemo_rl.environments.openenv.texts import ActionFormat, NoAction, observation_text


class OpenEnv:
    """An instance plays one session. It waits up to `patience` seconds for a full server."""

    has_limited_sessions = True

    def __init__(
        self,
        *,
        row: Mapping[str, Any],
        config: OpenEnvConfig,
        actions: ActionFormat,
        patience: float,
    ) -> None:
        self._row = row
        self._config = config
        self._actions = actions
        self._patience = patience
        self._session: Session | None = None

    async def reset(self) -> str | None:
        url, arguments = self._config.url, self._reset_arguments()
        try:
            self._session, result = await begin_session(url, "reset", arguments, self._patience)
        except ServerError as error:
            if error.limit is None:
                raise
            raise RuntimeError(
                f"the OpenEnv server stayed full for {self._patience:g} s; if it has other "
                "clients, lower this environment's concurrency or raise its timeout_seconds"
            ) from None
        if result.get("done"):
            raise RuntimeError("the OpenEnv server ended the episode in reset, before any action")
        parts = (self._text(result), self._actions.instructions)
        return "\n\n".join(filter(None, parts)) or None

    async def step(self, reply: str) -> Observation | End:
        assert self._session
        try:
            result = await self._session.request("step", self._actions.action(reply))
        except (NoAction, ServerError) as error:
            if isinstance(error, ServerError) and not error.session_goes_on:
                raise
            return Observation(f"Invalid action: {error}", self._config.invalid_action_reward)
        reward = result.get("reward") or 0.0
        return End(reward) if result.get("done") else Observation(self._text(result), reward)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _reset_arguments(self) -> dict[str, Any]:
        columns = {name: self._row[name] for name in self._config.reset_columns}
        if isinstance(seed := columns.get("seed"), str) and seed.isdecimal():
            columns["seed"] = int(seed)  # A table's cells are read as text.
        given = {name: value for name, value in columns.items() if value is not None}
        return self._config.reset_kwargs | given

    def _text(self, result: dict[str, Any]) -> str:
        return observation_text(result["observation"], self._config.observation_fields)
