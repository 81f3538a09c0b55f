"""``evaluate`` gives what a plain loop over seeded episodes gives, and leaves training alone."""

import contextlib
import random
import threading
import time
import weakref
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import envs, modules
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type

import torchrl_devicekit as dk
from torchrl_devicekit.training import evaluation

pendulum = partial(dk.make_env, "Pendulum-v1", max_steps=6)


class Coin(gym.Env):
    """Half of its episodes are short and won."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    prize = 100.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wins = bool(self.np_random.random() < 0.5)
        self.left = 2 if self.wins else 7
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        won = self.wins and self.left == 0
        info = {"is_success": won, "word": "won" if won else "lost"}
        return np.zeros(1, np.float32), won * self.prize, self.left == 0, False, info


WINS = [np.random.default_rng(7 + index).random() < 0.5 for index in range(10)]


def actor(env, inputs=3, *layers):
    torch.manual_seed(0)
    return TensorDictModule(nn.Sequential(*layers, nn.Linear(inputs, 1)), ["observation"], ["action"]).to(env.device)


def stochastic(env):
    torch.manual_seed(0)
    body = TensorDictModule(nn.Sequential(nn.Linear(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    return modules.ProbabilisticActor(body, ["loc", "scale"], distribution_class=modules.TanhNormal).to(env.device)


def score(env, policy, episodes=3, **options):
    with contextlib.closing(env):
        return dk.evaluate(env, policy, episodes, seed=7, **options)["return"].flatten().tolist()


def play(act, episodes=3):
    """The returns of a plain loop over Pendulum."""
    env, returns = gym.make("Pendulum-v1"), [0.0] * episodes
    for index in range(episodes):
        observation, _ = env.reset(seed=7 + index)
        for _ in range(6):
            observation, reward, *_ = env.step(act(torch.from_numpy(observation)).detach().numpy())
            returns[index] += reward
    return pytest.approx(returns, rel=1e-5)


@pytest.mark.parametrize(
    "source, options",
    [
        (Coin, {}),
        (Coin, {"num_envs": 4}),
        (Coin, {"num_envs": 12}),
        (Coin, {"num_envs": 3, "parallel": 2}),
        (partial(gym.vector.SyncVectorEnv, [Coin] * 3), {}),
    ],
)
def test_episode_i_has_seed_plus_i_whatever_the_batch(source, options):
    env = dk.make_env(source, info_keys={"is_success": False}, **options)
    with contextlib.closing(env):
        result = dk.evaluate(env, actor(env, 1), seed=7)
    assert result.shape == (10,) and set(result.keys()) == {"return", "length", "is_success"}
    assert result["return"].tolist() == [[100 * wins] for wins in WINS] and result["is_success"].tolist() == WINS
    assert result["length"].tolist() == [[2 if wins else 7] for wins in WINS]


@pytest.mark.parametrize("count", [None, 2])
def test_text_in_info_comes_along(count):
    result = dk.evaluate(dk.make_env(Coin, info_keys={"word": ""}, num_envs=count), None, seed=np.int64(7))
    assert result["word"] == ["won" if wins else "lost" for wins in WINS]


def test_a_plain_module_gets_a_plain_loop_s_returns(accelerator):
    env = dk.make_env("Pendulum-v1", num_envs=2)
    assert score(env, actor(env).module, max_steps=6) == play(actor(env).module.cpu())


@pytest.mark.one_device
def test_nothing_explores(accelerator):
    env = pendulum(num_envs=2)
    policy = actor(env, 3, nn.Dropout(), nn.BatchNorm1d(3, eps=1e-12))
    noisy = TensorDictSequential(policy, modules.AdditiveGaussianModule(env.action_spec[0], device=accelerator))
    with set_exploration_type(ExplorationType.RANDOM):
        assert score(env, noisy) == play(actor(env).module.cpu())
        mean = stochastic(env)[0].module.cpu()
        assert score(pendulum(), stochastic(env)) == play(lambda observation: mean(observation)[0].tanh())
        assert exploration_type() is ExplorationType.RANDOM
    assert all(module.training for module in noisy.modules()) and policy.module[1].num_batches_tracked == 0


@pytest.mark.parametrize("compile_", [partial(torch.compile, backend="eager"), lambda net: net.compile() or net])
def test_a_compiled_network_does_not_explore_either(compile_):
    policy = actor(env := pendulum(device="cpu"), 3, nn.Dropout())
    policy.module = compile_(policy.module)
    assert score(env, policy) == play(actor(env).module) and policy.module.training


def test_other_threads_keep_their_modes():
    def look(*arguments):
        (thread := threading.Thread(target=lambda: seen.append((exploration_type(), policy.training)))).start()
        thread.join()

    policy, seen = actor(env := pendulum()), []
    policy.module.register_forward_hook(look)
    policy.lock = threading.Lock()
    with set_exploration_type(ExplorationType.RANDOM):
        score(env, policy, 1)
    assert seen == [(ExplorationType.RANDOM, True)] * 6


@pytest.mark.parametrize("place", ["main thread", "pause", "device_lock", "hook", "beside a stock collector"])
def test_a_started_collector_draws_and_acts_as_without_an_evaluation(place):
    class Drawing(nn.Module):
        def forward(self, observation):
            time.sleep(0.001)  # The other thread runs meanwhile.
            modes.add(self.training)
            return torch.rand(1) if self.training else torch.zeros(1)

    def run(evaluate):
        buffer, policy = ReplayBuffer(storage=LazyTensorStorage(60)), actor(pendulum(device="cpu"))
        policy.module, kind = Drawing(), Collector if "stock" in place else dk.make_collector
        collector = kind(pendulum(device="cpu"), policy, frames_per_batch=20, total_frames=60, replay_buffer=buffer)
        other, contexts = (
            pendulum(device="cpu"),
            {"pause": collector.pause, "device_lock": lambda: collector.device_lock},
        )
        if place == "hook":
            collector.post_collect_hook = lambda batch: evaluate(other, policy, 2)
        torch.manual_seed(1)
        collector.start()
        if place != "hook":
            with contexts.get(place, contextlib.nullcontext)():
                evaluate(other, policy, 2)
        collector._thread.join()
        collector.shutdown()
        return buffer[:]["action"].tolist()

    modes = set()
    assert run(dk.evaluate) == run(lambda *arguments: None) and modes == {True, False}


def test_an_evaluation_in_another_thread_leaves_the_main_thread_s_generator_alone():
    def act(observation):
        drawn.append(torch.rand(1).item())  # For the main thread, which may draw at this moment.
        return torch.zeros(1)

    env, policy, drawn = pendulum(device="cpu"), TensorDictModule(act, ["observation"], ["action"]), []
    torch.manual_seed(1)
    (thread := threading.Thread(target=dk.evaluate, args=(env, policy, 1))).start()
    thread.join()
    drawn.append(torch.rand(1).item())
    torch.manual_seed(1)
    assert drawn == [torch.rand(1).item() for _ in range(7)]


def test_weights_that_eval_changes_stay_as_they_were():
    class Merging(nn.Linear):  # As a LoRA layer, which adds its update to the weight.
        def train(self, mode=True):
            self.weight.data += 0 if mode else 1
            return super().train(mode)

    before = (layer := Merging(3, 1)).weight.clone()
    score(pendulum(device="cpu"), TensorDictModule(layer, ["observation"], ["action"]), 1)
    assert torch.equal(layer.weight, before)


def test_a_policy_that_draws_and_remembers_is_repeatable_and_stays_as_it_was(accelerator):
    class Wandering(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(1, device=accelerator), persistent=False)
            self.last, self.generator = torch.ones(1, requires_grad=True) * 0, np.random.default_rng(0)

        def forward(self, observation):
            self.steps += 0.1
            self.last += self.generator.random() + np.random.rand() + random.random() + torch.rand(1)
            return (self.steps + self.last.item() + torch.rand(1, device=accelerator)).sin()

    def draw(evaluations):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        results.extend(dk.evaluate(env, policy, 2, max_steps=3)["return"].tolist() for _ in range(evaluations))
        return torch.rand(1).item(), torch.rand(1, device=accelerator).item(), np.random.rand(), random.random()

    env, policy, results = dk.make_env("Pendulum-v1"), Wandering(), []
    assert draw(2) == draw(0) and results[0] == results[1]
    assert (policy.steps.item(), policy.last.item(), policy.generator.random()) == (
        0,
        0,
        np.random.default_rng(0).random(),
    )


def test_an_env_s_later_episodes_do_not_repeat():
    env, starts = pendulum(), []
    for _ in range(2):
        dk.evaluate(env, None, 1)
        starts.append(env.rollout(3)["observation"][0].tolist())
    assert starts[0] != starts[1]


def test_it_takes_the_training_statistics_and_leaves_training_alone(mps):
    def build():
        return pendulum(transforms=[dk.NormalizeObservation(), dk.NormalizeReward()], seed=0)

    def run(evaluations):
        env, other = build(), build()
        collector = dk.make_collector(env, policy := stochastic(env), frames_per_batch=20)
        collector.next()
        parts = [*policy.modules(), *env.modules(), *other.modules()]
        modes = [part.training for part in parts]
        returns = [dk.evaluate(other, policy, 2, statistics=env)["return"] for _ in range(evaluations)]
        assert [part.training for part in parts] == modes
        assert not other.transform[0].mean().any()
        return collector.next().cpu(), returns

    (untouched, _), (batch, returns) = run(0), run(2)
    assert (batch == untouched).all() and torch.equal(*returns)


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"workers": 2, "sync": False}])
def test_a_collector_s_statistics_scale_the_observations(options):
    make = partial(pendulum, device="cpu", normalize_obs=True)
    collector = dk.make_collector(make, policy := actor(make()), frames_per_batch=20, **options)
    collector.next()
    found = [score(make(num_envs=2), policy, statistics=each) for each in (collector, collector.env)]
    mean, std = collector.env.transform[0].mean(), collector.env.transform[0].std()
    collector.shutdown()
    assert found == [play(lambda observation: policy.module(((observation - mean) / std).float()))] * 2


@pytest.mark.parametrize("training", [True, False])
def test_a_clone_keeps_its_mode_and_its_shared_statistics(training):
    (env := pendulum(transforms=[normalizer := dk.NormalizeObservation()])).rollout(6)
    before, other = normalizer.mean(), pendulum(transforms=[clone := normalizer.clone().train(training)])
    assert score(other, actor(env)) == score(pendulum(normalize_obs=True), actor(env), statistics=env)
    assert clone.training == training and torch.equal(normalizer.mean(), before)
    env.rollout(6)
    assert torch.equal(clone.mean(), normalizer.mean())


def test_a_stock_vec_norm_is_loaded_and_frozen():
    def build(**options):
        return pendulum(transforms=[envs.VecNormV2(["observation"], reduce_batch_dims=True)], device="cpu", **options)

    (env := build()).rollout(6)
    policy, other, frozen = actor(env), build(), pendulum(transforms=[env.transform[0].frozen_copy()], device="cpu")
    assert score(other, policy, statistics=env) == score(frozen, policy) != score(pendulum(device="cpu"), policy)
    assert not other.transform[0].frozen


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(transforms=[dk.NormalizeReward()]),
        lambda make: make(transforms=[dk.NormalizeReward(), dk.NormalizeReward(), envs.RewardClipping(-1, 1)]),
        lambda make: make().append_transform(dk.NormalizeReward()),
        lambda make: envs.TransformedEnv(make(transforms=[dk.NormalizeReward()]), envs.StepCounter()),
        lambda make: envs.TransformedEnv(make(), dk.NormalizeReward()),
    ],
)
def test_returns_are_the_env_s_own_rewards(wrap, count):
    env = wrap(partial(dk.make_env, Coin, device="cpu", num_envs=count))
    assert dk.evaluate(env, None, seed=7)["return"].flatten().tolist() == [100 * wins for wins in WINS]
    assert env.rollout(50, break_when_any_done=False)["next", "reward"].max() <= 10


def test_a_later_frame_skip_loses_no_reward():
    scaled, plain = (
        pendulum(transforms=[*first, envs.FrameSkipTransform(2)]) for first in ([dk.NormalizeReward()], [])
    )
    assert score(scaled, actor(scaled)) == pytest.approx(score(plain, actor(plain)))


def test_a_vector_reward_has_a_vector_return():
    class Coins(Coin):
        reward_space, prize = gym.spaces.Box(0, 2, (2,)), np.array([1.0, 2.0])

    result = dk.evaluate(dk.make_env(Coins, num_envs=3, transforms=[dk.NormalizeReward()]), None, seed=7)
    assert result["return"].tolist() == [[wins, 2 * wins] for wins in WINS]


@pytest.mark.parametrize(
    "build",
    [
        lambda make: dk.make_env(make, num_envs=2),
        lambda make: dk.make_env(make, num_envs=2, parallel=True),
        lambda make: envs.SerialEnv(2, make),
    ],
)
def test_a_batch_of_stock_envs_gives_what_one_gives(build):
    make = partial(envs.GymEnv, "Pendulum-v1")
    found, expected = (score(env, actor(env), max_steps=4) for env in (build(make), dk.make_env(make)))
    assert found == pytest.approx(expected, rel=1e-5) and len(set(found)) == 3


@pytest.mark.one_device
@pytest.mark.parametrize("primed", [False, True])
def test_a_recurrent_policy_starts_each_episode_without_memory(primed, accelerator):
    env = pendulum(num_envs=2)
    memory = modules.GRUModule(input_size=3, hidden_size=3, in_key="observation", out_key="features")
    head = TensorDictModule(nn.Linear(3, 1), ["features"], ["action"])
    policy, seen = TensorDictSequential(memory, head), []

    def act(observation):
        seen[:] = [*seen, observation] if len(seen) < 6 else [observation]
        return head.module(memory.gru(torch.stack(seen)[None])[0][0, -1])

    expected = play(act)
    if primed:
        env.append_transform(envs.InitTracker()).append_transform(memory.make_tensordict_primer())
    size = len(env.transform)
    assert score(env, policy.to(accelerator)) == expected and len(env.transform) == size


@pytest.mark.one_device
@pytest.mark.parametrize("shared", [False, True])
def test_a_multi_agent_network_acts_with_its_present_weights(shared, accelerator):
    network = modules.MultiAgentMLP(3, 1, 1, centralized=False, share_params=shared, depth=1, num_cells=4)
    layers = nn.Sequential(nn.Unflatten(-1, (1, 3)), network, nn.Flatten(-2))
    for weight in layers.parameters():
        weight.data *= 2
    expected = play(layers)
    assert score(pendulum(), TensorDictModule(layers, ["observation"], ["action"]).to(accelerator)) == expected


def test_a_masked_policy_takes_legal_actions():
    def choose(mask):
        return mask.float().argmax(-1)

    name = next(name for name in gym.registry if name.startswith("Taxi"))
    env = dk.make_env(name, info_keys=["action_mask"], categorical_action_encoding=True, num_envs=2, max_steps=9)
    assert score(env, TensorDictModule(choose, ["action_mask"], ["action"])) == [-9] * 3  # An illegal one costs 10.


@pytest.mark.parametrize("count", [None, 2])
def test_each_agent_of_a_group_has_its_return(count):
    make = partial(pytest.importorskip("mpe2.simple_adversary_v3").parallel_env, max_cycles=3)
    env, plain, expected = dk.make_env(make, num_envs=count, categorical_action_encoding=True), make(), []
    result = dk.evaluate(env, lambda td: td.update(env.full_action_spec.zero()), 3, seed=7)
    for index in range(3):
        plain.reset(seed=7 + index)
        rewards = [plain.step(dict.fromkeys(plain.agents, 0))[1] for _ in range(3)]
        expected.append([[sum(each[agent] for each in rewards)] for agent in plain.possible_agents])
    expected = torch.tensor(expected).float()
    torch.testing.assert_close(torch.cat([result["adversary", "return"], result["agent", "return"]], 1), expected)
    torch.testing.assert_close(result["return"], expected.sum(1))


def test_observations_are_not_kept():
    def act(observation):
        seen.append(weakref.ref(observation))
        alive.append(sum(each() is not None for each in seen))
        return observation[:1]

    seen, alive = [], []
    score(pendulum(max_steps=20), TensorDictModule(act, ["observation"], ["action"]), 1)
    assert len(alive) == 20 and max(alive) <= 2


def test_an_endless_env_is_cut_at_max_steps_and_is_never_silent(monkeypatch, capsys):
    env = dk.make_env(gym.make("Pendulum-v1").unwrapped)
    assert dk.evaluate(env, None, 2, max_steps=7)["length"].tolist() == [[7], [7]] and not capsys.readouterr().err
    monkeypatch.setattr(evaluation, "LONG_EPISODE", 3)
    monkeypatch.setattr(evaluation, "PROGRESS_SECONDS", 0)
    with pytest.warns(UserWarning, match="pass max_steps"):
        dk.evaluate(pendulum(), None, 2)
    assert "evaluate: 1 of 2 episodes, step 5" in capsys.readouterr().err


def test_an_error_leaves_everything_as_it_was():
    env = pendulum(transforms=[dk.NormalizeObservation(), dk.NormalizeReward()])
    env.rollout(6)
    before = torch.get_rng_state()
    with pytest.raises(ZeroDivisionError):
        dk.evaluate(env, lambda td: 1 / 0)
    assert torch.equal(torch.get_rng_state(), before) and env.transform[0].training and exploration_type() is None


@pytest.mark.parametrize("kind", [dk.make_collector, Collector, partial(Collector, max_frames_per_traj=4)])
def test_an_env_that_an_open_collector_uses_is_refused(kind):
    collector = kind(env := dk.make_env("Pendulum-v1"), None, frames_per_batch=5)
    for each in (env, collector.env, envs.TransformedEnv(env, envs.RewardSum())):
        with pytest.raises(dk.DeviceKitError, match="open collector"):
            dk.evaluate(each, None)
    collector.shutdown(close_env=False)
    assert dk.evaluate(env, None, 1, max_steps=1).shape == (1,)


def normalized_stock_env():
    return envs.TransformedEnv(envs.GymEnv("Pendulum-v1"), dk.NormalizeObservation())


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda: {"env": envs.SerialEnv(1, partial(pendulum, num_envs=2, device="cpu"))}, "seed for each env"),
        (lambda: {"env": dk.make_env(pytest.importorskip("vmas").make_env("balance", 2))}, "seed for each env"),
        (lambda: {"env": dk.make_env(normalized_stock_env, num_envs=2)}, "cannot freeze"),
        (lambda: {"env": dk.make_env(gym.wrappers.NormalizeReward(Coin()))}, "cannot freeze"),
        (lambda: {"env": pendulum(transforms=[envs.VecNormV2(["reward"])])}, "cannot freeze"),
        (lambda: {"statistics": pendulum(normalize_obs=True)}, r"normalisers \[\], expected .*NormalizeObservation"),
        (lambda: {"env": pendulum(normalize_obs=True)}, "no statistics.*as statistics"),
        (lambda: {"env": pendulum(transforms=[envs.VecNormV2(["observation"])])}, "no statistics"),
        (lambda: {"statistics": {}}, "statistics is"),
        (lambda: {"env": Coin()}, "make_env"),
        (lambda: {"policy": "best"}, "policy is"),
        (lambda: {"episodes": 0}, "episodes is"),
        (lambda: {"seed": -1}, "seed is"),
        (lambda: {"max_steps": 0}, "max_steps is"),
    ],
)
def test_what_cannot_be_evaluated_is_refused(arguments, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.evaluate(**{"env": pendulum(), "policy": None, **arguments()})
