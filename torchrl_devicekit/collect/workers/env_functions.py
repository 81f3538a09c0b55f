"""The function that builds each worker's env, and the seed that each worker starts from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torchrl.envs import EnvBase

from torchrl_devicekit.errors import DeviceKitError

#: What ``make_env(seed=)`` takes: one seed for an env or a batch, or one for each env of a batch.
EnvSeed = int | Sequence[int]


class WorkerSeed(NamedTuple):
    """The seeds of one worker."""

    env: EnvSeed
    global_generators: int


class EnvFunctions:
    """``make_collector``'s ``env`` and ``create_env_kwargs``, each given once for all workers or as a list."""

    def __init__(self, env: object, keywords: object, workers: int) -> None:
        self._functions = list_for_each("env functions", env, workers)
        self._keywords = [each or {} for each in list_for_each("dicts in create_env_kwargs", keywords, workers)]
        for function, given in zip(self._functions, self._keywords, strict=True):
            _require_function(function, given)
        self._is_one_function = all(function == self._functions[0] for function in self._functions)
        first = self._keywords[0]
        #: Whether all workers call one function with one set of keywords.
        self.are_alike = self._is_one_function and all(
            given is first or not (given or first) for given in self._keywords
        )

    def get_maker(self, index: int) -> Callable[[], EnvBase]:
        """The function of worker ``index``, with its keywords."""
        return partial(self._functions[index], **self._keywords[index])

    def give_own_seeds(self, found: Sequence[EnvSeed | None]) -> bool:
        """Whether each worker keeps the seed that was ``found`` in its env.

        They do not if one function has given all the same seed: all would then collect the same data.
        """
        if self.are_alike:
            return False
        is_one_seed = found[0] is not None and all(np.array_equal(seed, found[0]) for seed in found)  # type: ignore[arg-type]
        return not (self._is_one_function and is_one_seed) or any("seed" in given for given in self._keywords)


def spread_seed(seed: EnvSeed, workers: int, envs: int) -> list[WorkerSeed]:
    """Give env ``i`` of all the workers' envs ``seed + i``. A list of seeds moves up by its range for each worker.

    >>> [each.env for each in spread_seed(5, 2, 3)], [each.env for each in spread_seed([7, 3], 2, 2)]
    ([5, 8], [[7, 3], [12, 8]])
    """
    if isinstance(seed, Sequence):
        shifts = [index * (max(seed) - min(seed) + 1) for index in range(workers)]
        return [WorkerSeed([each + shift for each in seed], seed[0] + shift) for shift in shifts]
    return [WorkerSeed(seed + index * envs, seed + index * envs) for index in range(workers)]


def list_for_each(what: str, given: object, workers: int) -> list[Any]:
    """Return an argument that is given once for all workers, or as a list, as a list."""
    if not isinstance(given, (list, tuple)):
        return [given] * max(workers, 1)
    if not given or len(given) != max(workers, 1):
        raise DeviceKitError(
            f"Got {len(given)} {what} and workers={workers}, expected one for each worker. "
            "Pass as many as there are workers, or one for all that is in no list."
        )
    return list(given)


def _require_function(function: object, keywords: object) -> None:
    if isinstance(function, EnvBase):
        raise DeviceKitError("Workers need envs of their own, but got one env. Pass a function: lambda: make_env(...).")
    if not callable(function):
        raise DeviceKitError(
            f"Got {function!r:.60} ({type(function).__name__}), expected a TorchRL env or a function that returns one. "
            "Pass it through make_env first."
        )
    if not isinstance(keywords, Mapping):
        raise DeviceKitError(f"create_env_kwargs holds {keywords!r:.60}, expected a dict, or a list of dicts.")
