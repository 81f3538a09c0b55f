"""Less usual envs and transforms, which give through ``make_env`` what they give in stock TorchRL."""

import gymnasium
import numpy as np
import pytest
import torch
import torchrl.envs as stock
from tensordict import TensorDict
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import TransformedEnv, check_env_specs
from torchrl.modules import QValueActor

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import assert_on, assert_same, collect, roll


class Counting(stock.EnvBase):
    """Adds up its integer actions, and ends at its third step. Its flags have any dtype."""

    def __init__(self, flags=torch.bool):
        super().__init__(device="cpu")
        self.flags = flags
        self.observation_spec = Composite(total=Unbounded(1))
        self.action_spec = Bounded(0, 3, (1,), dtype=torch.int32)
        self.done_spec = Composite(done=Unbounded(1, dtype=flags), terminated=Unbounded(1, dtype=flags))

    def observe(self):
        done = torch.tensor([self.time >= 3], dtype=self.flags)
        return TensorDict(total=self.total, done=done, terminated=done.clone())

    def _reset(self, tensordict):
        self.time, self.total = 0, torch.zeros(1)
        return self.observe()

    def _step(self, tensordict):
        self.time, self.total = self.time + 1, self.total + tensordict["action"]
        return self.observe().set("reward", torch.ones(1))

    def _set_seed(self, seed):
        pass


class Unlike(stock.EnvBase):
    """Two agents in one group, who see and do a different number of things."""

    def __init__(self):
        super().__init__(device="cpu")

        def group(key, make):
            return Composite(agents=torch.stack([Composite({key: make(size)}) for size in (1, 2)]))

        self.observation_spec = group("observation", lambda size: Unbounded(size, dtype=torch.float64))
        self.action_spec = group("action", lambda size: Bounded(-1, 1, (size,), dtype=torch.float64))
        self.reward_spec = Composite(agents=Composite(reward=Unbounded((2, 1)), shape=(2,)))
        self.done_spec = Categorical(2, (1,), dtype=torch.bool)

    def _reset(self, tensordict):
        self.time = 0
        return self.observation_spec.zero()

    def _step(self, tensordict):
        self.time += 1
        assert all(agent["action"].dtype == torch.float64 for agent in tensordict["agents"])
        agents = [TensorDict(observation=a["action"] * 2, reward=torch.ones(1)) for a in tensordict["agents"]]
        return TensorDict(agents=TensorDict.lazy_stack(agents), done=torch.tensor([self.time == 3]))

    def _set_seed(self, seed):
        pass


def collect_ours(env, policy=None, steps=8):
    return dk.make_collector(env, policy, frames_per_batch=steps).next()


@pytest.mark.parametrize("flags", [torch.float32, torch.int64])
def test_flags_that_are_numbers_end_episodes(mps, flags):
    env = dk.make_env(Counting(flags))
    for run in (roll, collect_ours):
        data = run(env, lambda td: td.set("action", env.action_spec.one()), steps=6)
        assert data["next", "total"].flatten().tolist() == [1, 2, 3] * 2


@pytest.mark.parametrize("run", [roll, collect_ours])
def test_agents_of_different_shapes_in_one_group(mps, run):
    data = run(dk.make_env(Unlike()), steps=6)
    assert data["next", "done"].flatten().tolist() == [False, False, True] * 2
    for index in range(2):
        action, seen = data["agents"][:, index]["action"], data["next", "agents"][:, index]["observation"]
        assert (seen.shape, seen.dtype, seen.device) == ((6, index + 1), torch.float32, mps.device)
        assert torch.equal(seen, action * 2)


def test_vmas_agents_of_different_shapes_in_one_group():
    pytest.importorskip("vmas")
    given = stock.VmasEnv("simple_tag", num_envs=2, device="cpu", group_map=stock.MarlGroupMapType.ALL_IN_ONE_GROUP)
    assert dk.make_env(given, device="cpu").rollout(3, return_contiguous=False).shape == (2, 3)


def test_a_chunk_of_integer_actions_has_any_length(mps):
    env = dk.make_env(TransformedEnv(Counting(), stock.MultiAction(stack_rewards=False)))
    for chunk, total in (([[2.9]], 3), ([[1.2], [7.0]], 4)):
        assert env.step(env.reset().set("action", torch.tensor(chunk)))["next", "total"].item() == total
    with pytest.raises(dk.DeviceKitError, match=r"shape \(2, 2\), expected shape \(-1, 1\)"):
        env.step(env.reset().set("action", torch.ones(2, 2)))


@pytest.mark.parametrize("run", [roll, collect, collect_ours])
def test_random_actions_of_one_discretised_dimension_have_the_spec_s_shape(mps, run):
    env = dk.make_env("Pendulum-v1", transforms=[stock.ActionDiscretizer(5)]).append_transform(stock.InitTracker())
    assert run(env, steps=4)["action"].shape == (4, 1)


