"""A policy that is called without a TensorDict gives what it gives when called with one."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, set_skip_existing
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torchrl.envs import InitTracker, RewardSum
from torchrl.modules import Actor

import torchrl_devicekit as dk
from tests.collect.parts import assert_on, assert_same, mlp, short_env
from torchrl_devicekit.engine import PolicySteps

IN, OUT, STATE = ["observation"], ["action"], ["step_count", "episode_reward"]


def hooked(module, part):
    part(module).register_forward_hook(lambda module, inputs, output: output * 0.5)
    return module


def with_own_forward(network):
    network[1].forward = torch.sin
    return network


def half(x):
    return x[..., :2].tanh()


DIRECT = {
    "mlp": lambda: Module(mlp(), IN, OUT),
    "actor": lambda: Actor(nn.Sequential(mlp(), nn.Dropout(0.5), nn.Tanh())),
    "hook on a layer": lambda: Module(hooked(mlp(), lambda network: network[0]), IN, OUT),
    "hook on the network": lambda: Module(hooked(mlp(), lambda network: network), IN, OUT),
    "replaced forward": lambda: Module(with_own_forward(mlp()), IN, OUT),
    "changes its input": lambda: Module(nn.Sequential(nn.ReLU(inplace=True), mlp()).requires_grad_(False), IN, OUT),
    "two modules": lambda: Sequence(
        Module(nn.Sequential(mlp(outputs=4), NormalParamExtractor()), IN, ["loc", ("extra", "scale")]),
        Sequence(
            {"sample": Module(lambda a, b: (a + b * torch.randn_like(a)).tanh(), ["loc", ("extra", "scale")], OUT)}
        ),
    ),
    "reads state": lambda: Module(lambda x, count, first: half(x * count + first), [*IN, "step_count", "is_init"], OUT),
    "writes state": lambda: Module(lambda x, count: (half(x), count + 1), [*IN, "step_count"], [*OUT, "step_count"]),
    "returns a dict": lambda: Module(lambda x: {"action": half(x)}, IN, OUT),
    "returns a host tensor": lambda: Module(lambda x: half(x).cpu(), IN, OUT),
    "passes a tensordict": lambda: Sequence(
        Module(lambda x: TensorDict(x=x, batch_size=x.shape[:-1], device=x.device), IN, ["group"]),
        Module(lambda group: half(group["x"]), ["group"], OUT),
    ),
    "reads its last action": lambda: Module(lambda x, a: half(x) if a is None else half(x) * a.cos(), IN + OUT, OUT),
}
NOT_DIRECT = {
    "keyword inputs": lambda: Module(lambda *, x: half(x), {"observation": "x"}, OUT, out_to_in_map=False),
    "dropped output": lambda: Module(lambda x: (x, half(x)), IN, ["_", *OUT]),
    "not in place": lambda: Module(mlp(), IN, OUT, inplace=False),
    "selected output": lambda: Module(lambda x: (x, half(x)), IN, ["x", *OUT]).select_out_keys("action"),
    "selecting sequence": lambda: Sequence(Module(half, IN, ["x"]), Module(half, ["x"], OUT), selected_out_keys=OUT),
    "tolerant sequence": lambda: Sequence(Module(half, IN, OUT), Module(half, ["absent"], OUT), partial_tolerant=True),
}


def opaque(policy):
    return lambda tensordict: policy(tensordict)


def env_with_state(num_envs):
    return short_env(num_envs=num_envs, max_steps=6, normalize_obs=True, transforms=[InitTracker(), RewardSum()])


@pytest.mark.one_device
@pytest.mark.parametrize("num_envs", [None, 3])
@pytest.mark.parametrize("name", [*DIRECT, *NOT_DIRECT])
def test_a_rollout_has_the_same_data(accelerator, name, num_envs):
    results = []
    for wrap in (lambda policy: policy, opaque):
        torch.manual_seed(0)
        env, policy = env_with_state(num_envs), {**DIRECT, **NOT_DIRECT}[name]().to(accelerator)
        assert bool(PolicySteps(policy, env.stepper.placement, env.stepper).fallbacks) == (name in NOT_DIRECT)
        results.append(env.rollout(15, wrap(policy), break_when_any_done=False))
    assert_on(results[0], accelerator)
    assert_same(*results)


def test_gradients_reach_the_weights():
    gradients = []
    for wrap in (lambda policy: policy, opaque):
        torch.manual_seed(0)
        policy = DIRECT["mlp"]()
        short_env("cpu").rollout(4, wrap(policy))["action"].sum().backward()
        gradients.append([parameter.grad for parameter in policy.parameters()])
    assert gradients[0][0].abs().sum() > 0
    torch.testing.assert_close(*gradients)


def test_a_global_hook_sees_every_layer():
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: seen.append(type(module))):
        short_env("cpu").rollout(3, DIRECT["mlp"]())
    assert seen.count(nn.Linear) == 2 * 3


def test_skip_existing_holds():
    with set_skip_existing(True):
        actions = short_env("cpu").rollout(3, DIRECT["mlp"]())["action"]
    assert (actions == actions[0]).all()


def test_an_output_without_the_batch_dimension_is_an_error():
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        short_env("cpu", num_envs=3).rollout(3, Module(lambda x: half(x)[0], IN, OUT))


def test_a_nan_action_is_an_error():
    with pytest.raises(dk.DeviceKitError, match="'action' holds nan"):
        short_env("cpu").rollout(3, Module(lambda x: half(x) * torch.nan, IN, OUT))
