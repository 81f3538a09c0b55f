"""What envs take and give, as JSON in the encoding of ``plain_data``. Reading it runs no code."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from torchrl_devicekit.state.values.plain_data import Encoded, Encoder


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
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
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
