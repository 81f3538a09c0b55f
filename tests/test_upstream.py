"""One test for each private name of torch, TensorDict and TorchRL that the package reads."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Choice, Unbounded
from torchrl.envs import Compose, Transform, TransformedEnv

from torchrl_devicekit import GymnasiumEnv, upstream


def test_a_default_device_shows_on_the_function_mode_stack():
    assert not upstream.default_device_may_be_set()
    with torch.device("meta"):
        assert upstream.default_device_may_be_set()
    torch.set_default_device("meta")
    try:
        assert upstream.default_device_may_be_set()
    finally:
        torch.set_default_device(None)


def test_the_version_grows_with_a_change_through_a_view():
    tensor = torch.zeros(2)
    before = upstream.version(tensor)
    tensor[1:].add_(1)
    assert upstream.version(tensor) > before
    with torch.inference_mode():
        assert upstream.version(torch.zeros(2)) is None


@pytest.mark.parametrize("arguments", [("meta",), (torch.float16,), ("meta", torch.float16)])
def test_to_s_arguments_are_parsed_as_a_tensor_parses_them(arguments):
    device, dtype = upstream.parse_to(*arguments)
    moved = torch.zeros(1).to(*arguments)
    assert (device or torch.device("cpu"), dtype or torch.float32) == (moved.device, moved.dtype)


def test_an_unchecked_tensordict_is_like_a_checked_one():
    value, device = torch.zeros(2), torch.device("cpu")
    made = upstream.new_tensordict({"a": value}, torch.Size([2]), device, ["time"])
    assert (made["a"] is value, made.batch_size, made.device, made.names) == (True, (2,), device, ["time"])
    assert made.set("b", torch.ones(2)).clone()[1]["b"] == 1


def test_entries_are_live():
    tensordict = TensorDict()
    upstream.entries(tensordict)["a"] = torch.ones(())
    assert tensordict["a"] == 1


def test_a_declared_device_is_reported():
    tensordict = TensorDict(a=torch.ones(()))
    upstream.declare_device(tensordict, torch.device("cpu"))
    assert tensordict.device == torch.device("cpu")


def test_the_choices_of_a_choice():
    assert upstream.choices(Choice([Unbounded(2), Unbounded(2)])) == [Unbounded(2)] * 2


def test_the_holder_is_the_compose_and_then_the_env():
    inner = Transform()
    assert upstream.holder(inner) is None
    env = TransformedEnv(GymnasiumEnv("Pendulum-v1"), Compose(inner))
    assert upstream.holder(inner) is env.transform
    assert upstream.holder(env.transform) is env


def test_torchrl_s_eval_on_attaching_is_told_from_the_user_s():
    calls = []

    class Probe(Transform):
        def train(self, mode=True):
            calls.append(upstream.is_being_attached())
            return self

    env = TransformedEnv(GymnasiumEnv("Pendulum-v1"), Compose(Probe()))
    env.append_transform(Probe()).insert_transform(0, Probe())
    assert len(calls) >= 3 and all(calls)
    calls.clear()
    env.eval()
    env.train(False)
    env.transform.eval()
    assert calls == [False] * 9


def test_a_plain_module_becomes_a_policy():
    env, network = GymnasiumEnv("Pendulum-v1"), torch.nn.Linear(3, 1)
    acted = upstream.as_policy(network, env, trusted=False)(env.reset())
    assert torch.equal(acted["action"], network(acted["observation"]))


def test_advance_runs_the_hooks_that_a_stock_rollout_runs():
    class Marker(Transform):
        def _post_step_mdp_hooks(self, stored, following):
            return stored.set("marked", torch.ones(())), following

    env = TransformedEnv(GymnasiumEnv("Pendulum-v1"), Marker())
    stored, following = upstream.advance(env, env.rand_step(env.reset()))
    assert "marked" in stored and "marked" in env.rollout(2)
    assert torch.equal(following["observation"], stored["next", "observation"])
