"""Random actions, which are legal: they obey the env's masks, and come from its own sampler if it has one."""

from __future__ import annotations

import operator

from tensordict import TensorDictBase
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_devicekit.core.flat import Flat, as_value
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.engine.arithmetic import Arithmetic
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.policy import Step, policy_fast_path
from torchrl_devicekit.env.masks import Mask, Masks
from torchrl_devicekit.env.own_sampler import OwnSampler, has_own_sampler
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
