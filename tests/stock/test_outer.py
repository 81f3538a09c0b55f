"""A stock ``TransformedEnv`` around ours, and the stock tools that go past it."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
import torchrl.envs as stock
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, Evaluator
from torchrl.envs import Compose, TransformedEnv
from torchrl.record import CSVLogger, VideoRecorder

import torchrl_devicekit as dk
from tests import zoo
from tests.runs import assert_same, counting_policy, roll
from tests.state.test_wrapper_statistics import normalised

pytestmark = pytest.mark.filterwarnings("ignore:Nested TransformedEnvs")


class Subclass(TransformedEnv):
    pass


def shift(loc):
    return stock.ObservationNorm(torch.full((3,), loc), torch.ones(3), in_keys=["observation"])


WRAPS = {
    "without_state": lambda env, own: TransformedEnv(env, stock.StepCounter()),
    "one_transform": TransformedEnv,
    "compose": lambda env, own: TransformedEnv(env, Compose(stock.InitTracker(), own)),
    "appended": lambda env, own: TransformedEnv(env, stock.InitTracker()).append_transform(own),
    "merged": lambda env, own: TransformedEnv(TransformedEnv(env, stock.InitTracker()), own),
    "nested": lambda env, own: TransformedEnv(TransformedEnv(env, own), stock.InitTracker(), auto_unwrap=False),
    "subclass": lambda env, own: TransformedEnv(Subclass(env, own), stock.InitTracker()),
    "normaliser": lambda env, own: TransformedEnv(env, dk.NormalizeReward()),
    "trajectory_counter": lambda env, own: TransformedEnv(env, stock.TrajCounter()),
    "frame_skip": lambda env, own: dk.make_env(TransformedEnv(env, own), frame_skip=2),
}


def make(wrap, loc=0.0):
    normaliser = dk.NormalizeObservation()
    return WRAPS[wrap](dk.make_env("Pendulum-v1", seed=0, transforms=[normaliser]), shift(loc)), normaliser


def replay(env):
    env.eval().set_seed(9)
    return roll(env, counting_policy(env), steps=3)


@pytest.mark.parametrize("wrap", WRAPS)
def test_it_saves_and_loads_our_state_and_its_own(mps, wrap, tmp_path):
    (saved, statistics), (fresh, loaded) = make(wrap, 5.0), make(wrap)
    saved.rollout(5)
    torch.save(saved.state_dict(), tmp_path / "env.pt")
    fresh.load_state_dict(torch.load(tmp_path / "env.pt", weights_only=True))
    assert torch.equal(loaded.mean(), statistics.mean())
    assert_same(replay(fresh), replay(saved))


@pytest.mark.parametrize("wrap", WRAPS)
def test_it_freezes_and_trains_our_statistics(wrap):
    env, normaliser = make(wrap)
    env.rollout(3)
    before = normaliser.mean().clone()
    assert env.eval() is env
    env.rollout(3)
    assert torch.equal(normaliser.mean(), before)
    assert env.train() is env
    env.rollout(3)
    assert not torch.equal(normaliser.mean(), before)


def test_a_wrapper_without_state_and_the_env_within_load_each_other_s_state():
    (wrapper, statistics), (other, loaded) = make("without_state"), make("without_state")
    wrapper.rollout(5)
    other.base_env.load_state_dict(wrapper.state_dict())
    assert torch.equal(loaded.mean(), statistics.mean())
    wrapper.rollout(5)
    other.load_state_dict(wrapper.base_env.state_dict())
    assert torch.equal(loaded.mean(), statistics.mean())


def test_a_subclass_still_saves_and_loads_in_its_own_way():
    class Leveled(TransformedEnv):
        level = 0

        def state_dict(self):
            return {"level": self.level}

        def load_state_dict(self, state):
            self.level = state["level"]

    saved, fresh = (Leveled(dk.make_env("Pendulum-v1", normalize_obs=True)) for _ in range(2))
    saved.level = 3
    saved.rollout(3)
    fresh.load_state_dict(saved.state_dict())
    assert fresh.level == 3 and torch.equal(fresh.base_env.transform[0].mean(), saved.base_env.transform[0].mean())


def test_its_class_its_transform_and_its_keys_stay():
    env, _ = make("one_transform")
    assert (type(env), type(env.transform)) == (TransformedEnv, stock.ObservationNorm)
    assert {key for key in env.state_dict() if not key.startswith("base_env.")} == set(shift(0.0).state_dict())
    assert list(env.transform.state_dict()) == list(shift(0.0).state_dict())
    assert [type(part) for part in make("merged")[0].transform] == [stock.InitTracker, stock.ObservationNorm]


@pytest.mark.filterwarnings("error", "ignore:Using the CPU")
def test_a_state_of_its_own_transform_alone_loads_and_says_what_it_lacks():
    plain = TransformedEnv(dk.make_env("Pendulum-v1"), shift(0.0))
    plain.load_state_dict(shift(1.0).state_dict())
    env, _ = make("one_transform")
    with pytest.warns(UserWarning, match="nothing for the env from make_env"):
        env.load_state_dict(shift(1.0).state_dict())
    assert plain.transform.loc.tolist() == env.transform.loc.tolist() == [1, 1, 1]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_is_joined_to_its_own_env(duplicate):
    env, normaliser = make("compose")
    assert not duplicate(env).eval().base_env.transform[0].training
    assert normaliser.training


def test_a_stock_env_around_another_is_left_alone():
    dk.make_env("Pendulum-v1")
    assert "state_dict" not in vars(TransformedEnv(stock.GymEnv("Pendulum-v1"), shift(0.0)))


@pytest.mark.parametrize("kind", [Collector, dk.make_collector])
@pytest.mark.parametrize(("wrap", "limit"), [(None, 4), ("one_transform", None), ("compose", 4)])
def test_a_collector_saves_the_state_of_all_layers(kind, wrap, limit):
    def build(loc):
        env, normaliser = make(wrap or "one_transform", loc)
        policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
        return kind(env if wrap else env.base_env, policy, frames_per_batch=6, max_frames_per_traj=limit), normaliser

    (saved, statistics), (fresh, loaded) = build(5.0), build(0.0)
    saved.next()
    fresh.load_state_dict(saved.state_dict())
    assert torch.equal(loaded.mean(), statistics.mean())
    assert_same(replay(fresh.env), replay(saved.env))


class Film(zoo.ZooEnv):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"

    def render(self):
        return torch.full((8, 8, 3), self.t, dtype=torch.uint8).numpy()


@pytest.mark.parametrize("kind", [None, dk.make_collector])
@pytest.mark.parametrize("wrap", [None, "without_state", "appended"])
def test_an_evaluator_writes_one_video_for_each_evaluation(mps, tmp_path, kind, wrap):
    recorder = VideoRecorder(CSVLogger("run", log_dir=str(tmp_path), video_format="pt"), tag="film", skip=1)
    env = dk.make_env(Film, from_pixels=True, pixels_only=False, transforms=[recorder])
    env = WRAPS[wrap](env, stock.RewardSum()) if wrap else env
    evaluator = Evaluator(env, env.rand_action, num_trajectories=1, max_steps=3, collector_cls=kind)
    for step in (1, 2):
        evaluator.evaluate(step=step)
    evaluator.shutdown()
    assert sorted(path.name for path in tmp_path.rglob("*.pt")) == ["film_1.pt", "film_2.pt"]


def stock_chain():
    cast = stock.DoubleToFloat(in_keys=["observation"], in_keys_inv=["action"])
    return [stock.ObservationNorm(in_keys=["observation"]), cast, stock.StepCounter()]


def append_each(env, chain):
    for transform in chain:
        env.append_transform(transform)
    return env


@pytest.mark.parametrize(
    "build",
    [
        lambda env, chain: TransformedEnv(env, Compose(*chain)),
        lambda env, chain: append_each(TransformedEnv(env), chain),
        lambda env, chain: TransformedEnv(env, Compose(chain[0], chain[2])).insert_transform(1, chain[1]),
        lambda env, chain: TransformedEnv(TransformedEnv(env, chain[1]), Compose(chain[0], chain[2])),
        append_each,
    ],
    ids=["composed", "appended", "inserted", "alone", "appended_to_ours"],
)
def test_a_stock_double_to_float_that_names_its_keys_passes_float32(mps, build):
    def run(chain, build):
        env = build(dk.make_env(zoo.ZOO["f64_obs_action"], seed=0), chain)
        torch.manual_seed(0)
        chain[0].init_stats(num_iter=10, reduce_dim=0, cat_dim=0)
        return replay(env)

    assert_same(run(stock_chain(), build), run(stock_chain()[::2], append_each))


def test_a_stock_double_to_float_still_converts_float64_from_the_wrapper():
    widen = stock.DTypeCastTransform(torch.float32, torch.float64, in_keys=["observation"])
    narrow = stock.DoubleToFloat(in_keys=["observation"], out_keys=["single"])
    data = TransformedEnv(dk.make_env("Pendulum-v1", device="cpu"), Compose(widen, narrow)).rollout(2)
    assert data["observation"].dtype == torch.float64
    assert torch.equal(data["single"], data["observation"].float())


@pytest.mark.parametrize("num_envs", [None, 2])
def test_an_evaluator_gives_the_same_returns_with_either_collector(mps, num_envs):
    def evaluate(kind):
        torch.manual_seed(0)
        policy, other = (TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"]).to("mps") for _ in "ab")
        env = dk.make_env("Pendulum-v1", num_envs=num_envs, seed=0)
        evaluator = Evaluator(env, policy, num_trajectories=2, max_steps=4, frames_per_batch=8, collector_cls=kind)
        results = [evaluator.evaluate(), evaluator.evaluate(weights=other)]
        evaluator.trigger_eval()
        results.append(evaluator.wait(timeout=30))
        evaluator.shutdown()
        return [float(result[name]) for result in results for name in ("eval/reward", "eval/episode_length")]

    assert evaluate(dk.make_collector) == pytest.approx(evaluate(None), rel=1e-4)


def test_a_state_that_does_not_fit_raises_torch_s_error_and_assign_is_passed_on():
    env, _ = make("one_transform", 5.0)
    with pytest.raises(RuntimeError, match="size mismatch") as raised:
        env.load_state_dict({**env.state_dict(), "loc": torch.zeros(4)})
    assert isinstance(raised.value, dk.DeviceKitError) and env.transform.loc.tolist() == [5, 5, 5]
    env.load_state_dict({**env.state_dict(), "loc": (loc := torch.ones(3))}, assign=True)
    assert env.transform.loc is loc


@pytest.mark.parametrize("limit", [None, 4])
def test_a_stock_collector_saves_the_statistics_of_wrappers_and_of_sub_envs(limit):
    def build():
        inner = [dk.NormalizeObservation() for _ in range(2)]
        batch = stock.SerialEnv(
            2, [lambda t=t: TransformedEnv(stock.GymWrapper(normalised()), t.clone()) for t in inner]
        )
        policy = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
        return Collector(dk.make_env(batch, device="cpu"), policy, frames_per_batch=8, max_frames_per_traj=limit), inner

    def read(collector, inner):
        return [each.mean.tolist() for each in collector.env.get_attr("obs_rms")], [t.mean().tolist() for t in inner]

    saved, fresh = build(), build()
    saved[0].next()
    assert all(one != other for one, other in zip(read(*fresh), read(*saved), strict=True))
    fresh[0].load_state_dict(saved[0].state_dict())
    assert read(*fresh) == read(*saved)


@pytest.mark.parametrize("wrap", [False, True])
def test_a_stock_collector_can_be_copied_and_is_collected(wrap):
    env, _ = make("compose")
    collector = Collector(env if wrap else env.base_env, None, frames_per_batch=2)
    copied = copy.deepcopy(collector)
    collector.next()
    assert (collector.state_dict()["frames"], copied.state_dict()["frames"]) == (2, 0)
    references = weakref.ref(collector), weakref.ref(env)
    del collector, copied, env
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def evaluate(env, kind=None):
    """Return the messages of the warnings that one evaluation gives."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        evaluator = Evaluator(env, env.rand_action, num_trajectories=1, max_steps=2, collector_cls=kind)
        evaluator.evaluate()
        evaluator.shutdown()
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("kind", [None, dk.make_collector])
@pytest.mark.parametrize("normaliser", [dk.NormalizeObservation, dk.NormalizeReward])
def test_an_evaluator_warns_of_a_normaliser_that_is_not_frozen(kind, normaliser):
    env = dk.make_env("Pendulum-v1", transforms=[training := normaliser()])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*evaluation")
        env.rollout(3)
    assert "evaluation" not in evaluate(dk.make_env("Pendulum-v1", transforms=[training.clone().eval()]), kind)
    for given in (env, TransformedEnv(dk.make_env("Pendulum-v1"), normaliser())):
        assert f"{normaliser.__name__} gathers statistics during an evaluation" in evaluate(given, kind)


