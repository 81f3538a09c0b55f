"""The user's policy, as a function that a check can run on the device without changing it."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from torchrl_devicekit.check.observe.crash import mark_as_policy
from torchrl_devicekit.check.observe.definitions import locate_definition
from torchrl_devicekit.check.observe.events import Emit, PolicyBuilt
from torchrl_devicekit.check.observe.structure import iter_state
from torchrl_devicekit.check.report import ReportBuilder
from torchrl_devicekit.check.runner.isolation import Target
from torchrl_devicekit.check.runner.subject import BadCall
from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.devices import is_host
from torchrl_devicekit.errors import DeviceKitError

#: A module, a function of a tensordict or an observation, or a function without arguments that returns one of those.
GivenPolicy = Callable[..., Any]


class PolicyCaller:
    """Runs a policy on ``device`` for an env that may be on the host, or samples actions if there is no policy."""

    def __init__(self, env: EnvBase, device: torch.device, policy: GivenPolicy | None = None) -> None:
        self.env, self.device, self.sampled = env, device, policy is None
        self.policy = None if policy is None else torchrl_compat.as_policy(policy, env, False)

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.policy is None:
            return self.env.rand_action(tensordict)
        moves = is_host(self.env.device) and not is_host(self.device)
        given = tensordict.to(self.device) if moves else tensordict
        result = self.run_policy(given)
        if not isinstance(result, TensorDictBase):
            result = given if result is None else given.set(self.env.action_key, result)
        return tensordict.update(result.to("cpu") if moves else result) if result is not tensordict else result

    @mark_as_policy
    def run_policy(self, tensordict: TensorDictBase) -> object:
        """Call the policy. A crash is blamed on the policy if this method is in its traceback."""
        return self.policy(tensordict)  # type: ignore[misc]


@mark_as_policy
def place_policy(report: ReportBuilder, emit: Emit, policy: Any, target: Target, env: EnvBase) -> GivenPolicy | None:
    """Return the policy on the device. A builder is called, and a module that the user passed is copied first."""
    built = builds_policy(policy)
    report.policy_location = locate_policy(policy)
    if built:
        policy = policy()
        report.policy_location = locate_policy(policy) or report.policy_location
        if not callable(policy):
            message = f"The policy function returned {policy!r:.60}, expected a module or a function."
            raise BadCall(DeviceKitError(message))
    module = policy if isinstance(policy, nn.Module) else getattr(policy, "__self__", None)
    if not isinstance(module, nn.Module):
        return policy
    emit(PolicyBuilt(module, env, target.device, placeable=built or target.existed_before))
    policy = policy if built else _copy(policy, module)
    (policy if isinstance(policy, nn.Module) else policy.__self__).to(target.device)
    return policy


def builds_policy(policy: GivenPolicy | None) -> bool:
    """Whether ``policy`` builds the policy: it is a class, or a function that takes no argument."""
    if policy is None or isinstance(policy, (nn.Module, type)):
        return isinstance(policy, type)
    try:
        inspect.signature(policy).bind(None)
    except TypeError:
        return all(p.default is not p.empty for p in inspect.signature(policy).parameters.values())
    except ValueError:
        pass
    return False


def locate_policy(policy: object) -> str | None:
    """Return the ``file:line`` of the first ``forward`` or function in a policy that the user wrote."""
    parts = policy.modules() if isinstance(policy, nn.Module) else [policy]
    return next(filter(None, (locate_definition(part, ("forward", "__call__")) for part in parts)), None)


def _copy(policy: GivenPolicy, module: nn.Module) -> GivenPolicy:
    # A module that has run may hold results with a graph, which deepcopy refuses.
    memo = {id(tensor): tensor.detach().clone() for _, tensor, _ in iter_state(module) if not tensor.is_leaf}
    return copy.deepcopy(policy, memo)
