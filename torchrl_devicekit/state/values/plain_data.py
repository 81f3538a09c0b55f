"""Encodes Python and NumPy data in lists, strings and numbers, and restores it bit for bit. It needs no torch.

JSON and ``weights_only=True`` both take the result. ``tensors`` adds torch's kinds, and :func:`dumps` makes text.
"""

from __future__ import annotations

import base64
import json
import sys
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.values.generators import read_generator, write_generator

#: ``None``, a number or a string as it is. Any other value is a list: the name of its kind, and then its content.
Encoded = Any

_ATOMS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class NotPlainError(DeviceKitError):
    """A value is, or holds, an object of a kind that the encoder does not know."""


class Encoder:
    """Knows numbers, strings, arrays and random generators, and lists, tuples, sets, deques and dicts of them.

    >>> Encoder().encode({"size": (2, 0.5)})
    ['dict', [['size', ['tuple', [2, 0.5]]]]]
    """

    def encode(self, value: object) -> Encoded:
        """Return a copy of ``value``, or raise :class:`NotPlainError`."""
        if type(value) in _ATOMS:
            return value
        if type(value) is complex:
            return ["complex", value.real, value.imag]
        if isinstance(value, (np.ndarray, np.generic)) and not (array := np.asarray(value)).dtype.hasobject:
            dtype = array.dtype.descr if array.dtype.names else array.dtype.str
            kind = "scalar" if isinstance(value, np.generic) else "array"
            return [kind, dtype, list(array.shape), base64.b64encode(array.tobytes()).decode()]
        if isinstance(value, dict):
            return ["dict", [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        if isinstance(value, deque):
            return ["deque", self.encode(list(value)), value.maxlen]
        if isinstance(value, (list, tuple, set, frozenset)) and type(value) in _COLLECTIONS.values():
            return [type(value).__name__, [self.encode(item) for item in value]]
        if (state := read_generator(value)) is not None:
            return ["generator", self.encode(state)]
        return self._encode_other(value)

    def decode(self, encoded: Encoded, current: object = None) -> Any:
        """Return the value that :meth:`encode` was given.

        Args:
            encoded: What it returned. The result shares no memory with it.
            current: The value to replace. A dict, list or generator is restored in place, since others may hold it.
        """
        if type(encoded) in _ATOMS:
            return encoded
        match encoded:
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
            case ["array" | "scalar" as kind, dtype, shape, data]:
                array = np.frombuffer(base64.b64decode(data), descr_to_dtype(dtype)).reshape(shape).copy()
                return array[()] if kind == "scalar" else array
            case ["dict", pairs]:
                table = current if isinstance(current, dict) else {}
                items = {(key := self.decode(name)): self.decode(item, table.get(key)) for name, item in pairs}
                table.clear()
                table.update(items)
                return table
            case ["deque", items, maxlen]:
                return deque(self.decode(items), maxlen)
            case ["list", items] if type(current) is list:
                current[:] = map(self.decode, items)
                return current
            case [kind, items] if kind in _COLLECTIONS:
                return _COLLECTIONS[kind](map(self.decode, items))
            case ["generator", state]:
                return write_generator(self.decode(state), current)
        return self._decode_other(encoded)

    def _encode_other(self, value: Any) -> Encoded:
        """A subclass adds its kinds here."""
        raise NotPlainError(f"The type {type(value).__name__} cannot be saved, as numbers, strings and arrays can.")

    def _decode_other(self, encoded: Encoded) -> object:
        raise NotPlainError(f"{encoded!r:.60} is not an encoded value.")


def dumps(value: object) -> str:
    """Return ``value`` as text. Equal values in equal dtypes give equal texts.

    >>> loads(dumps({0: (0.5, np.arange(2))}))
    {0: (0.5, array([0, 1]))}
    """
    return json.dumps(_LenientEncoder().encode(value), separators=(",", ":"))


def loads(text: str) -> Any:
    """Return what :func:`dumps` was given. Any mapping comes back as a dict, and any tensor as an array."""
    return _LenientEncoder().decode(json.loads(text))


class _LenientEncoder(Encoder):
    """Takes a value that only resembles a plain one, such as a named tuple, as that plain one."""

    def _encode_other(self, value: Any) -> Encoded:
        if isinstance(value, np.ndarray):
            return ["objects", self.encode(value.tolist())]
        if "torch" in sys.modules and sys.modules["torch"].is_tensor(value):
            from torchrl_devicekit.core.dtypes import to_array

            return self.encode(to_array(value))
        if hasattr(value, "__array__"):
            return self.encode(np.asarray(value))
        if isinstance(value, (int, float, str)):
            return value
        if isinstance(value, Mapping):
            return self.encode(dict(value))
        if isinstance(value, (list, tuple)):
            return self.encode(list(value) if isinstance(value, list) else tuple(value))
        return super()._encode_other(value)

    def _decode_other(self, encoded: Encoded) -> object:
        return np.array(self.decode(encoded[1]), object)