@pytest.mark.parametrize("kind", [None, dk.make_collector])
def test_an_evaluator_freezes_a_vec_norm_within_a_wrapper(kind):
    running = stock.VecNormV2(["observation"])
    env = TransformedEnv(dk.make_env("Pendulum-v1", transforms=[running]), stock.InitTracker())
    env.rollout(3)
    before = running.loc["observation"].clone()
    assert not running.frozen
    evaluate(env, kind)
    assert torch.equal(running.loc["observation"], before)


def test_a_continuous_action_that_torchrl_drops_gets_a_warning():
    def build():
        return dk.make_env(
            "Pendulum-v1", device="cpu", transforms=[stock.ActionDiscretizer(5, out_action_key="choice")]
        )

    wrapper = TransformedEnv(build(), stock.InitTracker())
    with pytest.warns(UserWarning, match="continuous action 'action'.*append_transform"):
        assert "action" not in wrapper.rollout(2)
    with pytest.warns(UserWarning, match="stock Collector.*continuous action 'action'.*make_collector"):
        Collector(build(), None, frames_per_batch=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*continuous action")
        appended = build().append_transform(stock.InitTracker()).rollout(4)
        collected = dk.make_collector(wrapper, None, frames_per_batch=4, max_frames_per_traj=3).next()
    for data in (appended, collected):
        torch.testing.assert_close(data["action"], (data["choice"] - 2) * 0.8)
