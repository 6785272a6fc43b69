"""A Ray actor holds one object in a process of its own, on any node of the cluster."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from nemo_rl.cluster.activity import Activity, answer_at, ask, new_address
from nemo_rl.cluster.actors import ActorDied, ActorFailed, Pending, add_to_watch
from nemo_rl.cluster.runtime import ray
from nemo_rl.cluster.signals import keep_signals_blocked
from nemo_rl.errors import RunStopped, UserError
from nemo_rl.imports import import_and_freeze
from nemo_rl.redaction import without_secrets

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# Every actor has this concurrency group of one thread. If we declared one of our own, Ray 2.61
# would move all other calls off the main thread, where libraries expect to be.
_BACKGROUND = "_ray_system"


class _Host:
    """This is the class that Ray runs as an actor. It holds the object that serves the calls.

    The object is created in `build` rather than in `__init__`, so that an error in the object's
    constructor reaches the controller like the error of any other call.
    """

    def __init__(self, label: str, module: str, secrets: Mapping[str, str], address: str) -> None:
        self._label = label
        keep_signals_blocked()
        answer_at(address)
        os.environ.update(secrets)
        import_and_freeze(module)

    def __repr__(self) -> str:
        return self._label  # Ray puts this before each line that the actor prints.

    def build(self, factory: Callable[..., object], args: Any, kwargs: Any) -> None:
        self._object = factory(*args, **kwargs)

    def call(self, method: str, args: Any, kwargs: Any) -> Any:
        return getattr(self._object, method)(*args, **kwargs)

    def ping(self) -> None:
        pass

    def ask(self, address: str) -> Activity | None:
        return ask(address)


class RayActor(Generic[T]):
    """This is the controller's handle on a process, which starts to import `module` at once.

    `neighbor` is an idle actor on the same node. Through it, this one can be asked what it is doing
    while it is busy.
    """

    def __init__(
        self,
        label: str,
        module: str,
        env: Mapping[str, str] | None = None,
        neighbor: "RayActor[Any] | None" = None,
        **options: Any,
    ) -> None:
        self.label = label
        self._neighbor = neighbor
        self._address = new_address()
        variables = dict(env or {})
        # Ray writes a runtime_env to its logs and shows it on its dashboard, so secrets are passed
        # to the constructor instead.
        public = dict(sorted(variables.items() & without_secrets(variables).items()))
        secrets = {name: value for name, value in variables.items() if name not in public}
        host = ray.remote(_Host).options(num_cpus=0, runtime_env={"env_vars": public}, **options)
        self.handle: Any = host.remote(label, module, secrets, self._address)
        add_to_watch(self)

    def build(self, factory: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Pending[None]:
        return self._pending(self.handle.build.remote(factory, args, kwargs), "start-up")

    def call(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        name = method.__name__
        return self._pending(self.handle.call.remote(name, args, kwargs), name)

    def call_in_background(
        self, method: Callable[Concatenate[T, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Pending[R]:
        name = method.__name__
        call = self.handle.call.options(concurrency_group=_BACKGROUND)
        return self._pending(call.remote(name, args, kwargs), name)

    def ping(self) -> Pending[None]:
        return self._pending(self.handle.ping.remote(), "ping")

    def activity(self) -> Pending[Activity | None]:
        asker = self._neighbor or self
        return self._pending(asker.handle.ask.remote(self._address), "activity")

    def kill(self) -> None:
        ray.kill(self.handle)

    def _pending(self, ref: Any, method: str) -> Pending[Any]:
        """Wrap a Ray object reference in a `Pending`, which raises this package's own errors."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # A call that has been sent cannot be cancelled.

        def settle(answer: Future[Any]) -> None:
            if error := answer.exception():
                future.set_exception(self._translated(error, method))
            else:
                future.set_result(answer.result())

        ref.future().add_done_callback(settle)
        return Pending(future, self.label, method)

    def _translated(self, error: Any, method: str) -> BaseException:
        if not isinstance(error, ray.exceptions.RayTaskError):
            return ActorDied(f"{self.label} died: {error}")
        if isinstance(error.cause, UserError | RunStopped):
            return error.cause
        return ActorFailed(f"{self.label} failed in {method}: {error}")
