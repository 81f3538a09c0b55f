"""TensorDict's plain modules and sequences. For a small network, their TensorDicts cost more than its arithmetic."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    set_interaction_type,
)
from torch import nn
from torchrl import modules
from torchrl.envs.utils import exploration_type

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.engine.arithmetic import Arithmetic
from torchrl_devicekit.engine.fast.policies.networks import function_of
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.policy import Step, adapter, policy_fast_path, steps_for

_OPERATORS = (modules.ActorCriticOperator, modules.ActorCriticWrapper, modules.ActorValueOperator)


@policy_fast_path(TensorDictSequential, modules.SafeSequential, modules.QValueActor, *_OPERATORS)
def sequence(policy: TensorDictSequential, placement: Placement) -> list[Step] | None:
    """The steps of its modules, if each works on the tensordict that it is given."""
    parts = _parts(policy)
    return None if parts is None else [step for part in parts for step in steps_for(part, placement)]


@policy_fast_path(
    ProbabilisticTensorDictSequential, modules.SafeProbabilisticTensorDictSequential, modules.ProbabilisticActor
)
def probabilistic_sequence(policy: ProbabilisticTensorDictSequential, placement: Placement) -> list[Step] | None:
    """Where no exploration type is set, the modules before its head run under the head's default."""
    parts = _parts(policy)
    if parts is None or not tensordict_compat.samples_anew(policy):
        return None
    if exploration_type() is not None or policy.return_composite:
        return [step for part in parts for step in steps_for(part, placement)]
    *body, head = parts
    if not isinstance(head, ProbabilisticTensorDictModule):
        return None
    with (default := set_interaction_type(head.default_interaction_type)):
        steps = [replace(step, run=default(step.run)) for part in body for step in steps_for(part, placement)]
    return steps + steps_for(head, placement)


@policy_fast_path(TensorDictModule, modules.SafeModule, modules.Actor, modules.ValueOperator)
def plain_module(module: TensorDictModule, placement: Placement) -> list[Step] | None:
    """Calls the network with its inputs."""
    if not tensordict_compat.only_passes_tensors(module):
        return None
    function, in_keys, out_keys = function_of(module.module, Arithmetic.of(placement)), module.in_keys, module.out_keys
    size, dims, count = tuple(placement.batch_size), len(placement.batch_size), len(out_keys)

    def run(row: Flat) -> None:
        inputs = [value for key in in_keys if type(value := row.get(key)) in (np.ndarray, torch.Tensor)]
        if len(inputs) < len(in_keys):
            return adapter(module, placement)(row)
        result = placement.run(function, *inputs)
        outputs = result if type(result) is tuple else (result,)
        for value in outputs:
            if type(value) is np.ndarray:
                here = placement.on_host
            else:
                here = type(value) is torch.Tensor and (
                    value.is_cpu if placement.on_host else value.device == placement.device
                )
            if not here or len(outputs) != count or (dims and value.shape[:dims] != size):
                # TensorDict converts such a result, or says what is wrong with it.
                given = tuple(map(as_tensor, result)) if type(result) is tuple else as_tensor(result)
                return adapter(TensorDictModule(lambda given=given: given, [], out_keys), placement)(row)
        return row.update(zip(out_keys, map(as_value, outputs), strict=False))

    return [Step(module, run, in_keys)]


def _parts(policy: TensorDictSequential) -> list[Any] | None:
    parts = list(policy.module.values() if isinstance(policy.module, nn.ModuleDict) else policy.module)
    in_place = all(getattr(part, "__dict__", {}).get("inplace") not in (False, "empty") for part in parts)
    return parts if in_place and tensordict_compat.only_runs_its_modules(policy) else None
