"""A ``DeviceEnv`` with the stock ``TransformedEnv`` layers that a user or a collector has put around it."""

from __future__ import annotations

from functools import partial

from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core import layers
from torchrl_devicekit.engine import Stepper, StockStepper
from torchrl_devicekit.engine.placement import Guard
from torchrl_devicekit.env.device_env import DeviceEnv, Sides, get_cached_stepper
from torchrl_devicekit.stock.outer import refuse_past_assignments
from torchrl_devicekit.transforms.chain import iter_transforms


def list_outer_layers(env: EnvBase) -> list[EnvBase]:
    """Return ``env`` and its layers down to the ``DeviceEnv``, or nothing if there is none under plain wrappers."""
    found = layers.list_layers(env)
    depth = next(depth for depth, layer in enumerate(found) if not _is_plain_wrapper(layer))
    return found[: depth + 1] if isinstance(found[depth], DeviceEnv) else []


def _is_plain_wrapper(env: EnvBase) -> bool:
    """One whose transforms ``make_env`` has taken has hooks of its own, which borrow them back."""
    return type(env) is TransformedEnv and not torchrl_compat.has_own_hooks(env)


def find_device_env(env: EnvBase) -> DeviceEnv | None:
    """Return the ``DeviceEnv`` that ``env`` is or wraps."""
    return env if isinstance(env, DeviceEnv) else next(reversed(list_outer_layers(env)), None)


def list_sides(env: EnvBase) -> Sides:
    """Return the host-side and the device-side transforms of all layers. Both are empty without a ``DeviceEnv``."""
    outer = list_outer_layers(env)
    host_side, device_side = outer.pop().sides() if outer else ([], [])
    for layer in reversed(outer):
        device_side.extend(iter_transforms(layer.transform, by_hooks=True))
    return host_side, device_side


def find_step_version(env: EnvBase) -> int:
    """Return a number that grows when the ``DeviceEnv`` in ``env``, or its base env, is stepped or reset."""
    core = find_device_env(env)
    return 0 if core is None else layers.get_step_version(core.base_env)


def is_stateless(env: DeviceEnv) -> bool:
    """Return whether all that the env knows of an episode is in its data."""
    known = env.stepper is not None and not any(isinstance(part, Transform) for part in env.stepper.fallbacks)
    return known and not env.base_env.batch_locked and next(env.transform.buffers(), None) is None


def get_stepper(env: EnvBase, guard: Guard | None = None, reports_resets: bool = False) -> Stepper | StockStepper:
    """Return what steps ``env`` as it now is, with all its layers."""
    core = find_device_env(env)
    refuse_past_assignments(env)
    stepper = None if core is None else get_cached_stepper(env, core, partial(list_sides, env), guard)
    return stepper or StockStepper(env, reports_resets)
