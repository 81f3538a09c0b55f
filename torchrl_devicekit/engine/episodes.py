"""From one step to the next, as TorchRL's ``step_mdp`` and ``maybe_reset`` go, over flat dicts."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.core.keys import Key, as_path
from torchrl_devicekit.engine.arithmetic import Operand
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.errors import DeviceKitError


class _KeyMatcher(dict[Key, bool]):
    """Maps a key to whether it is one of ``keys`` or lies below one. With ``above``, a node above one counts too."""

    def __init__(self, keys: Iterable[Key], above: bool) -> None:
        self._paths, self._above = [as_path(key) for key in keys], above

    def __missing__(self, key: Key) -> bool:
        path = as_path(key)
        self[key] = any(path[: len(p)] == p or (self._above and p[: len(path)] == path) for p in self._paths)
        return self[key]


class Episodes:
    """Carries data across steps and episode ends. Values may be at ``placement`` or at ``base_placement``.

    ``plain`` says that the outputs are all arrays and tensors.
    """

    def __init__(self, placement: Placement, base_placement: Placement, plain: bool) -> None:
        env, self._plain = placement.env, plain
        #: The input and output keys of the latest step. The next two lists are worked out anew when they change.
        self._keys: tuple[Key | None, ...] = ()
        #: The keys that the next step does not get.
        self._gone: list[Key] = []
        #: The keys for which the next step gets this step's input, and not its output.
        self._kept: list[Key] = []
        self._placement, self._base_placement = placement, base_placement
        rewards = set(env.reward_keys) - set(env.state_keys)
        carried = [*torchrl_compat.get_carried_observations(env), *env.done_keys, *(set(env.reward_keys) - rewards)]
        self._carried = _KeyMatcher(carried, above=True)
        self._dropped = _KeyMatcher([*rewards, *env.reset_keys, *env.done_keys], above=False)
        self._flags = list(env.done_keys)
        self._ends_at_root = {"done", "terminated"} <= set(env.done_keys)

    def list_carried(self, data: Flat) -> list[Key]:
        """Return the keys of ``data`` that each step renews."""
        return [key for key in data if self._carried[key]]

    def carry(self, data: Flat, outputs: Flat) -> Flat:
        """Return the next step's inputs, as ``step_mdp`` does, after a step that took ``data`` and gave ``outputs``."""
        keys = (*data, None, *outputs)
        if keys != self._keys:
            self._keys, dropped, carried = keys, self._dropped, self._carried
            self._kept = [key for key in outputs if key in data and not carried[key] and not dropped[key]]
            left = [key for key in {**data, **outputs} if key not in self._kept]
            self._gone = [k for k in left if not (k in outputs and carried[k]) and (k not in data or dropped[k])]
        following = {**data, **outputs}
        for key in self._gone:
            del following[key]
        for key in self._kept:
            following[key] = data[key]
        for key, value in () if self._plain else following.items():
            if type(value) is not np.ndarray and not isinstance(value, torch.Tensor):
                following[key] = value.copy()
        return following

    def find_ends(self, outputs: Flat) -> Flat | None:
        """Return the reset masks, on the base env's device, or ``None`` if no episode has ended."""
        if self._ends_at_root:
            done = outputs["done"]
            done = done if type(done) is np.ndarray else self._fetch_flags(outputs, ["done"])["done"]
            has_ended = np.count_nonzero(done) if type(done) is np.ndarray else done.any()
            return {"_reset": done != 0} if has_ended else None
        flags = self._base_placement.nest(self._fetch_flags(outputs, self._flags))
        if not self._base_placement.run(self._placement.env.any_done, flags):
            return None
        return {key: value for key, value in self._base_placement.flatten(flags).items() if key not in self._flags}

    def require_running(self, fresh: Flat, masks: Flat) -> None:
        """Raise if an env that was reset has ended already, as TorchRL does."""
        env = self._placement.env
        if not torchrl_compat.allows_done_after_reset(env):
            flags = self._fetch_flags(fresh, [key for key in self._flags if key in fresh])
            for key, flag in flags.items():
                mask = masks.get(torchrl_compat.get_reset_key(key), None if masks else True)
                if mask is not None and ((flag != 0) & mask).any():
                    raise _EndedAtReset(
                        f"{key!r} is True right after a reset, expected False. "
                        "Correct the reset, or build the env with allow_done_after_reset=True."
                    )

    def merge_reset(self, following: Flat, fresh: Flat, masks: Flat) -> Flat:
        """Return ``following`` with ``fresh`` in the envs that were reset. Their other entries become zero."""
        mask = masks.get("_reset")
        merged = {**following, **fresh}
        if mask is not None and mask.all():
            return merged
        if mask is None or not all(isinstance(value, (np.ndarray, torch.Tensor)) for value in merged.values()):
            parts = [dict(fresh), {**following, **masks}]
            for part in parts:
                self._placement.fetch(part)
            result = torchrl_compat.merge_reset(self._placement.env, *map(self._placement.nest, parts))
            return self._placement.flatten(result)
        mask = mask.reshape(*self._placement.batch_size, -1).any(-1)
        # Each entry is merged where it was.
        there = [key for key in merged if not all(map(_is_on_host, (mask, following.get(key), fresh.get(key))))]
        if there:
            following, fresh = dict(following), {**fresh, "_reset": mask}
            self._placement.fetch(following, there)
            self._placement.fetch(fresh, [*there, "_reset"])
        return {
            key: _where(fresh["_reset"] if key in there else mask, fresh.get(key), following.get(key)) for key in merged
        }

    def _fetch_flags(self, flat: Flat, keys: list[Key]) -> Flat:
        flags = {key: flat[key] for key in keys}
        self._base_placement.fetch(flags, unchanged=keys)
        return flags


class _EndedAtReset(DeviceKitError, RuntimeError):
    """It is a ``RuntimeError`` too, since TorchRL raises that here."""


def _is_on_host(value: object) -> bool:
    return not isinstance(value, torch.Tensor) or value.is_cpu


def _where(mask: Operand, new: Operand, old: Operand) -> Operand:
    some = old if new is None else new
    mask = mask.reshape(*mask.shape, *[1] * (some.ndim - mask.ndim))
    if isinstance(new, torch.Tensor) or isinstance(old, torch.Tensor):
        zero = as_tensor(some).new_zeros(())
        return as_value(torch.where(as_tensor(mask), *(zero if v is None else as_tensor(v) for v in (new, old))))
    zero = np.zeros((), some.dtype)
    return np.where(mask, zero if new is None else new, zero if old is None else old)
