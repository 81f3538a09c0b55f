"""Which parts take the fallback, and that an env steps from what its caller gives it."""

import pytest
import torch
from torchrl import envs
from torchrl.data import Unbounded

from tests.collect.stateful import linear, pendulum
from tests.runs import Unknown, assert_same, general

OBS = ["observation"]


def test_the_common_stock_transforms_are_lean_on_either_side(accelerator):
    def chain():
        return [
            envs.ObservationNorm(0.0, 2.0, OBS),
            envs.ClipTransform(OBS, low=-1.0),
            envs.RewardScaling(0.0, 2.0),
            envs.RewardClipping(-1.0, 1.0),
            envs.SignTransform(["reward"]),
            envs.TensorDictPrimer(note=Unbounded(2)),
            envs.CatFrames(2, -1, OBS),
        ]

    assert pendulum(transforms=chain()).lean is not None
    assert "[adapter]" not in repr(pendulum().append_transform(envs.Compose(*chain())))


def test_print_marks_a_subclass_and_a_replaced_hook():
    class Counter(envs.StepCounter):
        pass

    env = pendulum("cpu", transforms=[Counter(), tracker := envs.InitTracker(), envs.RewardSum()]).append_transform(
        Unknown()
    )
    assert repr(env).count("[adapter]") == 2
    tracker._call = lambda tensordict: tensordict.set("is_init", torch.ones(1, dtype=torch.bool))
    marked = [line.strip().partition("(")[0] for line in repr(env).splitlines() if line.endswith("[adapter]")]
    assert marked == ["Counter", "InitTracker", "Unknown"]
    assert env.rollout(3)["next", "is_init"].all()


@pytest.mark.parametrize("path", [lambda env: env, general], ids=["engine", "stock"])
def test_a_change_through_data_reaches_the_env(accelerator, path):
    def step(change):
        env = path(pendulum(max_steps=10))
        given = env.step_and_maybe_reset(linear(accelerator)(env.reset()).detach())[1]
        for key, value in (("action", 2), ("step_count", 9)):
            change(given[key]).fill_(value)
        return env.step(given)

    found = step(lambda tensor: tensor.data)
    assert found["next", "truncated"].item()
    assert_same(found, step(lambda tensor: tensor))


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.NoopResetEnv(3, random=False),
        lambda: envs.FrameSkipTransform(3),
        lambda: envs.ConditionalSkip(lambda tensordict: tensordict["action"].sum() > 0),
    ],
)
@pytest.mark.parametrize("side", ["host", "device"])
def test_transforms_that_step_or_skip_for_their_parent_give_stock_s_data(accelerator, make, side):
    def roll(path):
        chain = [envs.StepCounter(8), envs.RewardScaling(0.0, 2.0), make()]
        env = pendulum(transforms=chain) if side == "host" else pendulum().append_transform(envs.Compose(*chain))
        torch.manual_seed(0)
        return path(env).rollout(12, break_when_any_done=False)

    assert_same(roll(lambda env: env), roll(general), 1e-6)


@pytest.mark.parametrize("side", ["host", "device"])
def test_a_compose_with_hooks_of_its_own_stays_whole(accelerator, side):
    class Seven(envs.Compose):
        def _step(self, given, outputs):
            return super()._step(given, outputs).set("reward", outputs["reward"] * 0 + 7)

    seven = Seven(envs.RewardSum())
    data = (pendulum(transforms=[seven]) if side == "host" else pendulum().append_transform(seven)).rollout(2)
    assert (data["next", "reward"] == 7).all() and (data["next", "episode_reward"] < 0).all()


def test_a_transform_may_be_replaced_by_index():
    env = pendulum("cpu").append_transform(envs.RewardScaling(0.0, 2.0))
    env.rollout(2)
    env.transform[-1] = envs.RewardScaling(3.0, 1e-9)
    torch.testing.assert_close(env.rollout(2)["next", "reward"], torch.full((2, 1), 3.0))
