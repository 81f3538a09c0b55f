"""TensorDict's plain modules and sequences. For a small network, their TensorDicts cost more than its arithmetic."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from tensordict import nn as td_nn
from torch import nn
from torchrl import modules
from torchrl.envs.utils import exploration_type

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.core.transfer import is_on
from torchrl_devicekit.engine.arithmetic import Arithmetic
from torchrl_devicekit.engine.fast.policies.networks import build_function
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.policy import Step, build_fallback_step, build_steps, policy_fast_path

_VALUE_TYPES = frozenset({np.ndarray, torch.Tensor})
_OPERATORS = (modules.ActorCriticOperator, modules.ActorCriticWrapper, modules.ActorValueOperator)


@policy_fast_path(td_nn.TensorDictSequential, modules.SafeSequential, modules.QValueActor, *_OPERATORS)
def build_sequence(policy: td_nn.TensorDictSequential, placement: Placement) -> list[Step] | None:
    """Fast path for a sequence: the steps of its modules. Falls back unless each works in place."""
    parts = _list_parts(policy)
    return None if parts is None else [step for part in parts for step in build_steps(part, placement)]


@policy_fast_path(
    td_nn.ProbabilisticTensorDictSequential, modules.SafeProbabilisticTensorDictSequential, modules.ProbabilisticActor
)
def build_probabilistic_sequence(policy: td_nn.TensorDictSequential, placement: Placement) -> list[Step] | None:
    """Fast path for a probabilistic actor. If no exploration type is set, its body runs under its head's default."""
    parts = _list_parts(policy)
    if parts is None or not tensordict_compat.samples_anew(policy):
        return None
    if exploration_type() is not None or policy.return_composite:
        return [step for part in parts for step in build_steps(part, placement)]
    *body, head = parts
    if not isinstance(head, td_nn.ProbabilisticTensorDictModule):
        return None
    with (default := td_nn.set_interaction_type(head.default_interaction_type, thread_local=True)):
        steps = [replace(step, run=default(step.run)) for part in body for step in build_steps(part, placement)]
    return steps + build_steps(head, placement)


@policy_fast_path(td_nn.TensorDictModule, modules.SafeModule, modules.Actor, modules.ValueOperator)
def build_plain_module(module: td_nn.TensorDictModule, placement: Placement) -> list[Step] | None:
    """Fast path for ``TensorDictModule``: calls the network with its inputs."""
    if not tensordict_compat.only_passes_tensors(module):
        return None
    function = build_function(module.module, Arithmetic.of(placement))
    in_keys, out_keys = module.in_keys, module.out_keys
    size, dims, count = tuple(placement.batch_size), len(placement.batch_size), len(out_keys)
    device, on_host = placement.device or HOST, placement.on_host
    is_simple = count == 1 and on_host

    def run(data: Flat) -> None:
        inputs = [*map(data.get, in_keys)]
        if not _VALUE_TYPES.issuperset(map(type, inputs)):
            return build_fallback_step(module, placement)(data)
        result = placement.run(function, *inputs)
        if is_simple and type(value := as_value(result)) is np.ndarray and value.shape[:dims] == size:
            data[out_keys[0]] = value
            return None
        outputs = result if type(result) is tuple else (result,)
        for value in outputs:
            here = is_on(value, device) if type(value) is torch.Tensor else type(value) is np.ndarray and on_host
            if not here or len(outputs) != count or (dims and value.shape[:dims] != size):
                # TensorDict converts such a result, or says what is wrong with it.
                given = tuple(map(as_tensor, result)) if type(result) is tuple else as_tensor(result)
                writer = td_nn.TensorDictModule(lambda given=given: given, [], out_keys)
                return build_fallback_step(writer, placement)(data)
        return data.update(zip(out_keys, map(as_value, outputs), strict=False))

    return [Step(module, run, in_keys)]


def _list_parts(policy: td_nn.TensorDictSequential) -> list[Policy] | None:
    parts = list(policy.module.values() if isinstance(policy.module, nn.ModuleDict) else policy.module)
    in_place = all(getattr(part, "__dict__", {}).get("inplace") not in (False, "empty") for part in parts)
    return parts if in_place and tensordict_compat.only_runs_its_modules(policy) else None
