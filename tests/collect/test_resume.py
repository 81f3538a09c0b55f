"""A collector that is saved, built again and loaded goes on as if nothing had happened."""

import copy
import io
import os
import random
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torchrl import envs
from torchrl.data import LazyTensorStorage, ReplayBuffer

import torchrl_devicekit as dk
from tests import zoo
from tests.collect import parts, sample_states, stateful
from tests.collect.parts import IDS, short_env

SAMPLES = Path(__file__).parents[1] / "data"


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def take(collector, count=2):
    torch.manual_seed(1)
    return torch.cat([collector.next().cpu() for _ in range(count)], -1)


def assert_identical(got, want):
    assert set(got.keys(True, True)) == set(want.keys(True, True))
    for key in want.keys(True, True):
        assert torch.equal(got[key], want[key]), key


def frames():
    return envs.CatFrames(2, -1, in_keys=["observation"], out_keys=["frames"])


def ported(device, **options):
    stock = envs.TransformedEnv(envs.GymWrapper(zoo.ZOO["f64_obs"]()), envs.DoubleToFloat())
    return dk.make_env(stock, device=device, **options)


def arcade(device, seed, **options):
    """Without a seed, nothing could replay the episode in whose reset it makes its generators."""
    return dk.make_env(stateful.Arcade, device=device, seed=seed or 0, **options)


ENVS = {
    "one": short_env,
    "serial": partial(short_env, num_envs=3),
    "skipping": partial(short_env, num_envs=2, frame_skip=2),
    "ported": ported,
    "nested generators": arcade,
}
TRANSFORMS = [
    dk.NormalizeObservation,
    dk.NormalizeReward,
    frames,
    envs.RewardSum,
    partial(envs.VecNorm, ["observation", "reward"]),
    partial(envs.TimeMaxPool, ["observation"], ["pooled"], T=3),
]
POLICIES = [lambda env: None, parts.stochastic, parts.gaussian_noise, parts.correlated_noise, parts.lstm, parts.gru]
POLICIES += [partial(stateful.remembering, kind) for kind in stateful.MEMORIES]
OPTIONS = [{}, {}, {"max_frames_per_traj": 3}, {"init_random_frames": 12}, {"reset_at_each_iter": True}]


