"""``call``, ``get_attr`` and ``set_attr`` reach the simulators inside a TorchRL env."""

import pytest
import torch
from torchrl.envs import GymEnv, ParallelEnv, SerialEnv, StepCounter, TransformedEnv

import torchrl_devicekit as dk
from tests.torchrl_envs import Walk
from torchrl_devicekit.processes.fork_server import register_start_method


class Course(Walk):
    def shorten(self, by):
        self.length -= by
        return self.length

    def rand_action(self, tensordict=None):
        return tensordict.set("action", torch.full((2,), self.length / 64, dtype=torch.float64))


def counted():
    return TransformedEnv(Course(), StepCounter())


def first_ends(env):
    done = env.rollout(4, break_when_any_done=False)["next", "done"].reshape(-1, 4)
    return tuple((done.int().argmax(-1) + 1).tolist())


@pytest.mark.parametrize(
    ("source", "options", "lengths"),
    [
        (Course, {}, (2,)),
        (counted, {"num_envs": 2}, (2, 3)),
        (counted, {"num_envs": 2, "parallel": True}, (2, 3)),
        (lambda: SerialEnv(2, Course), {}, (2, 3)),
    ],
    ids=["one", "serial", "parallel", "own_batch"],
)
def test_a_curriculum_reaches_every_env(source, options, lengths):
    env = dk.make_env(source, device="cpu", **options)
    try:
        assert env.call("shorten", by=3) == (1,) * len(lengths) == first_ends(env)
        env.set_attr("length", lengths)
        with pytest.raises(dk.DeviceKitError, match="Course has no attribute 'lenght'"):
            env.get_attr("lenght")
        with pytest.raises(dk.DeviceKitError, match=f"got 5 values for 'length', expected {len(lengths)}"):
            env.set_attr("length", [1] * 5)
        assert env.get_attr("length") == lengths == first_ends(env)
        assert (64 * env.rand_action(env.reset())["action"][..., 0]).flatten().tolist() == list(lengths)
    finally:
        env.close()


@pytest.mark.parametrize("member", [GymEnv, lambda name: dk.make_env(name, device="cpu")], ids=["GymEnv", "make_env"])
def test_a_value_is_set_on_the_simulator_and_not_on_its_wrapper(member):
    env = dk.make_env(lambda: member("Pendulum-v1"), device="cpu", num_envs=2)
    env.set_attr("max_speed", [0.01, 0.02])
    speeds = env.rollout(9)["next", "observation"][..., 2].abs().amax(-1)
    assert speeds.tolist() == pytest.approx([0.01, 0.02])


def test_a_parallel_env_that_is_built_already_takes_calls_alone():
    env = dk.make_env(ParallelEnv(1, Course, mp_start_method=register_start_method()), device="cpu")
    try:
        assert env.call("shorten", 1) == env.get_attr("length") == (3,)
        with pytest.raises(dk.DeviceKitError, match="cannot set 'length' in its workers"):
            env.set_attr("length", 2)
    finally:
        env.close()
