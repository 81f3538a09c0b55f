"""Networks as plain functions. A small layer on the host runs in NumPy, on a view of its own weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor
from tensordict.nn.utils import biased_softplus
from torch import nn
from torchrl.modules import MLP, ConvNet, MultiAgentMLP

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.arrays import FLOAT32, Array
from torchrl_devicekit.core.flat import as_tensor, as_value
from torchrl_devicekit.engine.arithmetic import Arithmetic, Operand
from torchrl_devicekit.engine.registry import F, register

#: Takes and gives arrays or tensors.
Function = Callable[..., Operand]
FastPath = Callable[[Any, Arithmetic | None], Function | None]

# Beyond this many multiplications NumPy's BLAS starts threads, which fight with torch's.
_SMALL = 1 << 18
_FAST_PATHS: dict[type, FastPath] = {}
_ACTIVATIONS: dict[type, Callable[[Any, Array], Array]] = {
    nn.Identity: lambda layer, x: x,
    nn.Tanh: lambda layer, x: np.tanh(x),
    nn.ReLU: lambda layer, x: np.maximum(x, 0),
    nn.LeakyReLU: lambda layer, x: np.where(x > 0, x, x * layer.negative_slope),
    nn.ELU: lambda layer, x: np.where(x > 0, x, layer.alpha * np.expm1(np.minimum(x, 0))),
    nn.Sigmoid: lambda layer, x: np.exp(-np.logaddexp(0, -x)),
    nn.SiLU: lambda layer, x: x * np.exp(-np.logaddexp(0, -x)),
}


def network_fast_path(*kinds: type) -> Callable[[F], F]:
    """Make a function the fast path of networks of exactly these types. It returns ``None`` for options it lacks."""
    return register(_FAST_PATHS, kinds)


def build_function(network: Function, arithmetic: Arithmetic | None) -> Function:
    """Return a network's fast path, or else a plain call of it. Without ``arithmetic``, torch does all the work."""
    if not isinstance(network, nn.Module) or not torch_compat.only_calls_forward(network):
        return _wrap_torch(network)
    fast_path = _FAST_PATHS.get(type(network))
    return (fast_path and fast_path(network, arithmetic)) or _wrap_torch(network)


def build_linear(weight: torch.Tensor, bias: torch.Tensor | None, arithmetic: Arithmetic | None) -> Function:
    """Return ``nn.functional.linear`` with these weights. Small inputs on the host are multiplied in NumPy."""

    def large(x: Operand) -> Operand:
        return nn.functional.linear(as_tensor(x), weight, bias)

    if arithmetic is None or not arithmetic.on_host or weight.ndim != 2:
        return large
    matrix, offset = arithmetic.constant(weight), 0 if bias is None else arithmetic.constant(bias)
    if matrix is None or offset is None:
        return large
    matrix, width, most = matrix.T, matrix.shape[1:], _SMALL // max(len(matrix), 1)

    def small(x: Operand) -> Operand:
        if type(x) is not np.ndarray or x.dtype != FLOAT32 or x.shape[-1:] != width or x.size > most:
            return large(x)
        result = x.dot(matrix) if x.ndim < 3 else x @ matrix
        result += offset
        return result

    return small


@network_fast_path(nn.Linear)
def build_linear_layer(layer: nn.Linear, arithmetic: Arithmetic | None) -> Function:
    return build_linear(layer.weight, layer.bias, arithmetic)


@network_fast_path(*_ACTIVATIONS)
def build_activation(layer: nn.Module, arithmetic: Arithmetic | None) -> Function | None:
    formula, in_place = _ACTIVATIONS[type(layer)], vars(layer).get("inplace")

    def activate(x: Operand) -> Operand:
        if type(x) is not np.ndarray or x.dtype != FLOAT32 or not x.ndim:
            return layer.forward(as_tensor(x))
        if in_place:
            x[...] = formula(layer, x)
        return x if in_place else formula(layer, x)

    return None if arithmetic is None else activate


@network_fast_path(nn.Sequential)
def build_sequential(network: nn.Sequential, arithmetic: Arithmetic | None) -> Function:
    return _compose([build_function(layer, arithmetic) for layer in network])


@network_fast_path(MLP)
def build_mlp(network: MLP, arithmetic: Arithmetic | None) -> Function:
    layers = build_sequential(network, arithmetic)
    shape = tuple(network.out_features) if isinstance(network.out_features, Sequence) else None

    def forward(x: Operand, *others: Operand) -> Operand:
        y = layers(_concatenate(x, *others) if others else x)
        return y if shape is None else y.reshape(*y.shape[:-1], *shape)

    return forward


