"""``ParallelBatch``: envs of any library, shared among child processes.

Numbers pass through shared memory. The pipes carry the call to step or reset, and any text.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torchrl_devicekit.core.arrays import Array, Arrays
from torchrl_devicekit.core.seeds import mix_seeds
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import SubEnvs, Task
from torchrl_devicekit.libs.common.info import InfoEntry
from torchrl_devicekit.libs.common.protocol import ArrayEnv, Options, Seeds
from torchrl_devicekit.libs.common.schema import Schema, allocate_rows, merge_schemas
from torchrl_devicekit.libs.common.serial import build_serial_batch
from torchrl_devicekit.processes import pickling
from torchrl_devicekit.processes.children import Processes, split_evenly
from torchrl_devicekit.processes.shared_memory import SharedArrays, share_arrays
from torchrl_devicekit.state.simulators.episode_log import LogTask
from torchrl_devicekit.state.values.generators import seed_global_generators

T = TypeVar("T")
Makers = Sequence[Callable[[], ArrayEnv]]


class ParallelBatch(SubEnvs):
    """An :class:`EnvBatch` with a :class:`SerialBatch` in each child, whose data and errors it shares."""

    wrappers = None

    def __init__(self, makers: Makers, processes: int, seeds: Sequence[int] = ()) -> None:
        self.size = len(makers)
        self._shares = split_evenly(self.size, processes)
        self._places = [(child, index) for child, share in enumerate(self._shares) for index in range(len(share))]
        self._children = Processes([functools.partial(_Child, makers[s.start : s.stop], s) for s in self._shares])
        try:
            schemas = self._call_all("start", seeds)
            self.schema = merge_schemas({s.start: schema for s, schema in zip(self._shares, schemas, strict=True)})
            rows = allocate_rows(self.schema.step_outputs, self.size)
            columns = enumerate(self.schema.action_columns)
            actions = {_name_action_column(index): codec.allocate_actions(self.size) for index, codec in columns}
            with share_arrays({key: a for key, a in (rows | actions).items() if not a.dtype.hasobject}) as memory:
                self._call_all("attach", self.schema, memory)
                shared = memory.map()
            self._keeps_statistics = super().keeps_statistics()
        except BaseException:
            self.close()
            raise
        self.rows = {key: shared.get(key, array) for key, array in rows.items()}
        self._actions = [shared.get(key) for key in actions]

    def __reduce__(self) -> tuple[object, ...]:
        dumps = [dump for share in self._call_all("dump") for dump in share]
        return _restore, (dumps, len(self._shares), self.rows)

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        return self._send_tasks("run_tasks", tasks)

    def keeps_statistics(self) -> bool:
        return self._keeps_statistics  # Asked at the start, since a state may be saved after the children have ended.

    def run_on_logs(self, tasks: Sequence[LogTask]) -> list[Any]:
        return self._send_tasks("run_on_logs", tasks)

    def reset(self, seeds: Seeds, options: Options, fresh: bool = True) -> None:
        self._advance("reset", {child: (own, options) for child, own in self._by_child(seeds).items()})

    def step(self, indices: Sequence[int], actions: list[Array]) -> None:
        whole = len(indices) == self.size
        texts = []
        for shared, column in zip(self._actions, actions, strict=True):
            if shared is None:
                texts.append(column)
            else:
                shared[... if whole else indices] = column
        if whole and not texts:
            self._advance("step", dict.fromkeys(range(len(self._shares)), ()))
            return
        owns = self._by_child({index: place for place, index in enumerate(indices)}).items()
        self._advance("step", {child: (list(own), [text[list(own.values())] for text in texts]) for child, own in owns})

    def list_infos(self) -> Sequence[InfoEntry]:
        return [entry for entries in self._call_all("list_infos") for entry in entries]

    def close(self) -> None:
        self._children.close()

    def _send_tasks(self, method: str, tasks: Sequence[Task | LogTask]) -> list[Any]:
        # Pickled apart from the call, whose failure would end the children.
        given = {child: (method, _copy_out(tasks[s.start : s.stop])) for child, s in enumerate(self._shares)}
        return [result for answer in self._call("run_tasks", given).values() for result in _copy_in(answer)]

    def _by_child(self, values: Mapping[int, T]) -> dict[int, dict[int, T]]:
        """Sort a value for each of some envs by child, and by the index that the env has there."""
        groups: dict[int, dict[int, T]] = {}
        for index, value in values.items():
            child, place = self._places[index]
            groups.setdefault(child, {})[place] = value
        return groups

    def _advance(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> None:
        for child, texts in self._call(method, arguments).items():
            for key, (places, values) in texts.items() if texts else ():
                self.rows[key][self._shares[child].start :][places] = values

    def _call(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> dict[int, Any]:
        answers = self._children.call(method, arguments)
        for answer in answers.values():
            if isinstance(answer, DeviceKitError):
                raise answer
        return answers

    def _call_all(self, method: str, *arguments: object) -> list[Any]:
        return list(self._call(method, dict.fromkeys(range(len(self._shares)), arguments)).values())


def _returning_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """Make a child's method return our own errors, which the parent then raises. Raised here, they would end it."""

    @functools.wraps(method)
    def guarded(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except DeviceKitError as error:
            return error

    return guarded


class _Child:
    """One child process's share of the envs. ``reset`` and ``step`` return the text that the envs gave, if any."""

    def __init__(self, makers: Makers, share: range) -> None:
        self.makers, self.share = makers, share

    @_returning_errors
    def start(self, seeds: Sequence[int] = ()) -> Schema:
        if seeds:
            seed_global_generators(mix_seeds(seeds[self.share.start], self.share.start, 0))
        self.batch = build_serial_batch(self.makers, self.share.start)
        return self.batch.schema

    def attach(self, schema: Schema, memory: SharedArrays) -> None:
        shared = {key: array[self.share.start : self.share.stop] for key, array in memory.map().items()}
        rows = allocate_rows(schema.step_outputs, self.batch.size)
        self.batch.schema, self.batch.rows = schema, {key: shared.get(key, array) for key, array in rows.items()}
        self.text_keys = [key for key in rows if key not in shared]
        self.actions = [shared.get(_name_action_column(index)) for index in range(len(schema.action_columns))]

    @_returning_errors
    def reset(self, seeds: Seeds, options: Options) -> object:
        # An env may draw from the global generators. The index keeps the children apart where their seeds are equal.
        if given := [(seed, self.share[place], 1) for place, seed in seeds.items() if seed is not None]:
            seed_global_generators(mix_seeds(*given[0]))
        self.batch.reset(seeds, options)
        return self._get_texts(list(seeds))

    @_returning_errors
    def step(self, indices: list[int] | None = None, texts: Sequence[Array] = ()) -> object:
        # Both ways copy the actions, since an env may keep its own.
        if indices is None:
            indices, actions = list(range(self.batch.size)), [a.copy() for a in self.actions if a is not None]
        else:
            given = iter(texts)
            actions = [next(given) if shared is None else shared[indices] for shared in self.actions]
        self.batch.step(indices, actions)
        return self._get_texts(indices)

    @_returning_errors
    def run_tasks(self, method: str, tasks: bytes) -> bytes:
        return _copy_out(getattr(self.batch, method)(_copy_in(tasks)))

    def list_infos(self) -> Sequence[InfoEntry]:
        return self.batch.list_infos()

    def dump(self) -> list[bytes]:
        return [pickling.dumps(env) for env in self.batch.envs]

    def close(self) -> None:
        if hasattr(self, "batch"):
            self.batch.close()

    def _get_texts(self, indices: list[int]) -> object:
        return {key: (indices, self.batch.rows[key][indices]) for key in self.text_keys} or None


def _name_action_column(column: int) -> str:
    """Name an action column in shared memory. No key of an env starts with an underscore."""
    return f"_action{column}"


def _transfer(convert: Callable[[Any], Any], value: Any) -> Any:
    try:
        return convert(value)
    except Exception as error:
        raise DeviceKitError(
            f"An argument or a result cannot pass between processes ({error!r:.100}). Pass and return plain values."
        ) from error


_copy_out = functools.partial(_transfer, pickling.dumps)
_copy_in = functools.partial(_transfer, pickle.loads)


def _restore(dumps: Sequence[bytes], processes: int, rows: Arrays) -> ParallelBatch:
    batch = ParallelBatch([functools.partial(pickle.loads, dump) for dump in dumps], processes)
    for key, array in rows.items():
        batch.rows[key][...] = array
    return batch
