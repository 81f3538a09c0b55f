"""Random actions, which are legal: they obey the env's masks, and come from its own sampler if it has one."""

from __future__ import annotations

import operator

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, OneHot, TensorSpec
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.dtypes import PORTABLE, convert_tensor
from torchrl_devicekit.core.flat import Flat, as_value
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.engine.arithmetic import Arithmetic
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.policy import Step, policy_fast_path
from torchrl_devicekit.env.masks import Mask, Masks
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.sub_envs import is_open_batch, map_sub_envs
from torchrl_devicekit.transforms import DeviceCast, DoubleToFloat, FloatAction
from torchrl_devicekit.transforms.chain import flatten_specs, is_env_cast, iter_transforms


class RandomActions:
    """The policy ``None``. The stock ``RandomPolicy`` samples from a copy of the spec, and so knows no masks."""

    def __init__(self, env: EnvBase) -> None:
        self.env = env

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Add an action."""
        return self.env.rand_action(tensordict)


@policy_fast_path(RandomActions)
def build_random_actions(policy: RandomActions, placement: Placement) -> list[Step] | None:
    env = policy.env
    while type(env).rand_action is TransformedEnv.rand_action and isinstance(env.base_env, TransformedEnv):
        env = env.base_env  # As TorchRL does. That one's spec has the masks.
    sampler = _get_sampler(env)
    if env.device != placement.device or sampler.is_foreign or "rand_action" in vars(env):
        return None
    masks, draws = sampler.masks, {key: Arithmetic(placement).sampler(spec) for key, spec in sampler.specs.items()}

    def from_specs(data: Flat) -> None:
        for key, draw in draws.items():
            mask = masks.find(key, data, placement.device) if key in masks.actions else None
            data[key] = draw() if mask is None else as_value(mask.draw())

    def from_env(data: Flat) -> None:
        placement.fetch(data)
        data.update(placement.flatten(placement.run(sampler.ask, env, placement.nest(data))))

    return [Step(policy, from_specs, masks.keys) if sampler.own is None else Step(policy, from_env)]


def rand_action(env: TransformedEnv, tensordict: TensorDictBase | None) -> TensorDictBase:
    """Sample a legal action, and put it into ``tensordict`` if there is one."""
    sampler = _get_sampler(env)
    if sampler.own is not None:
        action = sampler.ask(env, tensordict)
    elif found := sampler.find_masks(tensordict):
        extra = () if env.batch_locked or env.batch_size or tensordict is None else tensordict.batch_size
        action = env.full_action_spec.zero(extra)
        for key, spec in sampler.specs.items():
            action.set(key, found[key].draw() if key in found else spec.rand(extra))
    else:
        return EnvBase.rand_action(env, tensordict)
    return action if tensordict is None else tensordict.update(action)


class _Sampler:
    def __init__(self, env: EnvBase) -> None:
        self.made_from = env.input_spec, env.output_spec
        self.specs, self.masks, self.device = flatten_specs(env.full_action_spec), Masks(env), env.input_spec.device
        ours = isinstance(env, TransformedEnv) and any(map(is_env_cast, iter_transforms(env.transform)))
        # ChessEnv's own sampler leaves all to its ActionMask.
        asks = has_own_sampler(env.base_env if ours else env) and not self.masks.declared.issuperset(self.specs)
        self.own = OwnSampler(env) if asks and ours else None
        #: Whether this is an env without a cast that has a sampler of its own, which is then called as it is.
        self.is_foreign = asks and not ours

    def find_masks(self, tensordict: TensorDictBase | None) -> dict[Key, Mask]:
        data = {} if tensordict is None else tensordict
        return {key: mask for key in self.masks.actions if (mask := self.masks.find(key, data, self.device))}

    def ask(self, env: TransformedEnv, tensordict: TensorDictBase | None) -> TensorDictBase:
        """The base env's own action, but for the rows that a mask forbids."""
        assert self.own is not None
        action = self.own(env, tensordict)
        for key, mask in self.find_masks(tensordict).items():
            action.set(key, mask.repair(action.get(key)))
        return action


def _get_sampler(env: EnvBase) -> _Sampler:
    """Kept for just as long as the env keeps its specs, which any change to it drops, and they their device."""
    known, specs = vars(env).get("_sampler"), (env.input_spec, env.output_spec)
    if known is None or any(map(operator.is_not, specs, known.made_from)) or known.device != specs[0].device:
        known = vars(env)["_sampler"] = _Sampler(env)
    return known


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
            action = _sample(base, given)
        else:
            parts = [None] * base.num_workers if given is None else [part.clone() for part in given.unbind(0)]
            action = TensorDict.maybe_dense_stack(map_sub_envs(base, _sample, parts))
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
    if not is_open_batch(env):
        return False
    if "sub_envs_sample" not in vars(env):  # Asked once, since the sub-envs may be in other processes.
        vars(env)["sub_envs_sample"] = any(map_sub_envs(env, has_own_sampler))
    return vars(env)["sub_envs_sample"]


def _sample(env: EnvBase, given: TensorDictBase | None) -> TensorDictBase:
    return env.rand_action(given).select(*env.action_keys)


def _accepts_same_actions(spec: TensorSpec, inner: TensorSpec | None, inverts: bool) -> bool:
    """Whether each action of ``inner`` is one of ``spec``. ``is_in`` is slow, and asks a mask that may be stale."""
    if inner is None or (type(spec), spec.shape) != (type(inner), inner.shape):
        return False
    return spec.space == inner.space if isinstance(spec, (Categorical, OneHot)) else not inverts
