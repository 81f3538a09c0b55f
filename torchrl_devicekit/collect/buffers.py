"""Buffers that a replica of the policy changes as it acts, such as running statistics, go back to the learner."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from tensordict import TensorDict
from torch import nn

from torchrl_devicekit.collect.host.choice import find_device
from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.transfer import download
from torchrl_devicekit.state.values.tensors import compute_checksum

#: The path of a submodule, and the name of its buffer.
BufferKey = tuple[str, str]
Buffers = dict[BufferKey, torch.Tensor | None]


class BufferLog:
    """Counts the changes that are made to each buffer of ``network``, other than by :meth:`take`."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self._checksums: dict[BufferKey, int] = {}
        self._counts: Counter[BufferKey] = Counter()

    def count_changes(self) -> dict[BufferKey, int]:
        """Look at the buffers, and return how often each has been found changed."""
        self.find_changed()
        return dict(self._counts)

    def find_changed(self) -> Buffers:
        """Return, on the host, the buffers that have changed since the last look."""
        buffers = list_buffers(self.network)
        buffers.update(download({key: value.detach() for key, value in buffers.items() if value is not None}))
        before, self._checksums = self._checksums, {key: compute_checksum(value) for key, value in buffers.items()}
        changed = {key: value for key, value in buffers.items() if self._checksums[key] != before.get(key)}
        self._counts.update(changed.keys())
        return changed

    def take(self, values: Buffers, sent_counts: Mapping[BufferKey, int]) -> None:
        """Write a replica's values, but not over a buffer that has changed since that replica was given it."""
        counts = self.count_changes() if values else {}
        for key, value in values.items():
            if key in counts and counts[key] == sent_counts.get(key):
                write_buffer(self.network, key, value)
                self._checksums[key] = compute_checksum(value)


class MovedPolicy:
    """The copy of a policy that the stock constructor puts on another accelerator."""

    def __init__(self, original: nn.Module, copy: nn.Module) -> None:
        self._original, self._copy = BufferLog(original), BufferLog(copy)

    @contextmanager
    def synced(self) -> Iterator[None]:
        """Give the copy the present weights, and after the block take back the buffers that it has changed."""
        # Not by load_state_dict, which misses the copy's TensorDictParams.
        weights = TensorDict.from_module(self._original.network).data
        TensorDict.from_module(self._copy.network).data.update_(weights)
        sent_counts, _ = self._original.count_changes(), self._copy.find_changed()
        yield
        self._original.take(self._copy.find_changed(), sent_counts)


def list_buffers(network: nn.Module) -> Buffers:
    """Return the buffers themselves, those that are ``None`` too, but for any that has no values yet."""
    return {
        (path, name): value
        for path, module in network.named_modules()
        for name, value in torch_compat.get_buffers(module).items()
        if value is None or not (nn.parameter.is_lazy(value) or value.is_meta)
    }


def write_buffer(network: nn.Module, key: BufferKey, value: torch.Tensor | None) -> None:
    """Give a buffer a copy of ``value``, in place if it fits, since others may hold the buffer."""
    buffers = torch_compat.get_buffers(dict(network.named_modules())[key[0]])
    old = buffers[key[1]]
    if old is not None and value is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
        with torch.inference_mode(old.is_inference()):
            old.detach().copy_(value)
    else:
        device = find_device(network) if old is None else old.device
        buffers[key[1]] = None if value is None else value.to(device, copy=True)
