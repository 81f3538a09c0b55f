"""Random actions."""

from __future__ import annotations

from tensordict import TensorDictBase
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_devicekit.engine.arithmetic import Arithmetic
from torchrl_devicekit.engine.policy import Step, policy_form
from torchrl_devicekit.engine.site import Site
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.flat import Flat
from torchrl_devicekit.transfer import move_tensordict
from torchrl_devicekit.transforms import DoubleToFloat
from torchrl_devicekit.transforms.chain import leaf_specs


class RandomActions:
    """The policy ``None``. The stock ``RandomPolicy`` samples from a copy of the spec, and so knows no masks."""

    def __init__(self, env: EnvBase) -> None:
        self.env = env

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Add an action."""
        return self.env.rand_action(tensordict)


@policy_form(RandomActions)
def _random_actions(policy: RandomActions, site: Site) -> list[Step] | None:
    env = policy.env
    while type(env).rand_action is TransformedEnv.rand_action and isinstance(env.base_env, TransformedEnv):
        env = env.base_env  # As TorchRL does. That one's spec has the masks.
    if has_own_sampler(env) or env.device != site.device:
        return None
    draws = {key: Arithmetic(site).sampler(spec) for key, spec in leaf_specs(env.full_action_spec).items()}

    def run(row: Flat) -> None:
        for key, draw in draws.items():
            row[key] = draw()

    return [Step(policy, run, ())]


def rand_action(env: TransformedEnv, tensordict: TensorDictBase | None) -> TensorDictBase:
    """Sample an action, in the base env's own way if it has one (chess knows its legal moves)."""
    base = env.base_env
    if not has_own_sampler(base):
        return EnvBase.rand_action(env, tensordict)
    given = None if tensordict is None else env.transform.inv(tensordict.exclude(*env.action_keys))
    action = base.rand_action(given).select(*base.action_keys)
    action = move_tensordict(DoubleToFloat(portable=True)(action), env.device)
    if not env.full_action_spec.is_in(action):
        raise DeviceKitError(
            f"{type(base).__name__} samples its own actions, but a transform has changed the action "
            "spec. Pass a policy, such as RandomPolicy(env.full_action_spec)."
        )
    return action if tensordict is None else tensordict.update(action)


def has_own_sampler(env: EnvBase) -> bool:
    """Whether an env draws random actions otherwise than from its spec."""
    while isinstance(env, TransformedEnv) and "rand_action" not in vars(env):
        env = env.base_env
    return type(env).rand_action is not EnvBase.rand_action or "rand_action" in vars(env)
