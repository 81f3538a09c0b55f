"""Where the policy and the device-side transforms run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchrl.envs import EnvBase

from torchrl_devicekit.collect import env_parts
from torchrl_devicekit.collect.host.loan import device_leaves
from torchrl_devicekit.collect.workers import graph
from torchrl_devicekit.core.devices import is_host
from torchrl_devicekit.errors import DeviceKitError

# A step on the device costs about 250 µs in waits alone. A CPU core reads about a million weights in that time, or
# multiplies about ten million; and lending host copies costs about as much as eight such steps.
MAX_PARAMETERS = 1_000_000
MAX_PARAMETERS_TIMES_ENVS = 10_000_000
MIN_STEPS = 8


@dataclass
class Choice:
    """``act_on`` is ``"cpu"`` or ``"device"``."""

    act_on: str
    reason: str
    #: Whether the policy, and the env's device side, are brought to the host for each batch.
    lends_policy: bool = False
    lends_env: bool = False


def choose(asked: str, env: EnvBase, policy: Any, steps: int) -> Choice:
    """The choice for batches of ``steps`` steps. The ``policy`` ``None`` acts at random."""
    home = device_of(policy)
    if is_host(env.device) and is_host(home):
        return Choice("cpu", "the env is on the CPU")
    obstacle = None if is_host(env.device) else _obstacle(env)
    lends_env = not is_host(env.device) and obstacle is None
    transforms = _unknown_transforms(env) if lends_env else []
    if home is not None and is_host(home):
        if asked == "device":
            raise DeviceKitError(
                f"act_on='device', but the policy is on cpu; expected it on {env.device}. "
                "Call policy.to(env.device), or pass act_on='cpu'."
            )
        lends_env = lends_env and (asked == "cpu" or not _is_large(_size(transforms, env), env))
        return Choice("cpu", "the policy is on the CPU", False, lends_env)
    if asked != "auto":
        return Choice(asked, "as asked", asked == "cpu", asked == "cpu" and lends_env)
    if obstacle:
        return Choice("device", obstacle)
    size = _size([policy, *transforms], env)
    figures = f"{size:,} parameters, {env.batch_size.numel()} envs, {steps} steps a batch"
    if _is_large(size, env) or steps < MIN_STEPS:
        return Choice("device", figures)
    if not isinstance(policy, nn.Module | None):
        return Choice("device", "the size of a plain function is unknown")
    return Choice("cpu", figures, True, lends_env)


def device_of(policy: Any) -> torch.device | None:
    """Where a module's weights are; on the host only if all are. ``None`` if it has none."""
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, nn.Module) else []
    devices = [tensor.device for tensor in tensors if not tensor.is_meta]
    return next((device for device in devices if not is_host(device)), devices[0] if devices else None)


def _obstacle(env: EnvBase) -> str | None:
    core = env_parts.core_of(env)
    if core is None:
        return "the env was not made by make_env"
    if not is_host(core.base_env.device):
        return f"the simulator runs on {core.base_env.device}"
    if core.stepper is None and core.sides()[1]:
        return "TorchRL steps this env, and it has transforms on the device side"
    stepping = [type(transform).__name__ for transform in core.sides()[1] if _steps_and_names_a_device(transform)]
    return f"{stepping[0]} steps the simulator and names a device" if stepping else None


def _steps_and_names_a_device(transform: Any) -> bool:
    """Trying such a transform on the host could cost a step, which cannot be undone."""
    functions = graph.methods(transform)
    names = {name for function in functions for name in function.__code__.co_names}
    if "parent" not in names or names.isdisjoint(("step", "_step", "rand_step", "reset", "_reset")):
        return False
    slots = [("", value) for function in functions for value in function.__code__.co_consts]
    slots += [slot for function in functions for slot in graph.slots(function).items()]
    return "cuda" in names or any(device_leaves(*slot) for slot in slots)


def _unknown_transforms(env: EnvBase) -> list[Any]:
    adapted = env_parts.Steppers().of(env).adapted
    return [transform for transform in env_parts.sides(env)[1] if any(transform is part for part in adapted)]


def _size(parts: list[Any], env: EnvBase) -> int:
    """All that would be copied for each batch, parameter or not."""
    skipped = set(map(id, env_parts.sides(env)[0]))
    slots = [slot for _, content in graph.walk(parts, skipped) for slot in content.items()]
    tensors = {id(leaf): leaf for slot in slots for leaf in device_leaves(*slot) if isinstance(leaf, torch.Tensor)}
    return sum(tensor.numel() for tensor in tensors.values())


def _is_large(size: int, env: EnvBase) -> bool:
    return size > MAX_PARAMETERS or size * env.batch_size.numel() > MAX_PARAMETERS_TIMES_ENVS
