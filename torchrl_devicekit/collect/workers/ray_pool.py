"""Workers as the actors of TorchRL's ``RayCollector``."""

from __future__ import annotations

import importlib.util
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchrl_devicekit.collect.workers.worker import EnvSource, Worker
from torchrl_devicekit.errors import DeviceKitError, WorkerError
from torchrl_devicekit.processes import gym_registry
from torchrl_devicekit.processes.serving import keep_to_one_cpu

_START_SECONDS = 300.0


def require_ray() -> None:
    """Raise unless Ray is installed."""
    try:
        found = importlib.util.find_spec("ray") is not None
    except (ImportError, ValueError):
        found = False
    if not found:
        raise DeviceKitError("backend='ray' needs Ray, which is missing. Install the extra: torchrl-devicekit[ray].")


@dataclass
class _RaySource:
    """What ``RayCollector`` hands to an actor in the place of an env function."""

    env: EnvSource
    options: dict[str, Any]
    registry: dict[str, bytes]


class _RayWorker(Worker):
    def __init__(self, source: _RaySource, policy: object = None, **options: Any) -> None:
        keep_to_one_cpu()
        gym_registry.load_registry(source.registry)
        super().__init__(source.env, **(options | source.options))

    def __repr__(self) -> str:
        return "Worker"  # Ray starts each line that an actor prints with this.

    def __bool__(self) -> bool:
        return True  # Ray asks as it reports an error, and the stock __len__ raises for an endless collector.


class RayPool:
    """``RayCollector`` starts, places and ends the actors. Its own loop would send them device tensors."""

    _started_ray = False
    _open_pools = 0

    def __init__(
        self,
        sources: list[EnvSource],
        options: dict[str, Any],
        *,
        address: str | None = None,
        ray_init_config: Mapping[str, Any] | None = None,
        remote_configs: dict[str, Any] | list[dict[str, Any]] | None = None,
    ) -> None:
        import ray
        from torchrl.collectors.distributed import RayCollector

        size, registry = len(sources), gym_registry.dump_registry()
        config = _make_init_config(size, address, ray_init_config or {})
        if ray.is_initialized() and (address or ray_init_config):
            raise DeviceKitError("Ray is running already, so address and ray_init_config cannot apply. Leave them out.")
        if not ray.is_initialized():
            # Here, since TorchRL 0.13 never stops a Ray that it has started.
            try:
                ray.init(**config)
            except ConnectionError as error:
                raise DeviceKitError(f"No Ray cluster answers at {config['address']!r}: {error}") from error
            RayPool._started_ray = True
        RayPool._open_pools += 1
        self._collector: Any = None
        self._closed = False
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The policy is not an nn.Module")  # It comes with each request.
                self._collector = RayCollector(
                    [_RaySource(source, options, registry) for source in sources],
                    collector_class=_RayWorker,
                    num_collectors=size,
                    sync=True,
                    remote_configs=remote_configs or {"num_cpus": 1},
                    ray_init_config={"ignore_reinit_error": True},
                    weight_sync_schemes={},
                    frames_per_batch=options["frames_per_batch"] * size,
                )
        except BaseException:
            self.close()
            raise

    def call(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> dict[int, Any]:
        """Call ``method`` in the listed workers at once. Any failure stops them all."""
        if self._closed:
            raise DeviceKitError("The Ray workers have been closed. Make a new collector.")
        actors = self._collector.remote_collectors
        try:
            pending = {getattr(actors[index], method).remote(*given): index for index, given in arguments.items()}
            return _wait_for_answers(pending, _START_SECONDS if method == "prepare" else None)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """End the actors, and with the last of them a Ray that was started for them."""
        import ray

        if self._closed:
            return
        self._closed = True
        RayPool._open_pools -= 1
        if self._collector is not None and ray.is_initialized():
            self._collector.shutdown()
        if RayPool._started_ray and not RayPool._open_pools:
            RayPool._started_ray = False
            ray.shutdown()


def _make_init_config(size: int, address: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
    address = address or given.get("address") or os.environ.get("RAY_ADDRESS") or "local"
    if address != "local":
        return {**given, "address": address}
    # With fewer CPUs than actors, Ray would keep some of them waiting for ever.
    return {"include_dashboard": False, "num_cpus": max(size, os.cpu_count() or 1), **given, "address": address}


def _wait_for_answers(pending: dict[Any, int], timeout: float | None) -> dict[int, Any]:
    import ray

    answers = {}
    while pending:
        ready, _ = ray.wait(list(pending), timeout=timeout)  # One at a time, to notice a death at once.
        if not ready:
            raise WorkerError(
                f"Workers {sorted(pending.values())} did not start in {timeout:.0f} s. The cluster has "
                f"{ray.available_resources()} free: ask for fewer workers, or less in remote_configs."
            )
        index = pending.pop(ready[0])
        try:
            answers[index] = ray.get(ready[0])
        except ray.exceptions.RayTaskError as error:
            raise WorkerError(f"Worker {index} failed: {error.cause!r}\n\n{error}") from None
        except ray.exceptions.RayError as error:
            raise WorkerError(f"Worker {index} died without an answer: {error}") from None
    return answers