@pytest.mark.filterwarnings("ignore:.*VecNorm", "error:.*new episode")
@pytest.mark.parametrize("seed", range(3 * len(POLICIES)))
def test_any_run_resumes_bit_for_bit_from_any_batch(mps, seed):
    rng = random.Random(seed)
    name, policy, options = list(ENVS)[seed % len(ENVS)], POLICIES[seed % len(POLICIES)], rng.choice(OPTIONS)
    chain, split = rng.sample(TRANSFORMS, rng.randint(0, 4)), rng.randint(0, 4)
    device, act_on = rng.choice([("cpu", "auto"), ("mps", "cpu"), ("mps", "device")])
    env_seed, steps, stop = rng.choice([None, 5]), rng.choice([1, 3, 5]), rng.randint(0, 4)

    def build():
        env = ENVS[name](device, seed=env_seed, transforms=[make() for make in chain[:split]])
        for make in chain[split:]:
            env.append_transform(make())
        size = steps * env.batch_size.numel()
        return dk.make_collector(env, policy(env), frames_per_batch=size, act_on=act_on, resumable=True, **options)

    first, second, third = build(), build(), build()
    for _ in range(stop):
        first.next()
    second.load_state_dict(through_a_file(first.state_dict()))
    third.load_state_dict(through_a_file(second.state_dict()))
    want = take(first, 15 // steps)
    assert_identical(take(second, 15 // steps), want)
    assert_identical(take(third, 15 // steps), want)
    torch.testing.assert_close(third.env.state_dict(), first.env.state_dict(), rtol=0, atol=0)


def build(device="cpu", policy=parts.stochastic, resumable=True, collector=None, **options):
    options = {"normalize_obs": True, "transforms": [frames()], **options}
    env = short_env(device, **options)
    size = 5 * env.batch_size.numel()
    return dk.make_collector(env, policy(env), frames_per_batch=size, resumable=resumable, **collector or {})


def assert_resumes(make, between=lambda collector: None, into=None):
    first, second = make(), make() if into is None else into
    take(first), between(first)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_identical(take(second), take(first))
    first.shutdown(), second.shutdown()


@pytest.mark.parametrize(
    ("name", "options"), [("Hopper-v5", {"num_envs": 3}), ("Pendulum-v1", {"num_envs": 2, "parallel": True})]
)
def test_real_envs_resume_through_a_checkpoint(mps, tmp_path, name, options):
    def make():
        env = dk.make_env(name, transforms=[dk.NormalizeReward(), frames()], max_steps=17, seed=0, **options)
        return dk.make_collector(env, None, frames_per_batch=24, resumable=True)

    first, second = make(), make()
    take(first)
    dk.checkpoint.save(tmp_path / "run.pt", first.state_dict(), kind="test", version=1)
    second.load_state_dict(dk.checkpoint.load(tmp_path / "run.pt", kind="test", version=1))
    assert_identical(take(second), take(first))
    first.shutdown(), second.shutdown()


def test_a_run_that_has_reached_its_total_frames_can_be_saved_and_extended():
    def make(total, parallel=False):
        return build(policy=lambda env: None, num_envs=2, parallel=parallel, collector={"total_frames": total})

    finished, unbroken, extended = make(20, parallel=1), make(40), make(40)
    take(finished), take(unbroken)
    extended.load_state_dict(finished.state_dict())
    assert_identical(take(extended), take(unbroken))
    env = finished.env
    finished.shutdown()
    assert env.is_closed


def test_saving_changes_nothing_and_recording_changes_no_data():
    def run(resumable):
        torch.manual_seed(0)
        collector = build(resumable=resumable)
        return torch.cat([(collector.state_dict(), collector.next())[1] for _ in range(3)])

    assert_identical(run(True), run(False))


def test_a_running_collector_goes_back_to_a_saved_state():
    used = build()
    take(used, 5)
    assert_resumes(build, into=used)


def test_a_state_resumes_on_another_device(mps):
    assert_resumes(partial(build, "mps", collector={"act_on": "cpu"}), into=build("cpu"))


def test_a_run_resumes_after_an_evaluation_on_its_env_and_after_a_reset():
    assert_resumes(build, between=lambda collector: collector.env.rollout(2))
    assert_resumes(partial(build, num_envs=2), between=lambda collector: collector.reset())


def gravity_curriculum(collector):
    """Changes a setting after each batch, the last one too."""
    collector.env.set_attr("max_speed", 5.0)
    for gravity in (2.0, np.float32(4), 6, 8.0, 3.0):
        collector.next()
        collector.env.set_attr("g", gravity)


def pendulum(kind):
    source = partial(envs.GymEnv, "Pendulum-v1") if kind == "ported" else "Pendulum-v1"
    options = {"num_envs": 2, "parallel": 1} if kind == "parallel" else {}
    return dk.make_env(source, device="cpu", seed=0, max_steps=8, **options)


@pytest.mark.parametrize("kind", ["one", "parallel", "ported"])
def test_a_curriculum_that_set_attr_drives_resumes(kind):
    def make():
        env = pendulum(kind)
        return dk.make_collector(env, None, frames_per_batch=3 * env.batch_size.numel(), resumable=True)

    first, second, third = make(), make(), make()
    gravity_curriculum(first)
    second.load_state_dict(through_a_file(first.state_dict()))
    third.load_state_dict(second.state_dict())
    assert set(third.env.get_attr("g")) == {3} and set(third.env.get_attr("max_speed")) == {5}
    assert_identical(take(third), take(first))
    first.shutdown(), second.shutdown(), third.shutdown()


def test_a_new_episode_keeps_the_settings_and_an_object_is_the_user_s_to_set():
    first, second = (
        dk.make_collector(dk.make_env(Clock, device="cpu"), None, frames_per_batch=2, resumable=True) for _ in range(2)
    )
    first.env.set_attr("rival", "none yet"), first.next()
    first.env.set_attr("level", 3), first.env.set_attr("rival", object()), second.env.set_attr("rival", "its own")
    with pytest.warns(UserWarning, match="new episode"):
        second.load_state_dict(first.state_dict())
    assert second.env.get_attr("level") + second.env.get_attr("rival") == (3, "its own")


class Centered(envs.Transform):
    """Keeps its statistics in an object."""

    def __init__(self):
        super().__init__(in_keys=["reward"], out_keys=["reward"])
        self.moments, self.settings = gym.wrappers.utils.RunningMeanStd(), SimpleNamespace(gain=1)

    def _apply_transform(self, reward):
        self.moments.update(reward.numpy())
        return reward - float(self.moments.mean)


class SavedCentered(Centered):
    def get_extra_state(self):
        return {name: float(value) for name, value in vars(self.moments).items()}

    def set_extra_state(self, state):
        vars(self.moments).update(state)


def test_an_object_in_a_transform_is_saved_by_it_or_named_in_a_warning(recwarn):
    assert_resumes(lambda: build(transforms=[SavedCentered()]))
    assert not [warning for warning in recwarn if "get_extra_state" in str(warning.message)]
    build(transforms=[Centered()]).load_state_dict(other_state(transforms=[Centered()]))
    (message,) = [str(warning.message) for warning in recwarn if "get_extra_state" in str(warning.message)]
    assert message.startswith("Centered.moments is not")


def test_a_masked_policy_resumes():
    def make():
        env = short_env("cpu", "info_action_mask", info_keys=["action_mask"], transforms=[envs.ActionMask()])
        return dk.make_collector(env, parts.epsilon_greedy(env), frames_per_batch=3, resumable=True)

    assert_resumes(make)


def test_a_state_that_a_hook_saves_resumes_and_another_thread_s_has_a_warning():
    states, reached, go_on = [], threading.Event(), threading.Event()

    def hook(batch):
        states.append((first.state_dict(), batch))

    def pause():
        if len(states) == 2:
            reached.set(), first.device_lock.release(), go_on.wait(30), first.device_lock.acquire()

    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    options = {"post_collect_hook": hook, "pre_collect_hook": pause, "replay_buffer": buffer}
    first, second = build(policy=parts.deterministic, collector=options), build(policy=parts.deterministic)
    first.start(), reached.wait(30)
    with pytest.warns(UserWarning, match="new episode"):
        assert "episodes" not in first.state_dict()
    go_on.set(), first.async_shutdown()
    second.load_state_dict({**states[0][0], "policy_state_dict": first.policy.state_dict()})
    assert_identical(second.next(), states[1][1])


def test_loading_leaves_the_global_generators_alone():
    for resumable in (True, False):
        first, second = build(resumable=resumable), build(resumable=resumable)
        take(first)
        before = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        second.load_state_dict(first.state_dict())
        assert (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()) == before


class Clock(gym.Env):
    """Observes its step, and a number that no generator of its own decides if it is ``noisy``."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, noisy=True):
        self.noisy = noisy

    def observe(self):
        return np.array([self.noisy * int.from_bytes(os.urandom(3), "big"), self.time, 0.0])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 1.0, False, False, {}


@pytest.mark.parametrize("noisy", [[True], [True, True], [False, True, False]], ids=str)
def test_only_an_env_that_does_not_come_back_starts_a_new_and_clean_episode(mps, noisy):
    def make():
        flags = iter(noisy)
        env = dk.make_env(lambda: Clock(next(flags)), num_envs=len(noisy), transforms=[frames(), envs.RewardSum()])
        return dk.make_collector(env, parts.lstm(env), frames_per_batch=4 * len(noisy), resumable=True)

    first, second = make(), make()
    earlier = take(first)
    with pytest.warns(UserWarning, match="new episode"):
        second.load_state_dict(first.state_dict())
    got, want, noisy = take(second), take(first), torch.tensor(noisy)
    new = got[noisy][:, 0]
    assert new["is_init"].all() and new[IDS].min() > earlier[IDS].max()
    assert not (new["observation"][:, 1].any() or new["episode_reward"].any() or new["recurrent_state_h"].any())
    assert torch.equal(new["frames"], new["observation"].repeat(1, 2))
    assert_identical(got[~noisy], want[~noisy])


def test_a_replay_that_differs_only_in_a_reward_says_so():
    def make():
        env = dk.make_env(stateful.Novelty(gym.make("Pendulum-v1", max_episode_steps=4)), device="cpu", seed=0)
        return dk.make_collector(env, None, frames_per_batch=3, resumable=True)

    take(first := make())
    with pytest.warns(UserWarning, match="new episode, since step 1 of its replay did not give the saved reward"):
        make().load_state_dict(first.state_dict())


def test_a_library_that_cannot_be_replayed_starts_new_episodes():
    first, second = (
        dk.make_collector(
            dk.make_env(envs.PendulumEnv(), device="cpu", seed=0), None, frames_per_batch=3, resumable=True
        )
        for _ in range(2)
    )
    seen = first.next()
    with pytest.warns(UserWarning, match="new episode, since a PendulumEnv cannot be replayed"):
        second.load_state_dict(through_a_file(first.state_dict()))
    assert second.next()["th"][0] != seen["th"][0]


@pytest.mark.parametrize(("saves", "loads"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("make_env", ENVS.values(), ids=ENVS)
def test_without_the_option_episodes_are_new_clean_and_repeatable(recwarn, make_env, saves, loads):
    def make(resumable):
        env = make_env("cpu", seed=0, transforms=[frames()])
        return dk.make_collector(env, None, frames_per_batch=12 * env.batch_size.numel(), resumable=resumable)

    first, second, third = make(saves), make(loads), make(loads)
    seen = take(first)
    second.load_state_dict(first.state_dict()), third.load_state_dict(first.state_dict())
    got = take(second)
    start = got[..., 0]
    assert not torch.isin(start["observation"], seen["observation"]).all(-1).any()
    assert torch.equal(start["frames"], torch.cat([start["observation"]] * 2, -1))
    assert_identical(take(third), got)
    assert any("new episode" in str(warning.message) for warning in recwarn) == (saves != loads)


@pytest.mark.parametrize("target", ["env", "normaliser", "collector"])
@pytest.mark.parametrize("side", ["host", "device"])
def test_statistics_that_are_loaded_before_the_first_batch_apply_to_its_first_observation(mps, target, side):
    def make(loc):
        norm = envs.ObservationNorm(torch.full((3,), loc), torch.ones(3), in_keys=["observation"])
        env = short_env(transforms=[norm]) if side == "host" else short_env().append_transform(norm)
        collector = dk.make_collector(env, None, frames_per_batch=10)
        return {"env": env, "normaliser": norm, "collector": collector}

    trained, fresh = make(100.0), make(0.0)
    fresh[target].load_state_dict(trained[target].state_dict())
    assert_identical(take(fresh["collector"]).exclude(IDS), take(trained["collector"]).exclude(IDS))


def test_our_normaliser_s_statistics_apply_to_the_first_observation_too():
    (trained := short_env("cpu", normalize_obs=True)).rollout(50, break_when_any_done=False)
    before, after = short_env("cpu", normalize_obs=True), short_env("cpu", normalize_obs=True)
    before.load_state_dict(trained.state_dict())
    want, got = (dk.make_collector(env, None, frames_per_batch=5) for env in (before, after))
    after.load_state_dict(trained.state_dict())
    assert_identical(take(got), take(want))


@pytest.mark.parametrize("target", ["env", "collector"])
def test_loading_between_batches_does_not_end_the_episode(target):
    env = dk.make_env("Pendulum-v1", device="cpu", normalize_obs=True, max_steps=100).append_transform(frames())
    collector = dk.make_collector(env, None, frames_per_batch=5)
    holder = collector if target == "collector" else env
    state, last = holder.state_dict(), collector.next()[-1]
    holder.load_state_dict(state)
    step = collector.next()[0]
    assert step["step_count"] == 5 and torch.equal(step["next", "frames"][:3], last["next", "frames"][3:])


def leaves(value, path=()):
    if not isinstance(value, (dict, list)) or not value:
        return [path]
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return [leaf for key, item in items for leaf in leaves(item, (*path, key))]


def damage(state, path, change):
    state = holder = copy.deepcopy(state)
    for key in path[:-1]:
        holder = holder[key]
    holder.pop(path[-1]) if change is None else holder.__setitem__(path[-1], change(holder[path[-1]]))
    return state


def other_state(**options):
    take(collector := build(**options))
    return collector.state_dict()


def test_a_damaged_or_mismatched_state_is_an_error_that_changes_nothing():
    def start():
        torch.manual_seed(0)
        take(collector := build(num_envs=2))
        return collector

    good, collector = other_state(num_envs=2, seed=9), start()
    paths = random.Random(0).sample(leaves(good["episodes"], ("episodes",)), 20)
    bad = [damage(good, path, None) for path in [*paths[:10], ("frames",), ("policy_state_dict",)]]
    bad += [damage(good, path, lambda value: "nonsense") for path in [*paths[10:], ("episodes",), ("env_state_dict",)]]
    last_weight = ("policy_state_dict", list(good["policy_state_dict"])[-1])
    bad += [
        damage(good, last_weight, lambda value: value[:1]),
        damage(good, ("episodes", "format_version"), lambda v: 2),
    ]
    bad += [{**good, key: value} for key in ("traj_pool", "collector_progress") for value in ("nonsense", {"a": "b"})]
    bad += [{**good, "traj_pool": {}}, {**good, "frames": -1}]
    bad += [None, other_state(num_envs=3), other_state(num_envs=2, transforms=[]), other_state(num_envs=2, max_steps=9)]
    for state in bad:
        with pytest.raises(dk.DeviceKitError):
            collector.load_state_dict(state)
    assert_identical(take(collector), take(start()))


def test_the_error_for_another_num_envs_names_a_fix_that_works():
    state, collector = other_state(num_envs=3), build()
    with pytest.raises(
        dk.DeviceKitError, match=r"size \[3\], but this has .* size \[\].*delete the state's 'episodes'"
    ):
        collector.load_state_dict(state)
    del state["episodes"]
    with pytest.warns(UserWarning, match="new episode"):
        collector.load_state_dict(state)
    assert take(collector).shape == (10,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resumable": "yes"}, "resumable is 'yes'"),
        ({"trajs_per_batch": 2}, "unfinished trajectories"),
        ({"compile_policy": True}, "resumable collector has no compile_policy"),
        ({"env": envs.PendulumEnv}, "needs an env from make_env"),
    ],
)
def test_what_cannot_resume_is_refused(options, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.make_collector(**{"env": lambda: short_env("cpu"), "frames_per_batch": 8, "resumable": True, **options})


@pytest.mark.parametrize("release", ["cf5d5db", "0dbcdeb"])
def test_the_states_of_the_releases_load(release):
    state, collector = torch.load(SAMPLES / f"collector_state_{release}.pt")["state"], sample_states.build()
    collector.load_state_dict(state)
    for key in ("policy_state_dict", "env_state_dict", "frames"):
        torch.testing.assert_close(collector.state_dict()[key], state[key], rtol=0, atol=0)
    assert not collector.next()["step_count"][:, 0].any()


def test_episodes_of_format_1_resume():
    sample, collector = torch.load(SAMPLES / "collector_state_v1.pt"), sample_states.build(resumable=True)
    collector.load_state_dict(sample["state"])
    assert sample["next"]["step_count"][:, 0].any()
    torch.testing.assert_close(collector.next().to_dict(), sample["next"])
