"""Random actions are legal."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import Composite

import torchrl_devicekit as dk
from tests.libs.test_members import Course
from tests.runs import assert_same, roll

STEPS, KEYS = 30, ["observation", "action_mask"]


class Masked(gymnasium.Env):
    """Of each three choices one is forbidden, in turn. It earns -1 for a forbidden one, and notes all that it gets."""

    def __init__(self, parts=0, key="action_mask", dtype=np.int8, shut=False):
        self.parts, self.key, self.dtype, self.shut, self.taken = parts, key, dtype, shut, set()
        self.action_space = spaces.MultiDiscrete([3] * parts) if parts else spaces.Discrete(3)
        mask = spaces.Box(0, 1, (3 * max(parts, 1),), dtype)
        self.observation_space = spaces.Dict({"observation": spaces.Box(-1, 1, (2,)), key: mask})

    def observe(self):
        self.mask = (np.arange(3) != self.np_random.integers(3, size=(max(self.parts, 1), 1))) & (not self.shut)
        return {"observation": np.zeros(2, np.float32), self.key: self.mask.ravel().astype(self.dtype)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        legal = all(row[choice] for row, choice in zip(self.mask, np.ravel(action), strict=True))
        self.taken |= set(np.ravel(action).tolist())
        return self.observe(), legal - 1.0, self.np_random.random() < 0.2, False, {}


def rollout(env):
    return roll(env, steps=STEPS)


def batch(env, policy=None, kind=dk.make_collector, **options):
    collector = kind(env, policy, frames_per_batch=STEPS * env.batch_size.numel(), **options)
    env.keep = collector  # A collector closes its env as it goes.
    return next(iter(collector))


def warm_up(env, kind=dk.make_collector):
    def stubborn(data):
        return data.update(env.full_action_spec.zero().to(data.device))

    return batch(env, stubborn, kind, init_random_frames=10 * STEPS, trust_policy=True)


def by_hand(env):
    data, rows = env.reset(), []
    for _ in range(STEPS):
        row, data = env.step_and_maybe_reset(env.rand_action(data))
        rows.append(row.clone())
    return torch.stack(rows, -1)


def blind(env):
    """With no data in hand."""
    env.reset()
    return torch.stack([env.step(env.rand_action()).select("next") for _ in range(STEPS)], -1)


def assert_legal(data):
    assert data.shape[-1] == STEPS
    assert not data["next", "reward"].any()


@pytest.mark.one_device
@pytest.mark.parametrize("run", [rollout, batch, warm_up, partial(warm_up, kind=Collector), by_hand, blind])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_every_way_to_act_at_random_obeys_the_mask(accelerator, num_envs, run):
    assert_legal(run(dk.make_env(Masked, device=accelerator, num_envs=num_envs, seed=0)))


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(("parts", "dtype", "num_envs"), [(0, bool, None), (2, np.float64, None), (2, np.int8, 3)])
def test_each_encoding_takes_every_legal_choice_and_no_other(parts, dtype, num_envs, categorical):
    options = {"num_envs": num_envs, "categorical_action_encoding": categorical, "normalize_obs": True}
    env = dk.make_env(partial(Masked, parts, dtype=dtype), device="cpu", seed=0, **options)
    data = rollout(env)
    assert_legal(data)
    assert all(env.action_spec.is_in(step["action"]) for step in data.unbind(-1))
    assert all(taken == {0, 1, 2} for taken in env.get_attr("taken"))


@pytest.mark.parametrize(
    "transform",
    [lambda: envs.RenameTransform(["action_mask"], ["mask"]), lambda: envs.ExcludeTransform("action_mask")],
    ids=["renamed", "left_out"],
)
@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_mask_holds_though_a_transform_hides_it(num_envs, transform):
    assert_legal(rollout(dk.make_env(Masked, device="cpu", num_envs=num_envs, transforms=transform(), seed=0)))


@pytest.mark.one_device
@pytest.mark.parametrize("run", [rollout, batch])
@pytest.mark.parametrize("side", ["host", "device"])
def test_a_mask_under_another_key_holds_with_action_mask(accelerator, side, run):
    env = dk.make_env(Masked(key="legal", dtype=bool), device=accelerator, seed=0)
    env.insert_transform(0 if side == "host" else len(env.transform), envs.ActionMask(mask_key="legal"))
    assert_legal(run(env))


def test_the_draws_are_those_of_the_stock_action_mask():
    ours = dk.make_env(Masked(dtype=bool), device="cpu", seed=0)
    theirs = dk.GymnasiumEnv(Masked(dtype=bool), seed=0).append_transform(envs.ActionMask())
    assert_same(rollout(ours), rollout(theirs))


@pytest.mark.parametrize("num_envs", [None, 2])
def test_the_mask_of_a_stock_gym_env_holds(num_envs):
    assert_legal(rollout(dk.make_env(lambda: envs.GymWrapper(Masked()), device="cpu", num_envs=num_envs, seed=0)))


def test_a_mask_that_allows_nothing_stops_nothing():
    env = dk.make_env(Masked(shut=True), device="cpu")
    rollout(env)
    assert env.get_attr("taken") == ({0, 1, 2},)


@pytest.mark.one_device
@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
@pytest.mark.parametrize(("wrap", "num_envs"), [(False, None), (False, 2), (True, None), (True, 2)])
def test_moves_in_a_turn_based_game_are_legal(accelerator, wrap, num_envs):
    game = pytest.importorskip("pettingzoo.classic.tictactoe_v3").env
    make = (lambda: envs.PettingZooWrapper(game(), use_mask=True)) if wrap else game
    for ends in batch(dk.make_env(make, device=accelerator, num_envs=num_envs))["next", "done"].cpu().view(-1, STEPS):
        assert ends.nonzero().flatten().diff().min() >= 5  # An illegal move ends the game at once.


@pytest.mark.one_device
@pytest.mark.parametrize("options", [{}, {"stateful": False, "include_fen": True}], ids=str)
def test_chess_takes_random_steps(accelerator, options):
    chess = pytest.importorskip("chess")
    options = {"include_fen": True, "include_san": True, **options}
    data, board = roll(dk.make_env(envs.ChessEnv(**options), device=accelerator), steps=6), chess.Board()
    for move, position in zip(data["next", "san"], data["next", "fen"], strict=True):
        board.push_san(move)
        assert board.fen() == position


class Even(envs.EnvBase):
    """Takes even actions alone. With ``masked``, it also forbids 0, of which its sampler is unaware."""

    def __init__(self, masked=False):
        super().__init__(device="cpu")
        inner = dk.GymnasiumEnv(Masked(), categorical_action_encoding=True)
        self.observation_spec = Composite({key: inner.observation_spec[key] for key in KEYS[: 1 + masked]})
        self.action_spec, self.reward_spec, self.masked = inner.action_spec, inner.reward_spec, masked

    def rand_action(self, tensordict=None):
        action = self.full_action_spec.zero().set("action", 2 * torch.randint(2, ()))
        return action if tensordict is None else tensordict.update(action)

    def _reset(self, tensordict=None):
        seen = self.observation_spec.zero()
        return seen.set("action_mask", torch.tensor([0, 0, 1], dtype=torch.int8)) if self.masked else seen

    def _step(self, tensordict):
        legal = tensordict["action"].item() in ((2,) if self.masked else (0, 2))
        return self._reset().update({"reward": torch.tensor([legal - 1.0]), "done": torch.tensor([False])})

    def _set_seed(self, seed):
        pass


@pytest.mark.one_device
@pytest.mark.parametrize(("masked", "num_envs"), [(False, None), (False, 2), (True, None)])
def test_an_env_s_own_sampler_is_used(accelerator, masked, num_envs):
    env = dk.make_env(partial(Even, masked), device=accelerator, num_envs=num_envs)
    for run in (by_hand, batch, by_hand, rollout):  # A batch is collected on the host, and the others are not.
        assert_legal(data := run(env))
        assert data["action"].device == accelerator


def test_an_own_sampler_is_refused_under_a_transform_that_changes_the_actions():
    env = dk.make_env(Course(), device="cpu", transforms=envs.ActionDiscretizer(4))
    with pytest.raises(dk.DeviceKitError, match="Course samples its own actions"):
        env.rollout(2)


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_mask_that_is_declared_as_a_multi_discrete_is_obeyed(num_envs, categorical):
    def make():
        (simulator := Masked(parts=2)).observation_space["action_mask"] = spaces.MultiDiscrete([2] * 6)
        return simulator

    options = {"num_envs": num_envs, "categorical_action_encoding": categorical, "seed": 0}
    env = dk.make_env(make, device="cpu", **options)
    hidden = dk.make_env(make, device="cpu", transforms=[envs.ExcludeTransform("action_mask")], **options)
    for data in (rollout(env), batch(env), rollout(hidden)):
        assert not data["next", "reward"].any()


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize("categorical", [False, True])
def test_a_multi_discrete_action_takes_gymnasium_s_tuple_of_masks(num_envs, categorical):
    class Dials(gymnasium.Env):
        action_space = spaces.MultiDiscrete([3, 2])
        observation_space = spaces.Dict(action_mask=spaces.Tuple([spaces.MultiBinary(3), spaces.MultiBinary(2)]))

        def reset(self, *, seed=None, options=None):
            self.legal = np.random.default_rng(seed).integers([3, 2])
            return {"action_mask": (np.arange(3) == self.legal[0], np.arange(2) == self.legal[1])}, {}

        def step(self, action):
            wrong = (action != self.legal).any()
            return self.reset(seed=int(self.legal.sum()) + 1)[0], -float(wrong), False, False, {}

    env = dk.make_env(Dials, device="cpu", num_envs=num_envs, categorical_action_encoding=categorical, seed=0)
    for data in (env.rollout(10), next(iter(dk.make_collector(env, None, frames_per_batch=10)))):
        assert not data["next", "reward"].any()
