"""What an env's transforms remember in the middle of an episode can be saved, and restored bit for bit."""

import copy
import io
import random
from collections import defaultdict, deque

import numpy as np
import pytest
import torch
import torchrl.envs as stock
from torchrl.envs import Transform, TransformedEnv

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import assert_same, counting_policy
from tests.transforms.test_exact_state import Clock
from torchrl_devicekit.state.episode_state import check_episode_state, load_episode_state, save_episode_state

pytestmark = pytest.mark.filterwarnings("ignore:.*VecNorm")
OBSERVATION = ["observation"]


class Moody(Transform):
    """Remembers in each way that people do, and adds it all to the observation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("first", None)
        self.register_buffer("total", torch.zeros(()), persistent=False)
        self.steps, self.level, self.recent, self.counts = 0, np.float32(1), deque(maxlen=2), defaultdict(int)
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator(), np.random.RandomState(0)
        self.function = lambda value: value

    def _reset(self, tensordict, tensordict_reset):
        self.first, self.last = tensordict_reset["observation"].clone(), tensordict_reset.select("observation").clone()
        return tensordict_reset

    def _call(self, data):
        value, (numpy, python, own, legacy) = data["observation"], self.generators
        self.steps, self.level, self.total = self.steps + 1, self.level * np.float32(1.1), self.total + 1
        self.recent.append(value.cpu().numpy().copy())
        self.counts["steps", self.steps % 5] += 1
        draws = numpy.random() + python.random() + torch.rand((), generator=own).item() + legacy.rand()
        extra = self.steps + self.level + np.sum(self.recent) + sum(self.counts.values()) + draws
        return data.set("observation", value + self.first + self.last["observation"] + self.total + float(extra))


#: Two chains, since the time that TorchRL takes to work out the specs doubles with each transform that reads them.
CHAINS = {
    "counters": lambda: [
        stock.StepCounter(),
        stock.RandomTruncationTransform(2, 6, prob=0.5),
        stock.TrajCounter(),
        Moody(),
        stock.TimeMaxPool(OBSERVATION, T=2),
    ],
    "statistics": lambda: [
        dk.NormalizeObservation(OBSERVATION),
        dk.NormalizeReward(),
        stock.VecNormV2(OBSERVATION),
        stock.VecNorm(OBSERVATION),
        stock.CatFrames(3, -1, in_keys=OBSERVATION),
    ],
}


def make(chain, side, num_envs):
    options = {"device": "mps", "seed": 0, "num_envs": num_envs}
    if side == "host":
        return dk.make_env(zoo.ZOO["f64_obs_action"], transforms=CHAINS[chain](), **options)
    return dk.make_env(zoo.ZOO["f64_obs_action"], **options).append_transform(stock.Compose(*CHAINS[chain]()))


def run(env, data, steps):
    """The rows of ``steps`` steps, and the input of the next."""
    torch.manual_seed(0)
    policy, rows = counting_policy(env), []
    for _ in range(steps):
        row, data = env.step_and_maybe_reset(policy(data.clone()))
        rows.append(row.clone())
    return torch.stack(rows, -1), data


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_resumes(first, second, catch_up):
    """``catch_up`` brings the second's base env to where the first's is."""
    _, data = run(first, first.reset(), 5)
    state = through_a_file(save_episode_state(first))
    catch_up()
    load_episode_state(second, state)
    load_episode_state(second, through_a_file(save_episode_state(second)))
    assert_same(run(second, data, 9)[0], run(first, data, 9)[0])


def copy_base_env(first, second):
    vars(second.base_env).update(copy.deepcopy({"runner": first.base_env.runner}))
    second.empty_cache()


@pytest.mark.parametrize(
    ("side", "num_envs", "is_reset"), [("host", 2, False), ("host", None, True), ("device", 2, False)]
)
@pytest.mark.parametrize("chain", CHAINS)
def test_an_env_built_anew_goes_on_bit_for_bit(mps, chain, side, num_envs, is_reset):
    first, second = make(chain, side, num_envs), make(chain, side, num_envs)
    if is_reset:
        second.reset()
    assert_resumes(first, second, lambda: copy_base_env(first, second))


def test_float64_state_keeps_its_digits(mps):
    assert_resumes(dk.make_env(Clock((2,))), dk.make_env(Clock((2,))), lambda: None)


def test_the_transforms_in_the_sub_envs_of_a_stock_batch_and_in_a_wrapper_are_covered():
    def build():
        def make_one():
            return TransformedEnv(Clock(), stock.CatFrames(2, -1, in_keys=["time"], out_keys=["frames"]))

        inner = dk.make_env(make_one, num_envs=2, device="cpu")
        return TransformedEnv(inner, stock.CatFrames(2, -1, in_keys=["frames"], out_keys=["more"]))

    assert_resumes(build(), build(), lambda: None)


def test_the_mask_in_the_action_spec_is_restored_in_the_spec_that_a_policy_holds(mps):
    class Masked(Transform):
        def _reset(self, tensordict, tensordict_reset):
            return tensordict_reset.set("action_mask", torch.tensor([False, True]))

    first, second = (dk.make_env("CartPole-v1", transforms=[Masked(), stock.ActionMask()]) for _ in range(2))
    first.reset()
    spec = second.action_spec
    load_episode_state(second, through_a_file(save_episode_state(first)))
    assert spec is second.action_spec and spec.rand((20,))[:, 1].all()


def damage(state):
    label = next(label for label in state["memory"] if "CatFrames" in label)
    return {**state, "memory": {**state["memory"], label: {"frames": ["noise"]}}}


def test_a_check_and_a_refused_state_change_nothing():
    def build():
        chain = [Moody(), dk.NormalizeReward(), stock.CatFrames(3, -1, in_keys=OBSERVATION)]
        return dk.make_env("Pendulum-v1", num_envs=2, device="cpu", seed=0, transforms=chain)

    env, twin, source = build(), build(), build()
    run(source, source.reset(), 4)
    state = save_episode_state(source)
    refused = {
        "lacks.*Moody": save_episode_state(dk.make_env("Pendulum-v1", num_envs=2, device="cpu")),
        "not an encoded value": damage(state),
        "weight.*in excess": {**state, "state_dict": {**state["state_dict"], "weight": torch.ones(1)}},
    }
    data = None
    for _ in ("before the first reset", "in an episode"):
        check_episode_state(env, state)
        for message, bad in refused.items():
            with pytest.raises(dk.DeviceKitError, match=message):
                load_episode_state(env, bad)
        results = []
        for each in (env, twin):
            torch.manual_seed(0)
            results.append(run(each, each.reset() if data is None else data, 3))
        assert_same(results[0][0], results[1][0])
        data = results[0][1]
