"""Envs in worker processes. Numbers pass through shared memory; the pipes carry the word to go, and any text."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from torchrl_devicekit.core.dtypes import Array, Arrays
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import Task
from torchrl_devicekit.libs.gymnasium.schema import Schema
from torchrl_devicekit.libs.gymnasium.sources import Env, OwnMembers, Serial, Spaces, common_spaces
from torchrl_devicekit.processes import pickling
from torchrl_devicekit.processes.children import Processes, shares
from torchrl_devicekit.processes.shared_memory import Block, offered


class Parallel(OwnMembers):
    """A :class:`Serial` in each worker, over its share of the envs and of the rows: so the data is the same."""

    def __init__(
        self,
        makers: Sequence[Callable[[], Env]],
        processes: int,
        info_names: Sequence[str],
        known: Spaces | None = None,
    ) -> None:
        self.size, self._info_names = len(makers), list(info_names)
        self._shares = shares(self.size, processes)
        self._places = [(worker, index) for worker, share in enumerate(self._shares) for index in range(len(share))]
        self._workers = Processes([functools.partial(_Share, makers[s.start : s.stop], s, known) for s in self._shares])
        try:
            spaces = zip((share.start for share in self._shares), self._workers.call_all("spaces"), strict=True)
            self.observation_space, self.action_space, self.reward_shape = common_spaces(dict(spaces))
        except BaseException:
            self.close()
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        dumps = [dump for share in self._workers.call_all("dump") for dump in share]
        return _respawn, (dumps, len(self._shares), self._schema, self.rows)

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        # Pickled apart from the call, whose failure would end the workers.
        given = {worker: (_pickled(tasks[share.start : share.stop]),) for worker, share in enumerate(self._shares)}
        return [result for answer in self._workers.call("run_tasks", given).values() for result in _opened(answer)]

    def first_info(self) -> Mapping[str, Any]:
        return self._workers.call_all("first_info", self._info_names)[0]

    def open(self, schema: Schema) -> None:
        self._schema, rows = schema, schema.blank(self.size)
        leaves = schema.actions.leaves
        actions = {leaf.key: np.zeros((self.size, *leaf.declared_shape), leaf.declared) for leaf in leaves}
        with offered({key: array for key, array in (rows | actions).items() if not array.dtype.hasobject}) as block:
            self._workers.call_all("open", schema, block)
            shared = block.map()
        self.rows = {key: shared.get(key, array) for key, array in rows.items()}
        self._actions = [shared.get(key) for key in actions]

    def reset(self, seeds: Mapping[int, int | None], options: Any, fresh: bool) -> None:
        self._run("reset", {worker: (own, options) for worker, own in self._by_worker(seeds).items()})

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        whole = len(indices) == self.size
        texts = []
        for shared, written in zip(self._actions, actions, strict=True):
            if shared is None:
                texts.append(written)
            else:
                shared[... if whole else indices] = written
        if whole and not texts:
            self._run("step", dict.fromkeys(range(len(self._shares)), ()))
            return
        groups = self._by_worker({index: place for place, index in enumerate(indices)}).items()
        self._run("step", {worker: (list(own), [text[list(own.values())] for text in texts]) for worker, own in groups})

    def render(self) -> Any:
        return tuple(frame for frames in self._workers.call_all("render") for frame in frames)

    def close(self) -> None:
        self._workers.close()

    def _by_worker(self, values: Mapping[int, Any]) -> dict[int, dict[int, Any]]:
        """A value for each of some envs, by worker and by the number that the env has there."""
        groups: dict[int, dict[int, Any]] = {}
        for index, value in values.items():
            worker, place = self._places[index]
            groups.setdefault(worker, {})[place] = value
        return groups

    def _run(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> None:
        for worker, answer in self._workers.call(method, arguments).items():
            if answer is None:
                continue
            if isinstance(answer, DeviceKitError):
                raise answer
            for key, (places, texts) in answer.items():
                self.rows[key][self._shares[worker].start :][places] = texts


class _Share:
    """One worker's envs."""

    def __init__(self, makers: Sequence[Callable[[], Env]], share: range, known: Spaces | None) -> None:
        self.serial = Serial([make() for make in makers], share.start, known)
        self.own = slice(share.start, share.stop)
        self.render, self.close = self.serial.render, self.serial.close

    def spaces(self) -> Spaces:
        return self.serial.spaces

    def run_tasks(self, tasks: bytes) -> bytes | DeviceKitError:
        try:
            return _pickled(self.serial.run_tasks(_opened(tasks)))
        except DeviceKitError as error:
            return error

    def dump(self) -> list[bytes]:
        return [pickling.dumps(env) for env in self.serial.envs]

    def first_info(self, names: Sequence[str]) -> dict[str, Any]:
        """The wanted part alone: the rest may be large or unpicklable."""
        info = self.serial.first_info()
        return {name: info[name] for name in names if name in info}

    def open(self, schema: Schema, block: Block) -> None:
        shared = {key: array[self.own] for key, array in block.map().items()}
        self.serial.open(schema)
        self.texts = [key for key in self.serial.rows if key not in shared]
        self.serial.rows = {key: shared.get(key, array) for key, array in self.serial.rows.items()}
        self.actions = [shared.get(leaf.key) for leaf in schema.actions.leaves]

    def reset(self, seeds: Mapping[int, int | None], options: Any) -> Any:
        return self._answer(self.serial.reset, seeds, options, True)

    def step(self, indices: Sequence[int] | None = None, texts: Sequence[Array] = ()) -> Any:
        # Copies, since an env may keep its action.
        if indices is None:
            indices, actions = range(self.serial.size), [shared.copy() for shared in self.actions if shared is not None]
        else:
            given = iter(texts)
            actions = [next(given) if shared is None else shared[indices] for shared in self.actions]
        return self._answer(self.serial.step, indices, actions)

    def _answer(self, run: Callable[..., None], indices: Any, *arguments: Any) -> Any:
        """The text that the envs gave, if any. A value that fails a check is the serial env's error, and no crash."""
        try:
            run(indices, *arguments)
        except DeviceKitError as error:
            return error
        return {key: (list(indices), self.serial.rows[key][list(indices)]) for key in self.texts} or None


def _pickled(value: Any) -> bytes:
    try:
        return pickling.dumps(value)
    except Exception as error:
        raise _cannot_pass(error) from error


def _opened(message: bytes | DeviceKitError) -> Any:
    if isinstance(message, DeviceKitError):
        raise message
    try:
        return pickle.loads(message)
    except Exception as error:
        raise _cannot_pass(error) from error


def _cannot_pass(error: Exception) -> DeviceKitError:
    return DeviceKitError(
        f"An argument or a result cannot pass between processes ({error!r:.100}). Pass and return plain values."
    )


def _respawn(dumps: Sequence[bytes], processes: int, schema: Schema, rows: Arrays) -> Parallel:
    known = schema.observations.space, schema.actions.space, schema.reward.shape
    source = Parallel([functools.partial(pickle.loads, dump) for dump in dumps], processes, [], known)
    source.open(schema)
    for key, array in rows.items():
        source.rows[key][...] = array
    return source
