"""``WorkerCollector``: batches from worker processes, put together and sent to the device in the learner's."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase, VecNorm, VecNormV2

from torchrl_devicekit.collect.host_copy import Parcel
from torchrl_devicekit.collect.local import DeviceCollector
from torchrl_devicekit.collect.worker import Request, Statistics, Worker, normalisers
from torchrl_devicekit.devices import HOST
from torchrl_devicekit.dtypes import Array
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.processes import Processes
from torchrl_devicekit.transforms.chain import unnested
from torchrl_devicekit.upstream import Policy

_FOR_WORKERS = ("max_frames_per_traj", "reset_at_each_iter")


class Pool(Protocol):
    """Numbered workers."""

    def call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> dict[int, Any]:
        """Call ``method`` in the listed workers at once. A failure or a death is a ``WorkerError``."""

    def close(self) -> None:
        """End the workers. Closing again does nothing."""


#: Starts that many workers, from a worker's recipe and options.
Backend = Callable[[int, Parcel, dict[str, Any]], Pool]


def local_pool(size: int, recipe: Parcel, options: dict[str, Any]) -> Pool:
    """Workers in processes of this machine."""
    return Processes([partial(Worker, recipe, **options)] * size)


class WorkerCollector(DeviceCollector):
    """Gives batches of shape ``[workers, *env.batch_size, time]``.

    Its own ``env`` never steps. It has the specs, and the state that the workers are given: the statistics of all
    that they have seen are merged into it after each batch.
    """

    def __init__(
        self, env: DeviceEnv, make: Callable[[], EnvBase], policy: Any, workers: int, backend: Backend, **kwargs: Any
    ) -> None:
        self.closed, self._pool, self.num_workers = True, None, workers
        _refuse_private_statistics(env)
        self._seed: int | None = env.last_seed
        if self._seed is None:
            self._seed = int(torch.randint(2**31, (), device=HOST))
        _ = env.observation_spec  # Normalisers make their empty statistics with the specs.
        known, before = len(list(unnested(env.transform))), copy.deepcopy(_statistics(env))
        super().__init__(env, policy, **kwargs)
        for normaliser, moments in zip(normalisers(env), before, strict=True):
            normaliser.moments.update(moments)  # The stock constructor's reset is in no batch.
        self._share_out(kwargs["frames_per_batch"])
        self._running: Array | None = None
        self._send_state = True
        options = {name: value for name, value in kwargs.items() if name in _FOR_WORKERS}
        options["frames_per_batch"] = self.requested_frames_per_batch // workers
        appended = [transform.clone() for transform in list(unnested(env.transform))[known:]]
        try:
            self._pool = backend(workers, _parcel("env function", (make, appended)), options)
            self._pool.call("ready", dict.fromkeys(range(workers), ()))
        except BaseException:
            self.shutdown()
            raise

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Start new episodes at the next batch, env ``i`` of all the workers' envs with ``seed + i``."""
        if static_seed:
            raise DeviceKitError("static_seed=True would make all workers collect the same data. Leave it out.")
        self._seed, self._running = seed, None
        return seed + self.num_workers * self.n_env

    def reset(self, index: Any = None, **kwargs: Any) -> None:
        """Start new episodes in all workers at the next batch."""
        if index is not None or kwargs:
            raise DeviceKitError("A collector with workers resets all its envs at once. Call reset() alone.")
        self._running = None

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """Load what ``state_dict`` gave, with or without workers. They get it with the next batch."""
        super().load_state_dict(state_dict, **kwargs)
        self._send_state, self._running = True, None

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """End the workers. Doing so again does nothing."""
        try:
            super().shutdown(timeout, close_env, raise_on_error)
        finally:
            if self._pool is not None:
                self._pool.close()

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return self.num_workers, *super()._batch_shape

    @property
    def _ids(self) -> Array:
        assert self._running is not None
        return self._running

    @_ids.setter
    def _ids(self, ids: Array) -> None:
        self._running = ids

    def _choose(self, act_on: str, sample: TensorDictBase) -> tuple[str, str]:
        return "cpu", f"in {self.num_workers} workers"

    def _gather(self, policy: Policy | None) -> TensorDictBase:
        assert self._pool is not None
        parcel = _parcel("policy", (policy, list(self.env.parameters())), self.env)
        parts = normalisers(self.env)
        request = partial(
            Request,
            parcel,
            self.exploration_type,
            _statistics(self.env),
            [normaliser.training for normaliser in parts],
            state=self._given.state_dict() if self._send_state else None,
            reset=self._running is None,
        )
        seeds = [None if self._seed is None else self._seed + index * self.n_env for index in range(self.num_workers)]
        answers = self._pool.call("collect", {index: (request(seed=seed),) for index, seed in enumerate(seeds)})
        batches, statistics = zip(*(answers[index] for index in range(self.num_workers)), strict=True)
        for normaliser, *branches in zip(parts, *statistics, strict=True):
            for key, moments in normaliser.moments.items() if normaliser.training else ():
                normaliser.moments[key] = moments.merged([branch[key] for branch in branches])
        if self._running is None or self.reset_at_each_iter:
            self._running = self._new_ids()
        self._seed, self._send_state = None, False
        return TensorDict.maybe_dense_stack(list(batches))

    def _new_ids(self) -> Array:
        shape = self._batch_shape[:-1]
        return self._draw_ids(int(np.prod(shape))).reshape(shape)

    def _share_out(self, frames: int) -> None:
        envs = self.num_workers * self.n_env
        self.frames_per_batch = -(-frames // envs)  # In the stock class this counts steps.
        self.requested_frames_per_batch = self.frames_per_batch * envs
        if frames % envs:
            warnings.warn(
                f"frames_per_batch={frames} is no multiple of the workers' {envs} envs, so a batch has "
                f"{self.requested_frames_per_batch} frames.",
                stacklevel=5,
            )


def _statistics(env: EnvBase) -> Statistics:
    return [normaliser.moments for normaliser in normalisers(env)]


def _parcel(what: str, value: Any, env: EnvBase | None = None) -> Parcel:
    try:
        return Parcel(value, env)
    except Exception as error:
        raise DeviceKitError(
            f"The {what} cannot be sent to a worker ({error}). Keep open files, locks and the like out of it."
        ) from error


def _refuse_private_statistics(env: EnvBase) -> None:
    for module in env.modules():
        if isinstance(module, (VecNorm, VecNormV2)):
            raise DeviceKitError(
                f"{type(module).__name__} would keep statistics of its own in each worker, and none would reach the "
                "learner. Use normalize_obs=True or NormalizeObservation, whose statistics are merged."
            )
