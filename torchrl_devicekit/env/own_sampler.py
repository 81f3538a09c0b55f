"""Random actions from an env that draws them in its own way, as chess does."""

from __future__ import annotations

from functools import partial

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import PORTABLE, convert_tensor
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import sub_envs
from torchrl_devicekit.transforms import DeviceCast, DoubleToFloat, FloatAction
from torchrl_devicekit.transforms.chain import flatten_specs, iter_transforms

_CASTS = (DeviceCast, DoubleToFloat, FloatAction)


class OwnSampler:
    """Asks the base env of ``env`` for an action, and shows it as ``env`` takes it."""

    def __init__(self, env: TransformedEnv) -> None:
        base, transforms = env.base_env, list(iter_transforms(env.transform))
        self._specs, inner = flatten_specs(env.full_action_spec), flatten_specs(base.full_action_spec)
        self._inverts = inverts = any(torchrl_compat.get_hooks(t).inverse for t in transforms if type(t) not in _CASTS)
        self._transfers = (env.device or HOST) != (base.device or HOST)
        downcast = any(spec.dtype in PORTABLE for spec in flatten_specs(base.full_state_spec).values())
        #: Whether the base env can read the data as it is.
        self._alike = not (inverts or self._transfers or downcast)
        self._in_doubt = {
            key for key, spec in self._specs.items() if not _accepts_same_actions(spec, inner.get(key), inverts)
        }

    def __call__(self, env: TransformedEnv, tensordict: TensorDictBase | None) -> TensorDictBase:
        """The entries of an action."""
        base, given = env.base_env, None if tensordict is None else tensordict.exclude(*self._specs)
        if given is not None and not self._alike:
            if self._inverts:  # Such a transform may fail without an action.
                given.update(env.full_action_spec.zero(given.batch_size[: given.ndim - env.ndim]))
            given = env.transform.inv(given).exclude(*base.action_keys)
        if _overrides_sampler(base):
            action = _sample(given, base)
        else:
            parts = [None] * base.num_workers if given is None else [part.clone() for part in given.unbind(0)]
            action = TensorDict.maybe_dense_stack(
                sub_envs.run_on_each(base, [partial(_sample, part) for part in parts])
            )
        for key, spec in self._specs.items():
            value = action.get(key, None)
            if isinstance(value, torch.Tensor) and value.dtype != spec.dtype:
                shown = spec.dtype if isinstance(spec, Bounded) else PORTABLE.get(value.dtype, value.dtype)
                action.set(key, convert_tensor(value, shown, key))
        action = move_tensordict(action, env.device) if self._transfers else action
        if not all(key in action and self._specs[key].is_in(action.get(key)) for key in self._in_doubt):
            raise DeviceKitError(
                f"{type(base).__name__} samples its own actions, but a transform has changed the action "
                "spec. Pass a policy, such as RandomPolicy(env.full_action_spec)."
            )
        return action


def has_own_sampler(env: EnvBase) -> bool:
    """Whether an env, or one of its sub-envs, draws random actions otherwise than from its spec."""
    while isinstance(env, TransformedEnv) and "rand_action" not in vars(env):
        env = env.base_env
    return _overrides_sampler(env) or _sub_envs_sample(env)


def _overrides_sampler(env: EnvBase) -> bool:
    return type(env).rand_action is not EnvBase.rand_action or "rand_action" in vars(env)


def _sub_envs_sample(env: EnvBase) -> bool:
    if not sub_envs.is_open_batch(env):
        return False
    if "sub_envs_sample" not in vars(env):  # Asked once, since the sub-envs may be in other processes.
        vars(env)["sub_envs_sample"] = any(sub_envs.run_on_each(env, [has_own_sampler] * env.num_workers))
    return vars(env)["sub_envs_sample"]


def _sample(given: TensorDictBase | None, env: EnvBase) -> TensorDictBase:
    return env.rand_action(given).select(*env.action_keys)


def _accepts_same_actions(spec: TensorSpec, inner: TensorSpec | None, inverts: bool) -> bool:
    """Whether each action of ``inner`` is one of ``spec``. ``is_in`` is slow, and asks a mask that may be stale."""
    if inner is None or (type(spec), spec.shape) != (type(inner), inner.shape):
        return False
    return spec.space == inner.space if isinstance(spec, (Categorical, OneHot)) else not inverts
