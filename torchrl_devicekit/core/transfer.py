"""Copies between the host and a device: as few as the dtypes allow, and only of kinds that are safe."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Any, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.compat.torch_compat import get_version
from torchrl_devicekit.core.devices import HOST, supported_dtypes
from torchrl_devicekit.core.dtypes import make_downloadable
from torchrl_devicekit.core.keys import Key, KeyPath
from torchrl_devicekit.errors import DeviceKitError

K = TypeVar("K")

# Beyond this a copy's fixed cost no longer counts, and packing or pinning would only double the memory.
_PACK_BYTES = 16 << 20


def move(tensors: Mapping[K, Tensor], device: torch.device) -> dict[K, Tensor]:
    """Return ``tensors`` on ``device``, with one copy a dtype. What is there already is returned as it is."""
    result = dict(tensors)
    packs: dict[tuple[Any, ...], list[K]] = {}
    for key, tensor in tensors.items():
        if not is_on(tensor, device):
            packs.setdefault((tensor.dtype, tensor.device, *([key] if _goes_alone(tensor) else [])), []).append(key)
    for (dtype, *_), keys in packs.items():
        require_dtype(keys[0], dtype, device)
        parts = [tensors[key] for key in keys]
        if len(parts) == 1:
            result[keys[0]] = _copy(parts[0], device)
            continue
        pack = _copy(torch.cat([part.reshape(-1) for part in parts]), device)
        result.update(_unpack(pack, dict(zip(keys, parts, strict=True))))
    return result


def download(tensors: Mapping[K, Tensor]) -> dict[K, Tensor]:
    """Return ``tensors`` on the host. All dtypes share one copy, since each download waits for the device."""
    small = {key: tensor for key, tensor in tensors.items() if not tensor.is_cpu and not _goes_alone(tensor)}
    if len({tensor.dtype for tensor in small.values()}) < 2 or len({tensor.device for tensor in small.values()}) > 1:
        return move(tensors, HOST)
    packs: dict[torch.dtype, list[K]] = {}
    # The widest first, so that each dtype's bytes start at a multiple of its size.
    for key in sorted(small, key=lambda key: -small[key].element_size()):
        packs.setdefault(small[key].dtype, []).append(key)
    parts = [torch.cat([small[key].reshape(-1) for key in keys]).view(torch.uint8) for keys in packs.values()]
    result, pieces = dict(tensors), _copy(torch.cat(parts), HOST).split([len(part) for part in parts])
    for (dtype, keys), piece in zip(packs.items(), pieces, strict=True):
        result.update(_unpack(piece.view(dtype), {key: small[key] for key in keys}))
    return move(result, HOST)


def move_tensordict(tensordict: TensorDictBase, device: torch.device) -> TensorDictBase:
    """A new tensordict on ``device``, by :func:`move`."""
    return _rebuild(tensordict, move(dict(iter_tensors(tensordict)), device), device, ())


def is_on(tensor: Tensor, device: torch.device) -> bool:
    """Whether ``tensor`` is on ``device``. TorchRL's tests use ``cpu:1``, whose tensors report plain ``cpu``."""
    return tensor.is_cpu if device.type == "cpu" else tensor.device == device


