"""State that lives in the data keeps the env's own precision, unless the caller changes it."""

import copy

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase, FrameSkipTransform, RewardSum, TransformedEnv

import torchrl_devicekit as dk
from tests.runs import collect, roll

START, TICK = 1e5, 0.001  # The float32s around START are 0.008 apart.


class Clock(EnvBase):
    """Stateless, with two hands. It earns the time since the start, and env ``i`` ends after ``20 - 13 * i`` steps."""

    def __init__(self, batch=(), device="cpu"):
        super().__init__(device=device, batch_size=batch)
        wide = {"dtype": torch.float64, "device": device}
        self.observation_spec = Composite(time=Unbounded((*batch, 2), **wide), shape=batch, device=device)
        self.state_spec = self.observation_spec.clone()
        self.action_spec = Bounded(-1, 1, (*batch, 1), **wide)
        self.reward_spec = Unbounded((*batch, 1), **wide)
        self.limit = (19.5 - 13 * torch.arange(self.batch_size.numel(), **wide).reshape(*batch, 1)) * TICK

    def _reset(self, tensordict=None, **kwargs):
        time = None if tensordict is None or "_reset" in tensordict else tensordict.get("time", None)
        return self.observation_spec.zero().fill_("time", START) if time is None else tensordict.select("time")

    def _step(self, tensordict):
        assert tensordict["time"].dtype == torch.float64
        time = tensordict["time"] + TICK
        passed = time[..., :1] - START
        return TensorDict(time=time, reward=passed, done=passed > self.limit, batch_size=self.batch_size)

    def _set_seed(self, seed):
        pass


def ticks(data):
    return (data["next", "reward"].cpu().squeeze(-1) / TICK).round().tolist()


def by_hand(env, steps):
    data, rows = env.reset(), []
    for _ in range(steps):
        row, data = env.step_and_maybe_reset(env.rand_action(data))
        rows.append(row.clone())
    return torch.stack(rows, -1)


def batch(env, steps):
    return next(iter(dk.make_collector(env, None, frames_per_batch=steps * env.batch_size.numel())))


def after(env, steps):
    data = env.reset()
    for _ in range(steps):
        data = env.step_mdp(env.rand_step(data))
    return data


@pytest.mark.one_device
@pytest.mark.parametrize("run", [roll, collect, by_hand, batch])
@pytest.mark.parametrize("size", [(), (2,)])
def test_a_clock_moves_by_less_than_float32_shows(accelerator, size, run):
    data = run(dk.make_env(Clock(size), device=accelerator), steps=24)
    expected = [[1 + step % length for step in range(24)] for length in (20, 7)]
    assert ticks(data) == (expected if size else expected[0])
    assert data["time"].dtype == torch.float32


@pytest.mark.parametrize("keys", [{}, {"in_keys": ["time", "reward"]}])
def test_so_it_does_under_the_transform_alone(keys):
    env = TransformedEnv(Clock((2,)), dk.DoubleToFloat(**keys))
    assert ticks(roll(env, steps=9)) == [[*range(1, 10)], [*range(1, 8), 1, 2]]


@pytest.mark.parametrize("accelerator", ["cuda"], indirect=True)
def test_so_it_does_on_a_device_of_its_own(accelerator):
    assert ticks(roll(dk.make_env(Clock((2,), accelerator)), steps=9)) == [[*range(1, 10)], [*range(1, 8), 1, 2]]


def test_so_it_does_under_a_transform_that_steps_its_parent():
    env = dk.make_env(Clock(), device="cpu", frame_skip=2)
    assert ticks(env.rollout(3)) == [1 + 2, 3 + 4, 5 + 6]
    # The stock class repeats its step from the same inputs. What matters is that the next starts from its result.
    env = dk.make_env(Clock(), device="cpu").append_transform(FrameSkipTransform(2))
    assert env.rollout(30)["next", "done"][-1].item()


@pytest.mark.one_device
@pytest.mark.parametrize("in_place", [False, True])
def test_the_caller_s_value_wins_and_the_rest_stays_exact(accelerator, in_place):
    env = dk.make_env(Clock((2,)), device=accelerator)
    data = after(env, 3)
    data["time"] = time = data["time"] if in_place else data["time"].clone()
    time[0, 0], time[1, 1] = START - 1, 0.5
    data = env.rand_step(data)
    assert ticks(data) == [-999, 4]
    assert data["next", "time"][1, 1].item() == np.float32(0.5 + TICK)


def test_a_reset_takes_the_caller_s_state_even_if_it_looks_like_the_env_s():
    env = dk.make_env(Clock(), device="cpu")
    data = after(env, 3)
    assert data["time"].tolist() == [START, START]
    assert ticks(env.rand_step(env.reset(data.select("time")))) == 1


def test_two_steps_from_the_same_data_give_the_same():
    env = dk.make_env(Clock(), device="cpu")
    data = env.rand_action(after(env, 3))
    assert [ticks(env.step(data.clone())) for _ in range(3)] == [4, 4, 4]


def test_a_gradient_passes_through_the_state():
    env = dk.make_env(Clock(), device="cpu")
    data = after(env, 2)
    data["time"] = time = data["time"].clone().requires_grad_()
    data = env.rand_step(data)
    assert ticks(data) == 3
    assert torch.autograd.grad(data["next", "reward"].sum(), time)[0].tolist() == [1, 0]


def test_copies_and_clones_keep_their_own_state():
    env = TransformedEnv(Clock(), dk.DoubleToFloat())
    data = after(env, 2)
    twin, other = copy.deepcopy(env), TransformedEnv(Clock(), env.transform.clone())
    after(other, 1)
    assert [ticks(each.rand_step(data.clone())) for each in (twin, env)] == [3, 3]


def test_a_sum_on_the_host_side_is_rounded_once():
    data = dk.make_env("Pendulum-v1", device="cpu", transforms=RewardSum(), seed=0).rollout(150)
    raw, total = dk.GymnasiumEnv("Pendulum-v1").gym_env, 0.0
    raw.reset(seed=0)
    for row in data:
        total += raw.step(row["action"].numpy())[1]
        assert row["next", "episode_reward"].item() == np.float32(total)
