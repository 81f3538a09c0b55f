"""Arrays, numbers and their containers as JSON, bit for bit. Reading it runs no code, and needs no torch."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import as_array


def dumps(value: object) -> str:
    """Return ``value`` as text. Equal values in equal dtypes give equal texts.

    >>> loads(dumps({0: (np.float32(0.5), np.arange(2))}))
    {0: (np.float32(0.5), array([0, 1]))}
    """
    return json.dumps(_encode(value), separators=(",", ":"))


def loads(text: str) -> Any:
    """Return what :func:`dumps` was given. Any mapping comes back as a dict, and any tensor as an array."""
    return json.loads(text, object_hook=_decode)


def _encode(value: Any) -> object:
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return {"objects": _encode(value.tolist())}
    if hasattr(value, "__array__") and not (array := as_array(value, "value")).dtype.hasobject:
        kind = "scalar" if isinstance(value, np.generic) else "array"
        return {kind: [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]}
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, list):
        return [_encode(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_encode(item) for item in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_encode(key), _encode(item)] for key, item in value.items()]}
    raise DeviceKitError(f"The type {type(value).__name__} cannot be saved, as numbers, strings and arrays can.")


def _decode(tagged: dict[str, Any]) -> object:
    ((kind, content),) = tagged.items()
    if kind in ("tuple", "dict"):
        return tuple(content) if kind == "tuple" else dict(content)
    if kind == "objects":
        return np.array(content, object)
    dtype, shape, data = content
    array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
    return array[()] if kind == "scalar" else array