def require_dtype(key: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless ``device`` can hold ``dtype``."""
    if device.type not in ("cpu", "cuda") and dtype not in supported_dtypes(device):
        name = str(dtype).removeprefix("torch.")
        raise DeviceKitError(
            f"{key!r} is {name}, which {device.type} cannot hold; expected float32. Put DoubleToFloat() before the "
            "DeviceCast, after whatever makes this key, or build the env with make_env, which does so.",
            code="unsupported-dtype",
            key=key,
        )


def iter_tensors(tensordict: TensorDictBase, prefix: KeyPath = ()) -> Iterator[tuple[Key, Tensor]]:
    """The tensors in a tree of plain TensorDicts. Lazy stacks and non-tensor data are not entered."""
    if type(tensordict) is TensorDict:
        for name, value in tensordict_compat.get_entries(tensordict).items():
            if isinstance(value, Tensor):
                yield (*prefix, name) if prefix else name, value
            else:
                yield from iter_tensors(value, (*prefix, name))


class UploadCache:
    """Remembers the source of the latest copies, so that a tensor that nobody changed need not be copied back."""

    def __init__(self) -> None:
        self._current: dict[int, tuple[Tensor, int | None, Tensor, int | None]] = {}
        self._previous = dict(self._current)

    def __reduce__(self) -> tuple[type[UploadCache], tuple[()]]:
        return UploadCache, ()

    def send(self, tensors: Mapping[K, Tensor], device: torch.device) -> dict[K, Tensor]:
        """:func:`move`, remembering the sources until two more calls have been made (a step and a reset)."""
        if torch.is_inference_mode_enabled():
            # Inference tensors keep no version, so a change to one could not be seen.
            with torch.inference_mode(False):
                return self.send(tensors, device)
        copies = move(tensors, device)
        self._previous, self._current = self._current, {}
        for key, copy in copies.items():
            self.remember(copy, tensors[key])
        return copies

    def send_tensordict(self, tensordict: TensorDictBase, device: torch.device) -> TensorDictBase:
        """:meth:`send` for a tensordict."""
        return _rebuild(tensordict, self.send(dict(iter_tensors(tensordict)), device), device, ())

    def remember(self, copy: Tensor, source: Tensor) -> None:
        """Note that ``copy`` has the values of ``source``."""
        if copy is not source and not copy.requires_grad and not copy.is_inference():
            self._current[id(copy)] = (copy, get_version(copy), source, get_version(source))

    def source(self, copy: Tensor) -> Tensor | None:
        """The tensor that ``copy`` was made from, if neither has changed since."""
        known = self._current.get(id(copy)) or self._previous.get(id(copy))
        if known is None or known[1] != get_version(copy) or known[3] != get_version(known[2]):
            return None
        return known[2]

    def fetch(self, tensors: Mapping[K, Tensor], device: torch.device, only: Container[K]) -> dict[K, Tensor]:
        """Return ``tensors`` on ``device``. A key in ``only`` gets its remembered source, if it shows no change.

        Leave actions and state out of ``only``: a change through ``.data`` does not show, and would be lost.
        """
        sources = {key: self.source(tensor) if key in only else None for key, tensor in tensors.items()}
        wanted = {key: tensors[key] if source is None else source for key, source in sources.items()}
        return download(wanted) if device.type == "cpu" else move(wanted, device)

    def fetch_tensordict(self, node: TensorDictBase, device: torch.device, only: Container[Key]) -> TensorDictBase:
        """:meth:`fetch` for a tensordict."""
        return _rebuild(node, self.fetch(dict(iter_tensors(node)), device, only), device, ())


def _goes_alone(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return tensor.requires_grad or not dense or tensor.numel() * tensor.element_size() > _PACK_BYTES


def _unpack(pack: Tensor, like: Mapping[K, Tensor]) -> dict[K, Tensor]:
    # Views would share one storage and one version counter, so changing one in place would trip autograd over the
    # others, and would leave users with offset views on MPS.
    pieces = pack.split([tensor.numel() for tensor in like.values()])
    return {key: piece.view(tensor.shape).clone() for (key, tensor), piece in zip(like.items(), pieces, strict=True)}


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    if not tensor.is_cpu:
        # Blocking: a non-blocking download is garbage until a sync, and this waits for one stream only.
        return (tensor if tensor.is_nested or tensor.is_sparse else make_downloadable(tensor)).to(device)
    if device.type == "cuda" and not _goes_alone(tensor) and not tensor.is_pinned():
        # Nobody else can write to this pinned copy, and torch keeps its memory until the upload is done.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    # Blocking: MPS reads the source late, and a source that was changed or freed meanwhile corrupts the copy.
    return tensor.to(device)


def _rebuild(
    node: TensorDictBase, tensors: Mapping[Key, Tensor], device: torch.device, prefix: KeyPath
) -> TensorDictBase:
    if type(node) is not TensorDict:
        try:
            return node.to(device, non_blocking=False)
        except TypeError:
            node.named_apply(lambda key, leaf: require_dtype(key, leaf.dtype, device), nested_keys=True)
            raise
    entries = {
        name: tensors[(*prefix, name) if prefix else name]
        if isinstance(value, Tensor)
        else _rebuild(value, tensors, device, (*prefix, name))
        for name, value in tensordict_compat.get_entries(node).items()
    }
    names = node.names
    return tensordict_compat.make_unchecked(entries, node.batch_size, device, names if any(names) else None)
