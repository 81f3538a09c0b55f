"""``BatchRunner``: a batch as a function from arrays to arrays, with no TensorDict in the way."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchrl_devicekit.core.arrays import FLOAT64, Array, Arrays, Shape, convert
from torchrl_devicekit.core.keys import Key, KeyPath
from torchrl_devicekit.core.seeds import Seed, list_seeds
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.info import warn_of_misspellings
from torchrl_devicekit.libs.common.protocol import EnvBatch, Options
from torchrl_devicekit.libs.common.schema import FLAGS
from torchrl_devicekit.libs.common.serial import SerialBatch
from torchrl_devicekit.state.simulators.lasting_state import LastingState

# Copying one takes half as long as making one.
_FLAG = (np.array([False]), np.array([True]))
#: Entries of ``info`` get this many steps to appear before their names are doubted, and between two such checks.
_INFO_CHECK_STEPS = 100


class BatchRunner:
    """Every seed, reset and step of every library passes through here. What it returns is the caller's to keep.

    All actions are checked before any env is stepped, so a bad one changes nothing.
    """

    _steps = 0
    #: The entries of ``info`` that have appeared, or have had their warning.
    _settled: frozenset[KeyPath] = frozenset()

    def __init__(self, batch: EnvBatch, batched: bool, reward_dtype: np.dtype) -> None:
        self.batch, self.schema, self.reward_dtype = batch, batch.schema, reward_dtype
        self.batch_size: Shape = (batch.size,) if batched else ()
        #: What the last reset or step returned. It is empty before the first reset.
        self.latest: Arrays = {}
        #: The seeds that were given last, and those of them that no reset has used yet.
        self.last_seeds: dict[int, int] = {}
        self._seeds: dict[int, int] = {}
        is_single = not batched and not self.schema.groups
        # For one env of one agent, the list that holds it. It is the list, since a log may take the env's place.
        self._single = batch.envs if isinstance(batch, SerialBatch) and is_single else None
        self._encode_terminated, self._encode_truncated = (codec.encode for codec in self.schema.step_outputs[-2:])

    def seed(self, seed: Seed, same: bool = False) -> None:
        """Seed each env's next reset, as :func:`list_seeds` says."""
        self._seeds = dict(enumerate(list_seeds(seed, self.batch.size, same)))
        self.last_seeds = self._seeds.copy()

    def save(self) -> dict[str, Any]:
        """Return what the runner and the batch know beyond each env's own episode."""
        return {"latest": self.latest, "seeds": self._seeds, "wrappers": LastingState(self.batch.wrappers or ()).read()}

    @contextlib.contextmanager
    def restoring(self, saved: Mapping[str, Any]) -> Iterator[None]:
        """Take back what :meth:`save` returned, around the block in which the envs replay their episodes."""
        if self.batch.wrappers is not None:
            self.reset()  # A vector env must have begun, and must owe no autoreset.
        yield
        LastingState(self.batch.wrappers or ()).write(saved["wrappers"])
        self._seeds, self.latest = saved["seeds"], saved["latest"]
        for codec in self.schema.outputs if self.latest else ():
            self.batch.rows[codec.key][...] = self.latest[codec.key]

    def reset(self, mask: Array | None = None, options: Options = None) -> Arrays:
        """Reset the envs that ``mask`` marks, or all. The others keep their latest values in the result."""
        mask = mask if self.latest else None
        indices = range(self.batch.size) if mask is None else np.flatnonzero(mask).tolist()
        self.batch.reset({index: self._seeds.pop(index, None) for index in indices}, options, fresh=mask is None)
        rows, taken = self.batch.rows, ... if self.batch_size else (0, ...)
        result = {codec.key: rows[codec.key][taken].copy() for codec in self.schema.outputs}
        for name in FLAGS:
            result[name] = np.zeros((*self.batch_size, 1), bool)
        self.latest = result.copy()
        return result

    def step(self, inputs: Mapping[Key, Array], mask: Array | None = None) -> Arrays:
        """Step the envs that ``mask`` marks, or all. The others keep their latest values and earn nothing."""
        if not self.latest:
            raise DeviceKitError("The env was stepped before its first reset. Call env.reset() first.")
        if infos := self.schema.infos:
            self._steps += 1
            if not self._steps % _INFO_CHECK_STEPS and any(entry.path not in self._settled for entry in infos):
                self._settled = warn_of_misspellings(self.batch.list_infos(), self._settled)
        if self._single is None:
            result = self._step_batch(inputs, mask if self.batch_size else None)
        else:  # One env needs no rows, and is much faster without them.
            schema, actions, result = self.schema, [], {}
            try:
                for codec in schema.actions:
                    actions.append(codec.decode_one(inputs[codec.key]))
            except DeviceKitError as error:
                error.code = "bad-action"
                raise
            values = self._single[0].step(actions)
            for codec in schema.outputs:
                result[codec.key] = np.array(codec.encode(values[codec.key]), codec.dtype, order="C")
            for codec in schema.rewards:
                result[codec.key] = np.array(codec.encode(values[codec.key]), ndmin=1)
            terminated, truncated = values["terminated"], values["truncated"]
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated, truncated = self._encode_terminated(terminated), self._encode_truncated(truncated)
            result["done"] = _FLAG[terminated or truncated].copy()
            result["terminated"] = _FLAG[terminated].copy()
            result["truncated"] = _FLAG[truncated].copy()
        if self.reward_dtype is not FLOAT64:
            for codec in self.schema.rewards:
                result[codec.key] = convert(result[codec.key], self.reward_dtype, codec.key)
        self.latest = result.copy()
        return result

    def _step_batch(self, inputs: Mapping[Key, Array], mask: Array | None) -> Arrays:
        schema, rows = self.schema, self.batch.rows
        indices = range(self.batch.size) if mask is None else np.flatnonzero(mask).tolist()
        try:
            actions = schema.decode_actions(inputs, rows, indices)
        except DeviceKitError as error:
            error.code = "bad-action"
            raise
        if mask is not None:
            for codec in schema.step_outputs[len(schema.outputs) :]:
                rows[codec.key].fill(0)
        self.batch.step(indices, actions)
        result = {codec.key: rows[codec.key].copy() for codec in schema.outputs}
        for codec in schema.rewards:
            result[codec.key] = (rows[codec.key] if codec.shape else rows[codec.key][:, None]).copy()
        terminated, truncated = rows["terminated"][:, None].copy(), rows["truncated"][:, None].copy()
        result["done"], result["terminated"], result["truncated"] = terminated | truncated, terminated, truncated
        return result if self.batch_size else {key: array[0, ...] for key, array in result.items()}
