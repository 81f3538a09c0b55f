"""Calls a policy's networks with no TensorDict around them, where that is certain to give the same result.

For a small MLP, building a TensorDict and passing through each layer's ``__call__`` takes longer than its arithmetic.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential, skip_existing
from torch import nn
from torchrl.modules import Actor, SafeModule, SafeSequential

from torchrl_devicekit import upstream
from torchrl_devicekit.dtypes import Key
from torchrl_devicekit.flat import Flat, as_path, flatten, nest


class DirectPolicy:
    """A chain of plain ``TensorDictModule``s as a function over flat dicts. It holds their weights of the moment."""

    def __init__(self, modules: list[TensorDictModule], batch_size: torch.Size, device: torch.device) -> None:
        self._batch_size, self._device = batch_size, device
        self._steps = [(module, _function(module.module), module.in_keys, module.out_keys) for module in modules]
        #: The top-level names of all that it reads or writes.
        self.names = {as_path(key)[0] for module in modules for key in (*module.in_keys, *module.out_keys)}
        #: What it writes at every call without reading it first, and so need not be given.
        self.renewed: set[Key] = set()
        read: set[str] = set()
        for module in modules:
            read.update(as_path(key)[0] for key in module.in_keys)
            self.renewed.update(key for key in module.out_keys if as_path(key)[0] not in read)

    @classmethod
    def of(cls, policy: Any, batch_size: torch.Size, device: torch.device) -> DirectPolicy | None:
        """The direct form of ``policy``, or ``None`` if any part of it does more than pass tensors by key."""
        modules = list(_chain(policy))
        plain = not skip_existing() and all(map(_is_plain, modules))
        return cls(modules, batch_size, device) if plain else None

    def __call__(self, row: Flat) -> Flat:
        """``row`` with the policy's outputs."""
        for module, function, in_keys, out_keys in self._steps:
            inputs = [value for key in in_keys if isinstance(value := row.get(key), torch.Tensor)]
            if len(inputs) < len(in_keys):
                row = self._by_tensordict(module, row)
                continue
            result = function(*inputs)
            outputs = result if type(result) is tuple else (result,)
            if len(outputs) == len(out_keys) and all(map(self._fits, outputs)):
                row.update(zip(out_keys, outputs, strict=False))
            else:  # TensorDict converts such a result, or says what is wrong with it.
                row = self._by_tensordict(TensorDictModule(lambda result=result: result, [], out_keys), row)
        return row

    def _fits(self, value: Any) -> bool:
        size = self._batch_size
        return (
            type(value) is torch.Tensor
            and value.device == self._device
            and (not size or value.shape[: len(size)] == size)
        )

    def _by_tensordict(self, module: TensorDictModule, row: Flat) -> Flat:
        return flatten(module(nest(row, self._batch_size, self._device)))


def _chain(policy: Any) -> Iterator[Any]:
    if type(policy) in (TensorDictSequential, SafeSequential) and upstream.only_runs_its_modules(policy):
        for module in policy.module.values() if isinstance(policy.module, nn.ModuleDict) else policy.module:
            yield from _chain(module)
    else:
        yield policy


def _is_plain(module: Any) -> bool:
    return type(module) in (TensorDictModule, SafeModule, Actor) and upstream.only_passes_tensors(module)


def _function(network: Any) -> Callable[..., Any]:
    if type(network) is not nn.Sequential or not upstream.only_calls_forward(network):
        return network
    layers = [_layer(layer) for layer in network]

    def forward(value: Any) -> Any:
        for layer in layers:
            value = layer(value)
        return value

    return forward


def _layer(layer: nn.Module) -> Callable[..., Any]:
    if not upstream.only_calls_forward(layer):
        return layer
    if type(layer) is nn.Linear:
        return functools.partial(nn.functional.linear, weight=layer.weight, bias=layer.bias)
    return _function(layer) if type(layer) is nn.Sequential else layer.forward
