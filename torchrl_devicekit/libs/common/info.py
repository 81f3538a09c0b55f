"""The entries of ``info`` that travel with the observation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torchrl.data import Binary, NonTensor, Unbounded

from torchrl_devicekit.core.arguments import listed
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import SIGNED, Array, Key, torch_dtype
from torchrl_devicekit.core.flat import as_key, as_path
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import Leaf, TextLeaf, as_array

InfoKeys = str | Iterable[Key] | Mapping[Any, Any]


class InfoEntry:
    """One entry, shaped like ``example``, which also stands in for it when it is absent if it is ``optional``."""

    def __init__(self, path: tuple[str, ...], example: Any, optional: bool) -> None:
        self.path, self.leaf = path, _leaf(path, example)
        self.default = self.leaf.read(example).copy() if optional else None

    def find(self, info: Mapping[str, Any]) -> Any:
        """This entry as it stands in ``info``, or ``None``."""
        return _look_up(info, self.path)

    def read(self, info: Mapping[str, Any]) -> Array:
        """This entry's value in ``info``. It may share memory with it."""
        value = _look_up(info, self.path)
        if value is not None:
            return self.leaf.read(value)
        if self.default is None:
            raise _missing(self.leaf.key, info)
        return self.default


def normalise(info_keys: InfoKeys) -> list[Key] | dict[Key, Any]:
    """``info_keys`` as a list of names, or as a dict from name to default."""
    keys: Any = [info_keys] if isinstance(info_keys, str) else info_keys
    if not isinstance(keys, Mapping):
        keys = listed("info_keys", keys or (), "a list of names, or a dict from name to default")
    for key in keys:
        if not isinstance(key, (str, tuple)) or not all(isinstance(name, str) for name in as_path(key)):
            raise DeviceKitError(f"info_keys holds {key!r}, expected a name or a tuple of names.")
    return dict(keys) if isinstance(keys, Mapping) else list(dict.fromkeys(keys))


def info_entries(info_keys: list[Key] | dict[Key, Any], first_info: Callable[[], Mapping[str, Any]]) -> list[InfoEntry]:
    """The entries for ``info_keys``. Bare names take their shape and dtype from ``first_info()``."""
    if isinstance(info_keys, dict):
        return [entry for key, default in info_keys.items() for entry in _entries(as_path(key), default, True)]
    info = first_info() if info_keys else {}
    entries: list[InfoEntry] = []
    for key in info_keys:
        example = _look_up(info, as_path(key))
        if example is None:
            raise _missing(key, info)
        entries.extend(_entries(as_path(key), example, False))
    return entries


def _entries(path: tuple[str, ...], example: Any, optional: bool) -> Iterator[InfoEntry]:
    if isinstance(example, Mapping):
        for name, value in example.items():
            yield from _entries((*path, name), value, optional)
    else:
        yield InfoEntry(path, example, optional)


def _leaf(path: tuple[str, ...], example: Any) -> Leaf:
    key = as_key(path)
    if isinstance(example, str):
        return TextLeaf(key, NonTensor(shape=(), device=HOST, example_data=example))
    array = as_array(example, key)
    dtype = torch_dtype(array.dtype)
    fix = f"Give its shape and dtype with the mapping form, as in info_keys={{{key!r}: 0.0}}."
    if dtype is None:
        raise DeviceKitError(
            f"info[{key!r}] is {example!r:.60}, expected a number, an array or a string. {fix}",
            code="bad-value",
            key=key,
        )
    # Gymnasium writes action masks as int8, and TorchRL's ActionMask takes bool alone.
    if dtype == torch.bool or "action_mask" in path[-1]:
        return Leaf(key, Binary(shape=torch.Size(array.shape), device=HOST, dtype=torch.bool), fix)
    # One example cannot promise that later values are as narrow as it is.
    dtype = torch.float64 if dtype.is_floating_point else SIGNED.get(dtype, dtype)
    return Leaf(key, Unbounded(torch.Size(array.shape), device=HOST, dtype=dtype), fix)


def _look_up(info: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        if not isinstance(info, Mapping) or name not in info:
            return None
        info = info[name]
    return info


def _missing(key: Key, info: Mapping[str, Any]) -> DeviceKitError:
    return DeviceKitError(
        f"info has no {key!r} (it has {list(info)}), and a bare name in info_keys is expected at every reset and step. "
        f"Use the mapping form to give the value for when it is absent, as in info_keys={{{key!r}: 0.0}}.",
        code="bad-key",
        key=key,
    )
