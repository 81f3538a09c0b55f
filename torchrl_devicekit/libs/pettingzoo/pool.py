"""Where the envs of a batch are: in this process, or shared among workers."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Mapping
from typing import Any

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.pettingzoo.table import Table
from torchrl_devicekit.processes import pickling
from torchrl_devicekit.processes.children import Processes

Makers = Mapping[int, Callable[[], Table]]
Calls = Mapping[int, tuple[Any, ...]]


class LocalPool:
    """Numbered tables in this process."""

    def __init__(self, makers: Makers) -> None:
        self.tables = {index: make() for index, make in makers.items()}
        if len({id(table.env.unwrapped) for table in self.tables.values()}) < len(makers):
            raise DeviceKitError("The env function returned the same env twice, expected a new one at each call.")

    def run(self, method: str, calls: Calls) -> dict[int, Any]:
        """Call ``method`` of each table in ``calls``, with its arguments."""
        return {index: getattr(self.tables[index], method)(*arguments) for index, arguments in calls.items()}

    def dump(self) -> dict[int, bytes]:
        """Each table, pickled."""
        return {index: pickling.dumps(table) for index, table in self.tables.items()}

    def close(self) -> None:
        """Close the envs."""
        for table in self.tables.values():
            table.env.close()


class WorkerPool:
    """A :class:`LocalPool` in each of ``count`` processes; table ``i`` is in process ``i % count``."""

    def __init__(self, makers: Makers, count: int) -> None:
        self.count = count
        self._workers = Processes([functools.partial(LocalPool, share) for share in self._shared(makers).values()])

    def __reduce__(self) -> tuple[Any, ...]:
        dumps = {index: dump for share in self._workers.call_all("dump") for index, dump in share.items()}
        return WorkerPool, (
            {index: functools.partial(pickle.loads, dumps[index]) for index in sorted(dumps)},
            self.count,
        )

    def run(self, method: str, calls: Calls) -> dict[int, Any]:
        """Call ``method`` of each table in ``calls``, with its arguments, in all the processes at once."""
        answers = self._workers.call("run", {worker: (method, share) for worker, share in self._shared(calls).items()})
        return {index: answers[index % self.count][index] for index in calls}

    def close(self) -> None:
        """Close the envs and end the processes."""
        self._workers.close()

    def _shared(self, items: Mapping[int, Any]) -> dict[int, dict[int, Any]]:
        shares: dict[int, dict[int, Any]] = {}
        for index, item in items.items():
            shares.setdefault(index % self.count, {})[index] = item
        return shares
