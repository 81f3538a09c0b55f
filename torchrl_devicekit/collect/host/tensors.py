"""The tensors of the CPU copy, and their transfers from and to the device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.transfer import download, move


class TensorPair:
    """A tensor on the device, and its twin on the CPU."""

    def __init__(self, original: torch.Tensor, path: str) -> None:
        self.original, self.path = original, path
        twin = torch.empty(original.shape, dtype=original.dtype, device=HOST)
        self.twin = nn.Parameter(twin, original.requires_grad) if isinstance(original, nn.Parameter) else twin
        #: The value that both had at the last transfer, and the original's mark at that time.
        self.agreed = b""
        self.mark: tuple[int | None, int] = (None, 0)

    def read_mark(self) -> tuple[int | None, int]:
        """Return what tells, without a download, that the original has changed. A write through ``.data`` is missed."""
        return torch_compat.get_version(self.original), self.original.data_ptr()

    def has_original_changed(self) -> bool:
        """Return whether the original's mark has changed since the last transfer."""
        return self.read_mark() != self.mark

    def set_twin(self, value: torch.Tensor) -> None:
        """Write in place where that is possible, since fast paths hold views of the twin's memory."""
        is_dense = self.twin.is_cpu and self.twin.is_contiguous() and not self.twin.is_inference()
        if is_dense and (self.twin.shape, self.twin.dtype) == (value.shape, value.dtype):
            self.twin.detach().copy_(value)
        else:
            self.twin.data = value.clone()


def upload_twin(twin: torch.Tensor, device: torch.device, path: str) -> TensorPair:
    """Make an original for a tensor that a call on the CPU has made and kept."""
    with torch.inference_mode(False):
        original = twin.detach().to(device)
    pair = TensorPair(nn.Parameter(original, twin.requires_grad) if isinstance(twin, nn.Parameter) else original, path)
    pair.twin, pair.agreed, pair.mark = twin, _read_bytes(twin), pair.read_mark()
    return pair


def download_values(pairs: Sequence[TensorPair]) -> None:
    """Give each twin whose original has changed the new value, in one download."""
    values = download({index: pair.original.detach() for index, pair in enumerate(pairs)})
    for pair, value in zip(pairs, values.values(), strict=True):
        found, mark = _read_bytes(value), pair.read_mark()
        if found != pair.agreed or mark != pair.mark:
            pair.set_twin(value)
            pair.agreed, pair.mark = found, mark
        if pair.twin.requires_grad != pair.original.requires_grad and isinstance(pair.twin, nn.Parameter):
            pair.twin.requires_grad_(pair.original.requires_grad)


def upload_values(pairs: Iterable[TensorPair], device: torch.device) -> None:
    """Write each twin that has changed into its original, unless that has changed too.

    Values are compared, since batch normalisation changes its buffers without advancing their version.
    """
    changed = {}
    for pair in pairs:
        if pair.twin.grad is not None:
            gradient, pair.twin.grad = pair.twin.grad.to(pair.original.device), None
            pair.original.grad = gradient if pair.original.grad is None else pair.original.grad + gradient
        if pair.agreed and (found := _read_bytes(pair.twin)) != pair.agreed and not pair.has_original_changed():
            changed[pair] = found
    for pair, value in move({pair: pair.twin.detach() for pair in changed}, device).items():
        with torch.inference_mode(pair.original.is_inference()):
            if pair.original.shape == value.shape:
                pair.original.data.copy_(value)
            else:
                pair.original.data = value
        pair.agreed, pair.mark = changed[pair], pair.read_mark()


def _read_bytes(tensor: torch.Tensor) -> bytes:
    """Unlike floats, bytes find a NaN equal to itself."""
    return (tensor.detach().float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True).tobytes()
