"""Workers as Ray actors."""

from __future__ import annotations

import atexit
import importlib.util
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torchrl_devicekit.collect.workers.env_functions import list_for_each
from torchrl_devicekit.collect.workers.worker import Worker
from torchrl_devicekit.errors import DeviceKitError, WorkerError
from torchrl_devicekit.processes import gym_registry
from torchrl_devicekit.processes.serving import CLOSE_SECONDS, keep_to_one_cpu

_START_SECONDS = 300.0


def require_ray() -> None:
    """Raise unless Ray is installed."""
    if importlib.util.find_spec("ray") is None:
        raise DeviceKitError("backend='ray' needs Ray, which is missing. Install the extra: torchrl-devicekit[ray].")


class _Actor:
    """Ray cannot interrupt an actor's call, so an actor ends its own batch once the task in ``running`` has ended."""

    def __init__(self, make: Callable[[], Worker], registry: dict[str, bytes], running: list[Any]) -> None:
        keep_to_one_cpu()
        gym_registry.load_registry(registry)
        self._worker, self._is_collecting = make(), False
        signal.signal(signal.SIGUSR1, self._interrupt)
        threading.Thread(target=self._watch, args=(running,), daemon=True).start()

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self._is_collecting = method == "collect"
            return getattr(self._worker, method)(*arguments)
        finally:
            self._is_collecting = False

    def _watch(self, running: list[Any]) -> None:
        import ray

        ray.wait(running)
        os.kill(os.getpid(), signal.SIGUSR1)

    def _interrupt(self, *_: object) -> None:
        if self._is_collecting:
            raise InterruptedError("The collector is shutting down.")

    def __repr__(self) -> str:
        return "Worker"  # Ray starts each line that an actor prints with this.


class RayActors:
    """An actor for each of ``makers``, which calls that function and keeps the result."""

    _started_ray = False
    _open_pools = 0

    def __init__(
        self,
        makers: Sequence[Callable[[], Worker]],
        *,
        address: str | None = None,
        ray_init_config: Mapping[str, Any] | None = None,
        remote_configs: dict[str, Any] | list[dict[str, Any]] | None = None,
    ) -> None:
        import ray

        configs = list_for_each("dicts in remote_configs", remote_configs or {"num_cpus": 1}, len(makers))
        config, registry = _make_init_config(len(makers), address, ray_init_config or {}), gym_registry.dump_registry()
        if ray.is_initialized() and (address or ray_init_config):
            raise DeviceKitError("Ray is running already, so address and ray_init_config cannot apply. Leave them out.")
        if not ray.is_initialized():
            try:
                ray.init(**config)
            except ConnectionError as error:
                raise DeviceKitError(f"No Ray cluster answers at {config['address']!r}: {error}") from error
            RayActors._started_ray = True
        RayActors._open_pools += 1
        atexit.register(self.close)  # It runs before Ray's own handler, which ends the actors.
        self._actors: list[Any] = []
        #: The worker of each answer that is awaited.
        self._pending: dict[Any, int] = {}
        self._is_closed, self._running = False, ray.remote(num_cpus=0)(lambda: time.sleep(1e9)).remote()
        try:
            for make, resources in zip(makers, configs, strict=True):
                self._actors.append(ray.remote(_Actor).options(**resources).remote(make, registry, [self._running]))
        except BaseException:
            self.close()
            raise

    def send(self, index: int, method: str, *arguments: object) -> None:
        """Start a call in an actor."""
        self._pending[self._actors[index].call.remote(method, *arguments)] = index
        self._timeout = _START_SECONDS if method == "prepare" else None

    def receive(self) -> dict[int, Any]:
        """Wait for any actor's answer, and return it."""
        import ray

        ready, _ = ray.wait(list(self._pending), timeout=self._timeout)
        if not ready:
            raise WorkerError(
                f"Workers {sorted(self._pending.values())} did not start in {_START_SECONDS:.0f} s. The cluster has "
                f"{ray.available_resources()} free: ask for fewer workers, or less in remote_configs."
            )
        index = self._pending.pop(ready[0])
        try:
            return {index: ray.get(ready[0])}
        except ray.exceptions.RayTaskError as error:
            raise WorkerError(f"Worker {index} failed: {error.cause!r}\n\n{error}") from None
        except ray.exceptions.RayError as error:
            raise WorkerError(f"Worker {index} died without an answer: {error}") from None

    def close(self) -> None:
        """Close the envs within ``CLOSE_SECONDS``, and end the actors and a Ray that was started only for them."""
        import ray

        if self._is_closed:
            return
        self._is_closed = True
        RayActors._open_pools -= 1
        atexit.unregister(self.close)
        if ray.is_initialized():
            ray.cancel(self._running, force=True)
            closing = [actor.call.remote("close") for actor in self._actors]
            ray.wait(closing, num_returns=len(closing), timeout=CLOSE_SECONDS)
            for actor in self._actors:
                ray.kill(actor)
        if RayActors._started_ray and not RayActors._open_pools:
            RayActors._started_ray = False
            ray.shutdown()


def _make_init_config(size: int, address: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    address = address or given.get("address") or os.environ.get("RAY_ADDRESS") or "local"
    if address != "local":
        return {**given, "address": address}
    # With fewer CPUs than actors, Ray would keep some of them waiting for ever.
    return {"include_dashboard": False, "num_cpus": max(size, os.cpu_count() or 1), **given, "address": address}
