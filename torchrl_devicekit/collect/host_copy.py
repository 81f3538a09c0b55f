"""Host copies of objects that hold device tensors, for this process or for a worker.

``deepcopy(module).cpu()`` would copy each tensor twice and one at a time, and would miss all that is not a parameter or
a buffer: specs, a distribution's bounds, a remembered device. Pickling finds them all.
"""

from __future__ import annotations

import importlib
import io
import marshal
import pickle
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cloudpickle
import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from torchrl_devicekit.devices import HOST
from torchrl_devicekit.dtypes import Key
from torchrl_devicekit.transfer import move
from torchrl_devicekit.transforms.chain import leaf_specs

_DEVICE_NAME = re.compile(r"(cuda|mps|xpu)(:\d+)?")
_SCALARS = (bool, int, float)


class Parcel:
    """A picklable snapshot of an object that opens with every tensor and device name in it on the host.

    Its tensors come down in one copy a dtype. A policy that holds an action spec of its ``env`` expects to see that
    spec's mask change, so it opens with the spec of the env that it is opened for.
    """

    def __init__(self, value: Any, env: EnvBase | None = None) -> None:
        self._pack(value, _Packer, env)

    def open(self, env: EnvBase | None = None) -> Any:
        """The object. Two results share their tensors."""
        specs = _action_specs(env)
        items = [specs[item.key] if type(item) is _ActionSpec else item for item in self._items]
        return _Unpacker(io.BytesIO(self._data), items).load()

    def _pack(self, value: Any, kind: type[_Packer], env: EnvBase | None) -> dict[int, torch.Tensor]:
        file = io.BytesIO()
        packer = kind(file, {id(spec): _ActionSpec(key) for key, spec in _action_specs(env).items()})
        packer.dump(value)
        self._data, self._items = file.getvalue(), packer.items
        originals = {
            index: item for index, item in enumerate(self._items) if isinstance(item, torch.Tensor) and not item.is_cpu
        }
        # Outside inference mode, so that modules may change their copies in place whatever mode they run in.
        with torch.inference_mode(False):
            for index, copy in move({index: tensor.detach() for index, tensor in originals.items()}, HOST).items():
                original = originals[index]
                is_parameter = isinstance(original, nn.Parameter)
                self._items[index] = nn.Parameter(copy, original.requires_grad) if is_parameter else copy
        return originals


class HostCopy(Parcel):
    """A host copy of a module or a function for use in this process, whose changes can be written back."""

    def __init__(self, original: Any, env: EnvBase | None = None, twin: EnvBase | None = None) -> None:
        tensors = self._pack(original, _LocalPacker, env)
        self.value = self.open(twin)
        # By value, since batch normalisation changes its buffers without advancing their version.
        self._state = [
            (tensor, self._items[index], self._items[index].clone())
            for index, tensor in tensors.items()
            if not isinstance(tensor, nn.Parameter)
        ]
        pairs = zip(original.modules(), self.value.modules(), strict=True) if isinstance(original, nn.Module) else ()
        self._modules = [(module, copy, dict(_attributes(copy))) for module, copy in pairs]

    def write_back(self, device: torch.device) -> None:
        """Give the original the tensors and numbers that using the copy has changed; new tensors go to ``device``."""
        changed = {
            id(original): (original, copy) for original, copy, before in self._state if not torch.equal(copy, before)
        }
        replaced = {
            (module, name): value
            for module, copy, before in self._modules
            for name, value in _attributes(copy)
            if value is not before.get(name)
        }
        tensors: dict[Any, torch.Tensor] = {key: copy for key, (_, copy) in changed.items()}
        tensors.update({key: value for key, value in replaced.items() if isinstance(value, torch.Tensor)})
        moved = move(tensors, device)
        for key, (original, _) in changed.items():
            original.copy_(moved[key])
        for (module, name), value in replaced.items():
            current = getattr(module, name, None)
            stays = isinstance(current, torch.Tensor) and current.is_cpu
            setattr(module, name, value if stays else moved.get((module, name), value))


class _ActionSpec(NamedTuple):
    key: Key


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, stand_ins: Mapping[int, Any]) -> None:
        super().__init__(file)
        self.items: list[Any] = []
        self._stand_ins = stand_ins
        self._seen: dict[int, tuple[int, Any]] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # Whole, or the name in torch.backends.mps would be taken for a device.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
            return importlib.import_module, (value.__name__,)  # cloudpickle fails on torch.backends, a subclass.
        return super().reducer_override(value)

    def persistent_id(self, value: Any) -> int | list[tuple[Any, bool, Any]] | None:
        if type(value) is str:
            return self._keep(value, "cpu") if _names_device(value) else None
        if type(value) is dict and any(map(_names_device, value)):  # Nor is the name in args.cuda a device.
            return [(k.encode(), True, v) if _names_device(k) else (k, False, v) for k, v in value.items()]
        if id(value) in self._stand_ins:
            return self._keep(value, self._stand_ins[id(value)])
        if type(value) is torch.device:
            return self._keep(value, HOST)
        if isinstance(value, torch.Generator) and value.device.type != "cpu":
            raise pickle.PicklingError(f"it holds a random generator on {value.device}")
        return self._keep(value, value) if self._is_kept(value) else None

    def _is_kept(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)

    def _keep(self, value: Any, item: Any) -> int:
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self.items), value  # Held, or a later object could take its id.
            self.items.append(item)
        return self._seen[id(value)][0]


class _LocalPacker(_Packer):
    """Shares classes, host generators and functions with the original, so that hooks and counters still work."""

    def _is_kept(self, value: Any) -> bool:
        if type(value) is types.FunctionType:
            return not any(map(_is_off_host, _captured(value)))
        return isinstance(value, (type, torch.Generator)) or super()._is_kept(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, items: list[Any]) -> None:
        super().__init__(file)
        self._items = items

    def persistent_load(self, found: int | list[tuple[Any, bool, Any]]) -> Any:
        if isinstance(found, int):
            return self._items[found]
        return {key.decode() if encoded else key: value for key, encoded, value in found}


def tensors_of(module: Any) -> list[torch.Tensor]:
    """The parameters and buffers of ``module``; none for a plain function."""
    return [*module.parameters(), *module.buffers()] if isinstance(module, nn.Module) else []


def lives_on_host(policy: Any) -> bool:
    """Whether ``policy`` has weights, all of them on the host."""
    tensors = tensors_of(policy)
    return bool(tensors) and all(tensor.is_cpu for tensor in tensors)


def _names_device(value: Any) -> bool:
    return type(value) is str and len(value) < 9 and _DEVICE_NAME.fullmatch(value) is not None


def _action_specs(env: EnvBase | None) -> dict[Key, TensorSpec]:
    return {} if env is None else leaf_specs(env.full_action_spec)


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, value in (*vars(module).items(), *module.named_buffers(recurse=False)):
        if isinstance(value, (torch.Tensor, *_SCALARS)):
            yield name, value


def _captured(function: types.FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    yield from function.__defaults__ or ()
    yield from (function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__)


def _is_off_host(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return any(not tensor.is_cpu for tensor in tensors_of(value))
    device = value.device if isinstance(value, (torch.Tensor, TensorDictBase, TensorSpec)) else value
    return type(device) is torch.device and device.type != "cpu"
