"""The entries of ``info`` that travel with the observation."""

from __future__ import annotations

import copy
import difflib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchrl_devicekit.core.arguments import require_list
from torchrl_devicekit.core.arrays import FLOAT64, choose_host_dtype
from torchrl_devicekit.core.keys import Key, KeyPath, as_key, as_path
from torchrl_devicekit.core.mask_keys import is_action_mask
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import Codec, TextCodec, parse_array

#: What a user passes: names, or a mapping from each name to its value for when it is absent.
InfoKeys = str | Iterable[Key] | Mapping[Any, Any]
ParsedInfoKeys = list[Key] | dict[Key, Any]


class InfoEntry:
    """One entry, shaped like ``example``. If it is ``optional``, the example stands in for it when it is absent."""

    #: The names that stood where it was looked for, or ``None`` once it has appeared.
    names_instead: set[object] | None = None

    def __init__(self, path: KeyPath, example: object, optional: bool) -> None:
        self.path, self.codec = path, _make_codec(path, example)
        self.default = copy.copy(self.codec.encode(example)) if optional else None
        self.names_instead = set()

    def read(self, info: Mapping[str, Any]) -> Any:
        """Return this entry as it stands in ``info``, or its default. Raise if it has neither."""
        value = look_up(info, self.path)
        if value is not None:
            self.names_instead = None
            return value
        if self.default is None:
            raise _make_missing_error(self.codec.key, info)
        self.note_names(info)
        return self.default

    def note_names(self, info: object) -> None:
        """Keep the names that ``info`` has along this entry's path, unless the entry has appeared."""
        for name in self.path:
            if self.names_instead is not None and isinstance(info, Mapping):
                self.names_instead.update(info)
                info = info.get(name)


def warn_of_misspellings(entries: Sequence[InfoEntry], settled: frozenset[KeyPath]) -> frozenset[KeyPath]:
    """Warn of each entry that no env has given, where one gave nearly its name. Return ``settled`` with those.

    ``entries`` are those of all envs of a batch. One that has appeared in any env is settled without a warning.
    """
    settled |= {entry.path for entry in entries if entry.names_instead is None}
    asked = {name for entry in entries for name in entry.path}
    for path in {entry.path for entry in entries} - settled:
        seen = {name for entry in entries if entry.path == path for name in entry.names_instead or ()} - asked
        names = {name.lower(): name for name in seen if isinstance(name, str) and not name.startswith("_")}
        if near := [names[match] for name in path for match in difflib.get_close_matches(name.lower(), names, 1, 0.8)]:
            settled |= {path}
            warnings.warn(
                f"info_keys has {as_key(path)!r}, which has not appeared in info, so the data holds only its default. "
                f"Did you mean {near[0]!r}?",
                stacklevel=1,
            )
    return settled


def parse_info_keys(info_keys: InfoKeys) -> ParsedInfoKeys:
    """Return ``info_keys`` as a list of names, or as a dict from name to default."""
    keys: Any = [info_keys] if isinstance(info_keys, str) else info_keys
    if not isinstance(keys, Mapping):
        keys = require_list("info_keys", keys or (), "a list of names, or a dict from name to default")
    for key in keys:
        if not isinstance(key, (str, tuple)) or not all(isinstance(name, str) for name in as_path(key)):
            raise DeviceKitError(f"info_keys holds {key!r}, expected a name or a tuple of names.")
    return dict(keys) if isinstance(keys, Mapping) else list(dict.fromkeys(keys))


def make_info_entries(info_keys: ParsedInfoKeys, first_info: Callable[[], Mapping[str, Any]]) -> list[InfoEntry]:
    """Return the entries for ``info_keys``. Bare names take their shape and dtype from ``first_info()``."""
    if isinstance(info_keys, dict):
        return [entry for key, default in info_keys.items() for entry in _iter_entries(as_path(key), default, True)]
    info = first_info() if info_keys else {}
    entries: list[InfoEntry] = []
    for key in info_keys:
        example = look_up(info, as_path(key))
        if example is None:
            raise _make_missing_error(key, info)
        entries.extend(_iter_entries(as_path(key), example, False))
    return entries


def _iter_entries(path: KeyPath, example: object, optional: bool) -> Iterator[InfoEntry]:
    if isinstance(example, Mapping):
        for name, value in example.items():
            yield from _iter_entries((*path, name), value, optional)
    else:
        yield InfoEntry(path, example, optional)


def _make_codec(path: KeyPath, example: object) -> Codec:
    key = as_key(path)
    if isinstance(example, str):
        return TextCodec(key, example=example)
    array = parse_array(example, key)
    dtype = choose_host_dtype(array.dtype)
    fix = f"Give its shape and dtype with the mapping form, as in info_keys={{{key!r}: 0.0}}."
    if dtype is None:
        raise DeviceKitError(
            f"info[{key!r}] is {example!r:.60}, expected a number, an array or a string. {fix}",
            code="bad-value",
            key=key,
        )
    # Gymnasium writes action masks as int8, and TorchRL's ActionMask takes bool alone.
    if is_action_mask(path[-1]):
        return Codec(key, array.shape, bool, fix)
    # One example cannot promise that later floats are as narrow as it is.
    return Codec(key, array.shape, FLOAT64 if dtype.kind == "f" else dtype, fix)


def look_up(info: object, path: KeyPath) -> Any:
    """Return the entry of ``info`` at ``path``, or ``None``."""
    for name in path:
        if not isinstance(info, Mapping) or name not in info:
            return None
        info = info[name]
    return info


def _make_missing_error(key: Key, info: Mapping[str, Any]) -> DeviceKitError:
    return DeviceKitError(
        f"info has no {key!r} (it has {list(info)}), and a bare name in info_keys is expected at every reset and step. "
        f"Use the mapping form to give the value for when it is absent, as in info_keys={{{key!r}: 0.0}}.",
        code="bad-key",
        key=key,
    )
