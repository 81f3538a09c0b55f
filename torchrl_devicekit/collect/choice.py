"""Where the policy acts."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase

from torchrl_devicekit.collect import twin
from torchrl_devicekit.collect.host_copy import HostCopy, lives_on_host, tensors_of
from torchrl_devicekit.devices import HOST, host_default, is_host
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.transfer import move_tensordict, tensor_leaves

# A step on the device costs about 250 µs in waits alone. A CPU core reads about a million weights in that time, or
# multiplies about ten million; and copying a policy costs about as much as eight such steps.
MAX_PARAMETERS = 1_000_000
MAX_PARAMETERS_TIMES_ENVS = 10_000_000
MIN_STEPS = 8


def choose(act_on: str, env: EnvBase, policy: Any, steps: int, sample: TensorDictBase) -> tuple[str, str]:
    """``"cpu"`` or ``"device"``, and why, for batches of ``steps`` steps that start from an input like ``sample``."""
    if is_host(env.device):
        return "cpu", "the env is on the CPU"
    if lives_on_host(policy):
        if act_on == "device":
            raise DeviceKitError(
                f"act_on='device', but the policy is on cpu; expected it on {env.device}. "
                "Call policy.to(env.device), or pass act_on='cpu'."
            )
        return "cpu", "the policy is on the CPU"
    if act_on == "device":
        return "device", "as asked"
    if act_on == "cpu":
        if failure := _try_on_host(policy, sample):
            raise DeviceKitError(
                f"act_on='cpu', but a host copy of the policy does not work: {failure}. Make it a module that follows "
                "the device of its inputs, or pass act_on='device'."
            )
        return "cpu", "as asked"
    if reason := twin.obstacle(env):
        return "device", reason
    size, envs = sum(tensor.numel() for tensor in tensors_of(policy)), env.batch_size.numel()
    figures = f"{size:,} parameters, {envs} envs, {steps} steps a batch"
    if size > MAX_PARAMETERS or size * envs > MAX_PARAMETERS_TIMES_ENVS or steps < MIN_STEPS:
        return "device", figures
    if not isinstance(policy, nn.Module | None):
        return "device", "the size of a plain function is unknown"
    failure = _try_on_host(policy, sample)
    return ("device", f"a host copy of the policy does not work: {failure}") if failure else ("cpu", figures)


def _try_on_host(policy: Any, sample: TensorDictBase) -> str | None:
    """What goes wrong when a host copy acts once. Only running it shows a device that its code names."""
    if policy is None:
        return None
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), host_default():
            given = move_tensordict(sample, HOST).clone().clear_device_()
            result = HostCopy(policy).value(given)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    strays = [(key, tensor) for key, tensor in tensor_leaves(given if result is None else result) if not tensor.is_cpu]
    return f"it puts {strays[0][0]!r} on {strays[0][1].device}" if strays else None
