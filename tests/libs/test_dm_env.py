"""dm_env envs give a plain loop's data, under ``DMControlWrapper``'s keys."""

from functools import partial

import numpy as np
import pytest
import torch
from torchrl.envs import DMControlWrapper, check_env_specs

import torchrl_devicekit as dk
from tests.runs import assert_same, roll

dm_env = pytest.importorskip("dm_env")
specs = dm_env.specs


def load(domain="cartpole", task="balance", **options):
    return pytest.importorskip("dm_control.suite").load(domain, task, {"time_limit": 0.1, **options})


class Corridor(dm_env.Environment):
    """Ends after ``length`` steps with ``discount``, and checks its actions as dm_env's own tests do."""

    def __init__(self, discount=0.0):
        self.discount, self.length = discount, 3

    def observation_spec(self):
        return specs.Array((), np.int32)

    def action_spec(self):
        return {"turn": specs.DiscreteArray(3), "speed": specs.BoundedArray((), np.float64, 0, 1)}

    def reset(self):
        self.time = 0
        return dm_env.restart(np.int32(0))

    def step(self, action):
        for name, spec in self.action_spec().items():
            spec.validate(action[name])
        self.time += 1
        kind = dm_env.StepType.LAST if self.time == self.length else dm_env.StepType.MID
        return dm_env.TimeStep(kind, action["speed"], self.discount if kind.last() else 1.0, np.int32(self.time))


@pytest.mark.one_device
@pytest.mark.parametrize(("num_envs", "frame_skip"), [(None, 1), (2, 3)])
def test_a_task_gives_a_plain_loop_s_data(accelerator, num_envs, frame_skip):
    env = dk.make_env(load, device=accelerator, num_envs=num_envs, frame_skip=frame_skip, seed=5)
    data = roll(env).cpu()
    assert data["next", "truncated"].any()
    assert not data["next", "terminated"].any()
    for index, rows in enumerate(data.unbind(0) if num_envs else [data]):
        raw = load(random=5 + index)
        step = raw.reset()
        for row in rows:
            np.testing.assert_array_equal(row["position"], np.float32(step.observation["position"]))
            reward = 0.0
            for _ in range(frame_skip):
                step = raw.step(row["action"].double().numpy())
                reward += step.reward
                if step.last():
                    break
            for name, value in step.observation.items():
                np.testing.assert_array_equal(row["next", name], np.float32(value))
            assert (row["next", "reward"].item(), row["next", "done"].item()) == (np.float32(reward), step.last())
            step = raw.reset() if step.last() else step


def test_keys_and_shapes_are_the_stock_wrapper_s():
    raws = [load("walker", "walk") for _ in range(2)]  # Its height is a scalar.
    env, theirs = dk.make_env(raws[0], device="cpu", seed=0), DMControlWrapper(raws[1])
    raws[1].task.random.seed(0)
    found = env.rollout(9)
    actions = iter(found["action"].double())
    expected = theirs.rollout(9, lambda tensordict: tensordict.set("action", next(actions)))
    assert_same(found, expected.apply(lambda value: value.float() if value.is_floating_point() else value))
    check_env_specs(env)


@pytest.mark.parametrize(("discount", "flag"), [(0.0, "terminated"), (1.0, "truncated"), (0.5, "truncated")])
def test_the_last_discount_tells_how_an_episode_ended(discount, flag):
    data = dk.make_env(Corridor(discount), device="cpu", info_keys=["discount"]).rollout(9)
    assert data["next", "observation"].tolist() == [[1], [2], [3]]
    assert [name for name in ("terminated", "truncated") if data["next", name].any()] == [flag]
    assert data["next", "discount"].tolist() == [1, 1, discount]
    assert torch.equal(data["next", "reward"], data["speed"])


def test_a_seed_is_never_ignored_in_silence():
    with pytest.raises(dk.DeviceKitError, match="seed is 0, but Corridor takes none"):
        dk.make_env(Corridor(), device="cpu", seed=0)
    env = dk.make_env(Corridor(), device="cpu")
    env.set_seed(0)
    with pytest.warns(UserWarning, match="Corridor cannot be seeded"):
        env.reset()


def test_a_step_past_the_end_is_no_transition():
    env = dk.make_env(partial(load, time_limit=0.01), device="cpu")
    with pytest.raises(dk.DeviceKitError, match="after its episode had ended"):
        env.rand_step(env.step_mdp(env.rand_step(env.reset())))


def test_a_curriculum_reaches_every_env():
    env = dk.make_env(Corridor, device="cpu", num_envs=2)
    env.set_attr("length", [2, 3])
    assert env.get_attr("length") == (2, 3)
    assert roll(env, steps=3)["next", "done"].squeeze(-1).tolist() == [[False, True, False], [False, False, True]]


def test_set_attr_reaches_the_env_and_its_task_under_a_wrapper_with_slots():
    action_scale = pytest.importorskip("dm_control.suite.wrappers.action_scale")

    raw = load()
    env = dk.make_env(action_scale.Wrapper(raw, 0, 1), device="cpu")
    env.set_attr("_step_limit", 2)
    env.set_attr("visualize_reward", True)
    assert len(env.rollout(4)) == 2
    assert env.get_attr("visualize_reward") == (raw.task.visualize_reward,) == (True,)