@network_fast_path(ConvNet)
def build_conv_net(network: ConvNet, arithmetic: Arithmetic | None) -> Function:
    layers = build_sequential(network, arithmetic)

    def forward(x: Operand) -> Operand:
        if x.ndim < 5:
            return layers(x)
        y = layers(x.reshape(-1, *x.shape[-3:]))
        return y.reshape(*x.shape[:-3], *y.shape[1:])

    return forward


@network_fast_path(MultiAgentMLP)
def build_multi_agent_mlp(network: MultiAgentMLP, arithmetic: Arithmetic | None) -> Function | None:
    """Its template has the layers, and its ``params`` the weights, stacked by agent unless they are shared."""
    template, stacked = torchrl_compat.get_template(network), not network.share_params
    kinds = (nn.Linear, *_ACTIVATIONS)
    plain = all(torch_compat.only_calls_forward(layer) and type(layer) in kinds for layer in template)
    if not plain or not torch_compat.only_calls_forward(template) or network.agent_dim != -2:
        return None

    def layer(name: str, module: nn.Module) -> Function:
        if type(module) is not nn.Linear:
            return build_function(module, arithmetic)
        weight, bias = network.params.get((name, "weight")), network.params.get((name, "bias"), None)
        return _build_stacked_linear(weight, bias, arithmetic) if stacked else build_linear(weight, bias, arithmetic)

    layers = _compose([layer(str(index), module) for index, module in enumerate(template)])

    def forward(*inputs: Operand) -> Operand:
        x = _concatenate(*inputs)
        if x.ndim < 2 or x.shape[-2] != network.n_agents:
            return network(*map(as_tensor, inputs))
        y = layers(x.reshape(*x.shape[:-2], 1, -1) if network.centralized else x)
        return y if y.shape[-2] == network.n_agents else as_tensor(y).expand(*x.shape[:-1], -1).contiguous()

    return forward


@network_fast_path(NormalParamExtractor)
def build_normal_parameters(layer: NormalParamExtractor, arithmetic: Arithmetic | None) -> Function | None:
    mapping = layer.scale_mapping
    if arithmetic is None or type(mapping) is not biased_softplus or not torch_compat.only_calls_forward(mapping):
        return None
    bias, floor, least = float(mapping.bias), mapping.min_val, layer.scale_lb

    def split(x: Operand, *others: Operand) -> Operand:
        if others or type(x) is not np.ndarray or x.dtype != FLOAT32 or not x.ndim or x.shape[-1] % 2:
            return layer.forward(as_tensor(x), *map(as_tensor, others))
        half = x.shape[-1] // 2
        scale = np.logaddexp(x[..., half:] + bias, 0) + floor
        return x[..., :half], scale if floor >= least else np.maximum(scale, least)

    return split


@network_fast_path(AddStateIndependentNormalScale)
def build_fixed_scale(layer: AddStateIndependentNormalScale, arithmetic: Arithmetic | None) -> Function | None:
    weights = None if arithmetic is None else arithmetic.constant(layer.state_independent_scale)
    key, scale = None, None

    def add_scale(loc: Operand, *others: Operand) -> Operand:
        nonlocal key, scale
        if others or type(loc) is not np.ndarray or type(weights) is not np.ndarray:
            return layer.forward(as_tensor(loc), *map(as_tensor, others))
        if key != (now := (loc.shape, weights.tobytes())):
            key, scale = now, as_value(layer.forward(as_tensor(loc))[1])
        return loc, scale.copy() if type(scale) is np.ndarray else scale

    return None if arithmetic is None else add_scale


def _build_stacked_linear(weight: torch.Tensor, bias: torch.Tensor | None, arithmetic: Arithmetic | None) -> Function:
    tensors: tuple[Operand, Operand] = weight.mT, 0 if bias is None else bias
    arrays = [arithmetic.constant(part) for part in tensors] if arithmetic and arithmetic.on_host else [None]

    def apply(x: Operand) -> Operand:
        small = type(x) is np.ndarray and x.dtype == FLOAT32 and all(part is not None for part in arrays)
        x, (matrix, offset) = (x, arrays) if small and x.size * weight.shape[1] <= _SMALL else (as_tensor(x), tensors)
        return (x[..., None, :] @ matrix)[..., 0, :] + offset

    return apply


def _compose(layers: Sequence[Function]) -> Function:
    def forward(value: Operand) -> Operand:
        for layer in layers:
            value = layer(value)
        return value

    return forward


def _concatenate(*inputs: Operand) -> Operand:
    return inputs[0] if len(inputs) == 1 else as_value(torch.cat([as_tensor(value) for value in inputs], -1))


def _wrap_torch(function: Function) -> Function:
    def to_tensors(value: Operand) -> Operand:
        if type(value) is np.ndarray:
            return torch.from_numpy(value)
        return tuple(map(as_tensor, value)) if type(value) is tuple else value

    return lambda *inputs: function(*map(to_tensors, inputs))
