"""The one pickler for all that goes to another process: cloudpickle, and the objects that it refuses."""

from __future__ import annotations

import importlib
import io
import marshal
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle


class Pickler(cloudpickle.Pickler):
    """Also takes ``torch.backends``, and parametrized and scripted modules. ``pickle.loads`` opens the result."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)  # cloudpickle fails on torch.backends, a subclass.
        if type(value) is types.CodeType:
            # Whole: cloudpickle drops the file name that tracebacks show, and HostPickle would rewrite names in it.
            return marshal.loads, (marshal.dumps(value),)
        torch = sys.modules.get("torch")  # A process that has not imported torch has no networks.
        if torch is not None and isinstance(value, torch.nn.Module):
            if isinstance(value, torch.jit.ScriptModule):
                torch.jit.save(value, file := io.BytesIO())
                return torch.jit.load, (io.BytesIO(file.getvalue()), "cpu")
            if torch.nn.utils.parametrize.is_parametrized(value):
                return _make_empty, (type(value),), vars(value)  # Its class has a __getstate__ that only refuses.
            if _hides_a_function(value):
                return _make_empty, (type(value),), vars(value), None, None, _set_attributes
        return super().reducer_override(value)


class Call:
    """Unpickling this calls ``function(*arguments)``, and gives the result."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._call


def dumps(value: object) -> bytes:
    """Pickle ``value`` for another process.

    >>> import pickle, torch
    >>> pickle.loads(dumps(lambda: torch.backends.__name__))()
    'torch.backends'
    """
    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _hides_a_function(module: object) -> bool:
    """A ``TensorDictModule`` turns its function into bytes, with a pickler that would not see the networks in it."""
    stock = getattr(sys.modules.get("tensordict.nn"), "TensorDictModule", None)
    inherits = stock is not None and getattr(type(module), "__getstate__", None) is stock.__getstate__
    return inherits and "module" in vars(module)


def _set_attributes(value: object, attributes: dict[str, object]) -> None:
    vars(value).update(attributes)


def _make_empty(kind: type) -> object:
    return object.__new__(kind)
