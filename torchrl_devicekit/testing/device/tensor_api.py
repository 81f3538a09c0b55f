"""Patches to torch's Python API, so that tensors report the simulated device and ``device=`` means the carrier.

The replacements pass straight through when no simulation runs, as a module may have imported one by name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import DeviceContext, _device_constructors

from torchrl_devicekit.testing.device import memory, refusals, state
from torchrl_devicekit.testing.device.memory import CARRIER, on_device, to_carrier, true_device
from torchrl_devicekit.testing.device.patches import Patches

__tracebackhide__ = True

_Base = torch._C.TensorBase

# Kernels alone cannot serve these. The first three ask the device's guard for an index, all take ``pin_memory``, and
# C++ remembers for good that it has initialised CUDA once one of them has been given that device.
_FACTORY_NAMES = (
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "empty", "empty_strided", "zeros", "ones", "full", "eye"),
    *("arange", "linspace", "logspace", "rand", "randn", "randint", "randperm", "normal", "tril_indices"),
    *("triu_indices", "empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
)


def _wrap_factory(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(original)
    def factory(*args: Any, **kwargs: Any) -> torch.Tensor:
        sim = state.current
        if sim is None or not kwargs:
            return original(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = to_carrier(kwargs["device"])
        if kwargs.get("pin_memory"):
            refusals.check_pinning(sim)
            result = original(*args, **{**kwargs, "pin_memory": False})
            if not isinstance(result, torch.Tensor):  # A TensorDict, from one of the ``_like`` functions.
                return result.pin_memory()
            if on_device(result):
                raise RuntimeError("Only dense CPU tensors can be pinned")
            return memory.pin(result)
        return original(*args, **kwargs)

    factory.__module__, factory.__qualname__ = "torch", original.__name__
    return factory


def _to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if args:
        args = (to_carrier(args[0]), *args[1:])
    elif "device" in kwargs:
        kwargs["device"] = to_carrier(kwargs["device"])
    try:
        return _Base.to(self, *args, **kwargs)
    except NotImplementedError:
        # No kernel of ours is reached for a sparse tensor, and torch's error names the carrier.
        refusals.check_layout(self)
        raise


def _cuda(self: torch.Tensor, device: object = None, non_blocking: bool = False, **kwargs: Any) -> torch.Tensor:
    if device is not None and to_carrier(device) != CARRIER:
        raise RuntimeError("Invalid device, must be cuda device")
    return _Base.to(self, CARRIER, non_blocking=non_blocking, **kwargs)


def _new_tensor(self: torch.Tensor, data: Any, *, device: object = None, **kwargs: Any) -> torch.Tensor:
    device = true_device(self) if device is None else to_carrier(device)
    return _Base.new_tensor(self, data, device=device, **kwargs)


def _new(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if not on_device(self):
        return _Base.new(self, *args, **kwargs)
    if args and isinstance(args[0], torch.Tensor) and on_device(args[0]):
        return torch.ops.aten.alias(args[0])
    if args and isinstance(args[0], (torch.UntypedStorage, torch.TypedStorage)):
        return self.new_empty(0).set_(args[0])
    host = torch.empty(0, dtype=self.dtype, device="cpu").new(*args)
    return memory.adopt(host) if all(isinstance(size, (int, torch.Size)) for size in args) else host.to(CARRIER)


def _numpy(self: torch.Tensor, *, force: bool = False) -> Any:
    if not force and on_device(self):
        error = TypeError(
            f"can't convert {self.device} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
        if state.current is None:
            raise error
        state.current.faults.refuse("numpy-on-device", error, "Call .cpu() before NumPy sees it.")
        self = self.cpu()
    return _Base.numpy(self, force=force)


def _type(self: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    kind = self.device.type
    if dtype is None and on_device(self):
        return torch.empty(0, dtype=self.dtype, device="cpu").type().replace("torch.", f"torch.{kind}.")
    if isinstance(dtype, str) and dtype.startswith(f"torch.{kind}.") and on_device(self):
        dtype = torch.empty(0, device="cpu").type(dtype.replace(f".{kind}.", ".")).dtype
    return _Base.type(self, dtype, *args, **kwargs)


def _pin_memory(self: torch.Tensor, device: object = None) -> torch.Tensor:
    if state.current is not None:
        refusals.check_pinning(state.current)
    if on_device(self):
        raise RuntimeError(f"cannot pin '{self.type()}' only dense CPU tensors can be pinned")
    return self if memory.is_pinned(self) else memory.pin(self.clone())


_FACTORIES = {name: _wrap_factory(getattr(torch, name)) for name in _FACTORY_NAMES}
_NEW_NAMES = ("new_empty", "new_zeros", "new_ones", "new_full")
_NEW_METHODS = {name: _wrap_factory(getattr(_Base, name)) for name in _NEW_NAMES}


def install(patches: Patches, sim: state.Simulation) -> None:
    # Both tables are built on first use, from whatever stands in ``torch`` at that time.
    _device_constructors()
    script_builtins = torch.jit._builtins._get_builtin_table()

    def device(self: torch.Tensor) -> torch.device:
        found = true_device(self)
        return sim.device if found == CARRIER else found

    patches.set(torch.Tensor, device=property(device), **{f"is_{sim.kind}": property(on_device)})
    patches.set(torch.Tensor, to=_to, new=_new, new_tensor=_new_tensor, numpy=_numpy, type=_type)
    patches.set(torch.Tensor, pin_memory=_pin_memory, is_pinned=lambda self, device=None: memory.is_pinned(self))
    patches.set(torch.Tensor, **_NEW_METHODS)
    if sim.kind == "cuda":
        patches.set(torch.Tensor, cuda=_cuda)
    patches.set(torch, **_FACTORIES)
    for name, factory in _FACTORIES.items():
        patches.set_item(script_builtins, id(factory), f"aten::{name}")
    patches.set(UninitializedTensorMixin, _allowed_methods=[*UninitializedTensorMixin._allowed_methods, _to, _cuda])

    with_default_device = DeviceContext.__torch_function__

    def with_default_carrier(self: Any, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in _device_constructors() and (not kwargs or kwargs.get("device") is None):
            kwargs = {**(kwargs or {}), "device": to_carrier(self.device)}
        return with_default_device(self, func, types, args, kwargs)

    patches.set(DeviceContext, __torch_function__=with_default_carrier)
