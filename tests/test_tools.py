"""TorchRL's tools with our env and collector: each example of docs/tools.md, and the variants that it names."""

import re
from pathlib import Path

import pytest
import torch
from packaging.version import Version
from torchrl.data import LazyTensorStorage, TensorDictPrioritizedReplayBuffer
from torchrl.envs import ExplorationType, set_exploration_type

import torchrl_devicekit as dk
from tests.training.test_evaluation import WINS

ROOT = Path(__file__).parents[1]
_, *PARTS = re.split(r"^#+ ", (ROOT / "docs/tools.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
EXAMPLES = {part.partition("\n")[0]: "".join(re.findall(r"```python\n(.*?)```", part, re.DOTALL)) for part in PARTS}
SCRIPTS_TORCH = re.search(r"TORCH:-([\d.]+)", (ROOT / "scripts/install").read_text())[1]

pytestmark = pytest.mark.filterwarnings("ignore:.*Trainer is an experimental", "ignore::FutureWarning")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the page's setup and then the given code, in an empty folder, and returns the names that they bind."""
    monkeypatch.chdir(tmp_path)

    def run(*sources):
        exec("\n".join([EXAMPLES["TorchRL's tools"], *sources]), names := {})
        return names

    return run


def read_scalars(name):
    lines = Path(f"logs/pendulum/scalars/{name}.csv").read_text().splitlines()
    return {int(step): float(value) for step, value in (line.split(",") for line in lines)}


def load_videos():
    return [torch.load(path) for path in sorted(Path("logs/pendulum/videos").glob("film_*.pt"))]


def test_each_example_has_a_test():
    source = Path(__file__).read_text()
    assert [title for title in EXAMPLES if f'EXAMPLES["{title}"]' not in source] == []


@pytest.mark.one_device
def test_a_logger_gets_the_raw_returns(accelerator, run):
    batch = run(EXAMPLES["Loggers"])["batch"]
    returns = read_scalars("return")
    assert list(returns) == [20, 40] and returns[40] == pytest.approx(batch["next", "reward"].sum().item())


@pytest.mark.one_device
def test_a_video_is_recorded_and_its_frames_stay_on_the_host(accelerator, run):
    names = run(EXAMPLES["Loggers"], EXAMPLES["Videos"])
    (video,) = load_videos()
    assert video.shape == (1, 4, 3, 500, 500) and not torch.equal(video[0, 0], video[0, -1])
    assert "pixels" not in names["filmed"].reset()


@pytest.mark.one_device
def test_an_evaluation_has_a_row_for_each_episode(accelerator, run):
    assert run(EXAMPLES["Evaluation"])["episodes"]["length"].tolist() == [[20]] * 5


def test_the_evaluator_does_not_favour_the_short_episodes_of_a_batch(run):
    coins = "from tests.training.test_evaluation import Coin\nfilmed = dk.make_env(Coin, num_envs=10, seed=7)"
    example = EXAMPLES["Evaluator"].replace(
        "policy, num_trajectories=1, max_steps=4", "policy, num_trajectories=10, max_steps=9"
    )
    names = run(EXAMPLES["Loggers"], coins, "policy = filmed.rand_action", example)
    assert names["metrics"]["eval/reward"] == pytest.approx(10 * sum(WINS))


@pytest.mark.one_device
def test_the_evaluator_scores_and_films_an_episode_and_leaves_the_statistics_alone(accelerator, run):
    names = run(EXAMPLES["Loggers"], EXAMPLES["Videos"], "before = normalizer.mean()", EXAMPLES["Evaluator"])
    assert names["metrics"]["eval/episode_length"] == 4 and read_scalars("evaluation")[40] < 0
    assert len(load_videos()) == 2 and torch.equal(names["normalizer"].mean(), names["before"])


@pytest.mark.one_device
@pytest.mark.parametrize("collector", ["env, policy", "make, policy, workers=1"])
def test_a_trainer_trains_and_its_state_holds_the_statistics(accelerator, run, collector):
    names = run(
        EXAMPLES["Loggers"],
        "before = network[0][0].weight.clone()",
        "make = lambda: dk.make_env('Pendulum-v1', transforms=[dk.NormalizeObservation(), RewardSum()])",
        EXAMPLES["Trainers"].replace("env, policy", collector).replace("trainer.train()", ""),
    )
    trainer, saved = names["trainer"], []
    trainer.register_op(
        "post_steps", lambda: saved.append((trainer.state_dict(), trainer.collector.env.transform[0].mean()))
    )
    trainer.train()
    assert trainer.collected_frames == 40 and not torch.equal(names["network"][0][0].weight, names["before"])
    resumed = run(EXAMPLES["Loggers"], EXAMPLES["Trainers"].replace("trainer.train()", ""))
    state, mean = saved[-1]
    resumed["trainer"].load_state_dict(state)
    assert torch.equal(resumed["normalizer"].mean(), mean)


@pytest.mark.one_device
@pytest.mark.parametrize(("workers", "shape"), [(0, (2, 10)), (1, (1, 2, 10))])
def test_hydra_builds_the_env_and_the_collector(accelerator, run, workers, shape):
    pytest.importorskip("hydra")
    batch = run(EXAMPLES["Hydra"].replace("workers: 0", f"workers: {workers}"))["configured_batch"]
    assert (batch.shape, batch.device) == (shape, accelerator) and "episode_reward" in batch["next"]


def test_torchrls_own_collector_config_takes_make_collector_as_its_target():
    instantiate = pytest.importorskip("hydra.utils").instantiate
    from omegaconf import OmegaConf
    from torchrl.trainers.algorithms.configs import CollectorConfig

    config = OmegaConf.to_container(OmegaConf.structured(CollectorConfig))
    env = {"_target_": "torchrl_devicekit.make_env", "_partial_": True, "env": "Pendulum-v1"}
    config.update(_target_="torchrl_devicekit.make_collector", create_env_fn=env, frames_per_batch=10)
    collector = instantiate(config)
    assert collector.act_on == "cpu" and next(iter(collector)).shape == (10,)


@pytest.mark.one_device
def test_the_onnx_file_gives_the_policys_action_for_a_raw_observation(accelerator, run):
    pytest.importorskip("onnxscript"), pytest.importorskip("onnxruntime")
    names = run("env.rollout(20)", EXAMPLES["ONNX"])
    normalized = (names["observation"] - names["normalizer"].mean()) / names["normalizer"].std()
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = names["policy"](observation=normalized.float().to(accelerator))[-2]
    assert names["action"] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("simulation", ["cuda"], indirect=True)
def test_the_observations_of_a_simulator_on_the_gpu_stay_there(simulation, run):
    collector = run(EXAMPLES["Simulators on the GPU"])["collector"]
    simulation.reset_counts()
    batch = next(iter(collector))
    assert (collector.act_on, batch.device, batch.shape) == ("device", simulation.device, (64, 8))
    assert simulation.counts.bytes_down <= 3 * batch.numel()  # The three done flags.
    torch.testing.assert_close(batch["next", "observation"], batch["observation"] + 0.1 * batch["action"])


@pytest.mark.one_device
@pytest.mark.skipif(
    Version(torch.__version__).public != SCRIPTS_TORCH,
    reason="TorchRL's C++ extension loads only beside the torch that it was built for.",
)
def test_prioritised_replay_works_beside_the_torch_that_the_scripts_install(accelerator):
    buffer = TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(16), batch_size=50)
    batch = next(iter(dk.make_collector(dk.make_env("Pendulum-v1"), None, frames_per_batch=16)))
    buffer.update_priority(buffer.extend(batch.cpu()), 1e9 * (torch.arange(16) == 5) + 1e-3)
    torch.testing.assert_close(buffer.sample().to(accelerator)["observation"], batch["observation"][5].expand(50, 3))
