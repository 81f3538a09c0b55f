"""The user's policy, as a function that a check can run on the device without changing it."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from torchrl_devicekit.check.observe.crash import runs_the_policy
from torchrl_devicekit.check.observe.definitions import definition
from torchrl_devicekit.check.observe.events import Emit, PolicyBuilt
from torchrl_devicekit.check.observe.structure import state_of
from torchrl_devicekit.check.report import ReportBuilder
from torchrl_devicekit.check.runner.isolation import Target
from torchrl_devicekit.check.runner.subject import BadCall
from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.devices import is_host
from torchrl_devicekit.errors import DeviceKitError


class PolicyCaller:
    """Runs a policy on ``device`` for an env that may be on the host, or samples actions if there is no policy."""

    def __init__(self, env: EnvBase, device: torch.device, policy: Any = None) -> None:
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

    @runs_the_policy
    def run_policy(self, tensordict: TensorDictBase) -> Any:
        """A frame of its own, by which a crash is known to be the policy's."""
        return self.policy(tensordict)  # type: ignore[misc]


def require_policy(policy: Any) -> None:
    """Raise if ``policy`` can be neither a policy nor a function that builds one."""
    if policy is not None and not callable(policy):
        raise DeviceKitError(
            f"policy is {policy!r:.60}, expected a module, a function of a tensordict or of an observation, "
            "or a function without arguments that returns one of those."
        )


@runs_the_policy
def prepare(report: ReportBuilder, emit: Emit, policy: Any, target: Target, env: EnvBase) -> Any:
    """The policy on the device: a module is copied and moved."""
    built = builds_policy(policy)
    report.policy_home = policy_definition(policy)
    if built:
        policy = policy()
        report.policy_home = policy_definition(policy) or report.policy_home
        if not callable(policy):
            raise BadCall(
                DeviceKitError(f"The policy function returned {policy!r:.60}, expected a module or a function.")
            )
    module = policy if isinstance(policy, nn.Module) else getattr(policy, "__self__", None)
    if not isinstance(module, nn.Module):
        return policy
    emit(PolicyBuilt(module, env, target.device, placeable=built or target.in_reach))
    policy = policy if built else _copied(policy, module)
    (policy if isinstance(policy, nn.Module) else policy.__self__).to(target.device)
    return policy


def builds_policy(policy: Any) -> bool:
    """Whether ``policy`` is a class, or a function that could not be given an observation."""
    if policy is None or isinstance(policy, (nn.Module, type)):
        return isinstance(policy, type)
    try:
        inspect.signature(policy).bind(None)
    except TypeError:
        return all(p.default is not p.empty for p in inspect.signature(policy).parameters.values())
    except ValueError:
        pass
    return False


def policy_definition(policy: Any) -> str | None:
    """The first ``forward`` or function in a policy that is the user's."""
    parts = policy.modules() if isinstance(policy, nn.Module) else [policy]
    return next(filter(None, (definition(part, ("forward", "__call__")) for part in parts)), None)


def _copied(policy: Any, module: nn.Module) -> Any:
    # A module that has run may hold results with a graph, which deepcopy refuses.
    memo = {id(tensor): tensor.detach().clone() for _, tensor, _ in state_of(module) if not tensor.is_leaf}
    return copy.deepcopy(policy, memo)
