"""The one pickler for all that goes to another process: cloudpickle, and the objects that it refuses."""

from __future__ import annotations

import importlib
import io
import sys
import types
from typing import Any

import cloudpickle
import torch
from torch import nn
from torch.nn.utils import parametrize


class Pickler(cloudpickle.Pickler):
    """Also takes ``torch.backends``, and parametrized and scripted modules. ``pickle.loads`` opens the result."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)  # cloudpickle fails on torch.backends, a subclass.
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, file := io.BytesIO())
            return _load_script, (file.getvalue(),)
        if isinstance(value, nn.Module) and parametrize.is_parametrized(value):
            return _blank, (type(value),), vars(value)  # Its class has a __getstate__ that only refuses.
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    """``value`` for another process.

    >>> import pickle
    >>> pickle.loads(dumps(lambda: torch.backends.__name__))()
    'torch.backends'
    """
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _load_script(data: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(data), map_location="cpu")


def _blank(kind: type) -> Any:
    return object.__new__(kind)
