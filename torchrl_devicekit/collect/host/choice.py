"""Where the policy and the device-side transforms run."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import nn
from torchrl.data import TensorSpec
from torchrl.envs import ActionMask, EnvBase
from torchrl.modules import RandomPolicy

from torchrl_devicekit.collect.host.cpu_copy import CpuCopy
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.devices import is_host
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.engine import Stepper
from torchrl_devicekit.env import wrapped
from torchrl_devicekit.errors import DeviceKitError

ActOn = Literal["auto", "cpu", "device"]

# A step on the device costs about 250 µs in waits alone. A CPU core reads about a million weights in that time, or
# multiplies about ten million. Bringing the CPU copy up to date costs about as much as eight such steps.
MAX_PARAMETERS = 1_000_000
MAX_MULTIPLICATIONS = 10_000_000
MIN_STEPS = 8


@dataclass(frozen=True)
class Choice:
    """Where the policy acts, and why."""

    act_on: Literal["cpu", "device"]
    reason: str
    #: Whether the CPU copy acts in place of the policy, and in place of the env's device side.
    copies_policy: bool = False
    copies_env: bool = False


def choose(asked: ActOn, env: EnvBase, policy: Policy | None, steps: int) -> Choice:
    """Choose by devices and sizes, for batches of ``steps`` steps. The policy ``None`` acts at random."""
    home = find_device(policy)
    if is_host(env.device) and is_host(home):
        return Choice("cpu", "the env is on the CPU")
    obstacle = None if is_host(env.device) else _find_obstacle(env)
    copies_env = not is_host(env.device) and obstacle is None
    if home is not None and is_host(home):
        if asked == "device":
            raise DeviceKitError(
                f"act_on='device', but the policy is on cpu; expected it on {env.device}. "
                "Call policy.to(env.device), or pass act_on='cpu'."
            )
        if copies_env and _reads_masks_on_device(policy, env):
            return Choice("cpu", "the policy is on the CPU, and its spec takes the env's masks on the device")
        choice = Choice("cpu", "the policy is on the CPU", copies_env=copies_env)
        is_large = asked == "auto" and _is_large(make_copy(choice, env, policy).count_numbers(), env)
        return replace(choice, copies_env=copies_env and not is_large)
    if asked == "device":
        return Choice("device", "as asked")
    choice = Choice("cpu", "as asked", copies_policy=True, copies_env=copies_env)
    if asked == "cpu":
        return choice
    if obstacle:
        return Choice("device", obstacle)
    if not isinstance(policy, nn.Module | RandomPolicy | None):
        return Choice("device", "the size of a plain function is unknown")
    size = make_copy(choice, env, policy).count_numbers()
    figures = f"{size:,} parameters, {env.batch_size.numel()} envs, {steps} steps a batch"
    return Choice("device", figures) if _is_large(size, env) or steps < MIN_STEPS else replace(choice, reason=figures)


def make_copy(choice: Choice, env: EnvBase, policy: Policy | None) -> CpuCopy:
    """Return a CPU copy of the parts that ``choice`` names. It has downloaded nothing yet."""
    layers, (host_side, device_side) = list_layers(env), wrapped.list_sides(env)
    specs = [spec for layer in layers for spec in (layer.input_spec, layer.output_spec)]  # The envs now cache them.
    if choice.copies_env:
        roots: list[object] = [*wrapped.list_outer_layers(env)]
        # ActionMask writes to the action spec of the env that holds it, and a twin policy reads the twin env's.
        shared = [*layers[len(roots) :], *(part for part in host_side if not isinstance(part, ActionMask))]
    else:
        roots, shared = [], [*layers, *host_side, *device_side]
        shared += [part for spec in specs for part in spec.values(True) if part is not None]
    if isinstance(policy, nn.Module) and not choice.copies_policy:
        shared += policy.modules()  # The original acts, so a transform that holds it must change the original.
    device = (find_device(policy) if choice.copies_policy else None) or env.device
    return CpuCopy([*roots, policy] if choice.copies_policy else roots, shared, device)


def find_device(policy: object) -> torch.device | None:
    """Return where a module's weights are, or ``None`` if it has none. They are on the host only if all are."""
    tensors = [*policy.parameters(), *policy.buffers()] if isinstance(policy, nn.Module) else []
    devices = [tensor.device for tensor in tensors if not tensor.is_meta]
    return next((device for device in devices if not is_host(device)), devices[0] if devices else None)


def _find_obstacle(env: EnvBase) -> str | None:
    """Return why the env's device side cannot run on the CPU, if it cannot."""
    core = wrapped.find_device_env(env)
    if core is None:
        return "the env was not made by make_env"
    if not is_host(core.base_env.device):
        return f"the base env runs on {core.base_env.device}"
    return None if isinstance(wrapped.get_stepper(env), Stepper) else "TorchRL steps this env"


def _reads_masks_on_device(policy: Policy | None, env: EnvBase) -> bool:
    """Return whether the policy holds a spec, and the env has an ``ActionMask``.

    A policy on the CPU has no copy, and sees only the original action spec. So the mask must not go to a twin.
    """
    if not any(isinstance(part, ActionMask) for side in wrapped.list_sides(env) for part in side):
        return False
    return any(isinstance(holder.original, TensorSpec) for holder in CpuCopy([policy], [], env.device).holders)


def _is_large(size: int, env: EnvBase) -> bool:
    """Each weight takes at least one multiplication for each env. The first call shows how many there really are."""
    return size > MAX_PARAMETERS or size * env.batch_size.numel() > MAX_MULTIPLICATIONS
