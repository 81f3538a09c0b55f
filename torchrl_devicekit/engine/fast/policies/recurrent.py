"""One step of ``LSTMModule`` and ``GRUModule``."""

from __future__ import annotations

import torch
from tensordict import unravel_key
from torch import nn
from torchrl.modules import GRU, LSTM, GRUModule, LSTMModule

from torchrl_devicekit.compat import torch_compat
from torchrl_devicekit.core.flat import Flat, as_value
from torchrl_devicekit.engine.arithmetic import Arithmetic, Operand
from torchrl_devicekit.engine.fast.policies.networks import build_linear
from torchrl_devicekit.engine.policy import KeyedFormula, formula_fast_path


@formula_fast_path(LSTMModule, GRUModule)
def build_recurrent(module: LSTMModule | GRUModule, arithmetic: Arithmetic) -> KeyedFormula | None:
    """Fast path for a recurrent module of one direction, without a projection or dropout."""
    network, cell, count = (module.lstm, _step_lstm, 2) if type(module) is LSTMModule else (module.gru, _step_gru, 1)
    if type(network) not in (nn.LSTM, nn.GRU, LSTM, GRU) or not torch_compat.only_calls_forward(network):
        return None
    if module.recurrent_mode or network.bidirectional or network.proj_size or (network.dropout and network.training):
        return None
    xp, placement = arithmetic.xp, arithmetic.placement
    layers = [
        [build_linear(weights[index], weights[index + 2] if network.bias else None, arithmetic) for index in (0, 1)]
        for weights in network.all_weights
    ]
    batch_shape, out_keys = tuple(placement.batch_size), [unravel_key(key) for key in module.out_keys]
    shape = (*batch_shape, len(layers), network.hidden_size)

    def formula(x: Operand, is_init: Operand, *states: Operand) -> Flat | None:
        if not arithmetic.is_float32(x) or x.shape[:-1] != batch_shape or type(is_init) is not arithmetic.kind:
            return None
        if all(state is None for state in states):
            states = (placement.full(shape, 0, torch.float32),) * count
        if is_init.shape != (*batch_shape, 1) or not all(arithmetic.is_float32(s) and s.shape == shape for s in states):
            return None
        if not arithmetic.on_host or is_init.any():
            states = tuple(xp.where(is_init[..., None], 0, state) for state in states)
        following = []
        for index, (from_input, from_hidden) in enumerate(layers):
            own = [state[..., index, :] for state in states]
            following.append(cell(arithmetic, as_value(from_input(x)), as_value(from_hidden(own[0])), own[-1]))
            x = following[-1][0]
        by_state = zip(*following, strict=True)
        stacked = [part[0][..., None, :] if len(part) == 1 else xp.stack(part, -2) for part in by_state]
        return dict(zip(out_keys, (x + 0, *stacked), strict=True))

    value_key, *state_keys = map(unravel_key, module.in_keys[: 1 + count])
    return [value_key, "is_init", *state_keys], formula


def _step_lstm(
    arithmetic: Arithmetic, from_input: Operand, from_hidden: Operand, memory: Operand
) -> tuple[Operand, ...]:
    sums, tanh, size = from_input + from_hidden, arithmetic.xp.tanh, memory.shape[-1]
    gates = arithmetic.sigmoid(sums)
    memory = gates[..., size : 2 * size] * memory + gates[..., :size] * tanh(sums[..., 2 * size : 3 * size])
    return gates[..., 3 * size :] * tanh(memory), memory


def _step_gru(
    arithmetic: Arithmetic, from_input: Operand, from_hidden: Operand, hidden: Operand
) -> tuple[Operand, ...]:
    size = hidden.shape[-1]
    gates = arithmetic.sigmoid(from_input[..., : 2 * size] + from_hidden[..., : 2 * size])
    candidate = arithmetic.xp.tanh(from_input[..., 2 * size :] + gates[..., :size] * from_hidden[..., 2 * size :])
    return (candidate + gates[..., size:] * (hidden - candidate),)