@pytest.mark.parametrize("side", ["host", "device"])
def test_a_discretiser_stores_the_continuous_action_beside_its_own(mps, side):
    def make():
        return stock.ActionDiscretizer(5, out_action_key="choice")

    def run(how, env):
        env.set_seed(0)
        choices = iter(torch.tensor([[0], [4], [1], [3]], device=env.device))
        return how(env, lambda td: td.set("choice", next(choices)), steps=4).select(
            "choice", "action", ("next", "reward")
        )

    def by_steps(env, policy, steps):
        return env.rollout(steps, policy, lambda *arguments: None)

    expected = run(roll, TransformedEnv(stock.GymEnv("Pendulum-v1"), make()))
    env = dk.make_env(stock.GymEnv("Pendulum-v1"), transforms=[make()] * (side == "host"))
    check_env_specs(env if side == "host" else env.append_transform(make()))
    for how in (roll, by_steps):
        assert_on(found := run(how, env), mps.device)
        assert_same(found, expected, tolerance=1e-5)
    data = collect_ours(env, lambda td: td.set("choice", torch.randint(5, (1,), device=td.device)))
    torch.testing.assert_close(data["action"], (data["choice"] - 2) * 0.8)


def test_a_discretiser_over_float64_actions():
    discretiser = stock.ActionDiscretizer(5, out_action_key="choice")
    env = dk.make_env(zoo.ZOO["f64_obs_action"], device="cpu", transforms=[discretiser])
    check_env_specs(env)
    data = roll(env)
    torch.testing.assert_close(data["action"], (data["choice"] - 2) * 0.4)


def test_reward_sum_refuses_reset_keys_that_do_not_match():
    with pytest.raises(ValueError, match="Could not match"):
        dk.make_env("Pendulum-v1", transforms=[stock.RewardSum(reset_keys=["_reset", "_reset"])]).reset()


def test_a_stock_env_without_a_device_keeps_its_sampler():
    given = TransformedEnv(stock.TicTacToeEnv(), stock.InitTracker())
    given.rollout(2)
    dk.make_env(given)
    assert len(given.rollout(2)) == 2


@pytest.mark.parametrize("run", [roll, collect_ours])
def test_a_skipped_step_still_reaches_the_transforms_of_an_outer_env(mps, run):
    skip = stock.ConditionalSkip(lambda td: td["step_count"] % 2 == 1)
    inner = TransformedEnv(stock.GymEnv("Pendulum-v1"), stock.Compose(stock.StepCounter(step_count_key="taken"), skip))
    data = run(dk.make_env(TransformedEnv(inner, stock.StepCounter(), auto_unwrap=False)), steps=5)
    assert data["next", "step_count"].flatten().tolist() == [1, 2, 3, 4, 5]
    assert data["next", "taken"].flatten().tolist() == [1, 1, 2, 2, 3]


def step_by_torchrl(env, policy):
    data = policy(env.step_mdp(env.step(policy(env.reset()))))
    return env.step(data.set("_step", torch.ones(env.batch_size, dtype=torch.bool, device=env.device)))


@pytest.mark.parametrize("run", [roll, collect, collect_ours, step_by_torchrl])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_nan_observation_is_named_when_a_q_policy_marks_no_action(mps, run, num_envs):
    class Sick(gymnasium.Wrapper):
        def step(self, action):
            observation, *rest = super().step(action)
            return observation * np.float32("nan"), *rest

    env = dk.make_env(lambda: Sick(gymnasium.make("CartPole-v1", disable_env_checker=True)), num_envs=num_envs)
    with pytest.raises(dk.DeviceKitError, match=r"all zeros.*NaN in .*'observation'") as raised:
        run(env, QValueActor(torch.nn.Linear(4, 2), spec=env.action_spec).to(env.device))
    assert (raised.value.code, raised.value.key) == ("bad-action", "action")
    with pytest.raises(dk.DeviceKitError, match="all zeros") as raised:
        env.step(env.reset().set("action", env.action_spec.zero()))
    assert "NaN" not in str(raised.value)


def test_a_compiled_env_gives_the_same_data():
    def act(td):
        return td.set("action", torch.ones(1))

    def step_as_a_wrapper_does(env):  # Compiling a whole wrapper takes half a minute.
        reset, step = (torch.compile(f, backend="eager") for f in (lambda: env._reset(), lambda data: env._step(data)))
        return step(act(reset()))

    plain, compiled, wrapped = (
        dk.make_env("Pendulum-v1", device="cpu", normalize_obs=True, max_steps=2, seed=0) for _ in range(3)
    )
    assert_same(collect(compiled.compile(backend="eager"), act, steps=3), expected := collect(plain, act, steps=3))
    assert torch.equal(step_as_a_wrapper_does(wrapped)["observation"], expected["next", "observation"][0])
