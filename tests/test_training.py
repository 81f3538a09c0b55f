"""Whole runs of stock losses and buffers: train, evaluate, save, resume and export."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer
from torchrl.envs import ExplorationType, RewardSum, set_exploration_type
from torchrl.modules import MLP, EGreedyModule, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.objectives import ClipPPOLoss, DQNLoss, SACLoss, SoftUpdate
from torchrl.objectives.value import GAE

import torchrl_devicekit as dk
from tests.runs import assert_on, assert_same
from torchrl_devicekit import checkpoint

FORMAT, FRAMES = {"kind": "run", "version": 1}, 32


def mlp(inputs, outputs):
    return MLP(inputs, outputs, num_cells=[16])


class Run:
    """What the algorithms share. ``parts`` is all that a checkpoint holds."""

    name = "InvertedPendulum-v5"  # Its observations are float64.

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.normaliser = dk.NormalizeObservation(clip=2)
        self.env = dk.make_env(self.name, transforms=[RewardSum(), self.normaliser, dk.NormalizeReward()], seed=seed)
        self.evaluation = dk.make_env(self.name, transforms=[self.normaliser.clone().eval()])
        self.parts = {"env": self.env}
        self.collector = dk.make_collector(self.env, self.build(self.env.action_spec), frames_per_batch=FRAMES)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 1e-2)
        self.parts.update(loss=self.loss, optimizer=self.optimizer)

    def gaussian_actor(self, spec):
        head = TensorDictModule(nn.Sequential(mlp(4, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
        bounds = {"low": -3.0, "high": 3.0}
        options = {"distribution_class": TanhNormal, "distribution_kwargs": bounds, "return_log_prob": True}
        return ProbabilisticActor(head, ["loc", "scale"], spec=spec, **options).to(spec.device)

    def train(self, batches):
        for _, batch in zip(range(batches), self.collector, strict=False):
            assert_on(batch, self.env.device)
            for sample in self.samples(batch):
                sum(value for key, value in self.loss(sample).items() if key.startswith("loss")).backward()
                self.optimizer.step()
                self.optimizer.zero_grad()

    def evaluate(self):
        self.evaluation.set_seed(100)
        with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
            return self.evaluation.rollout(10, self.actor)


class PPO(Run):
    def build(self, spec):
        self.actor, critic = self.gaussian_actor(spec), ValueOperator(mlp(4, 1)).to(spec.device)
        self.loss = ClipPPOLoss(self.actor, critic).to(spec.device)
        self.advantage = GAE(gamma=0.99, lmbda=0.95, value_network=critic, device=spec.device)
        return self.actor

    def samples(self, batch):
        return self.advantage(batch).split(FRAMES // 2)


class OffPolicy(Run):
    def __init__(self, seed):
        super().__init__(seed)
        self.loss.make_value_estimator(gamma=0.99, device=self.env.device)
        self.targets = SoftUpdate(self.loss, tau=0.1)
        storage = LazyTensorStorage(200, device=self.env.device)
        self.buffer = self.parts["buffer"] = TensorDictReplayBuffer(storage=storage, batch_size=16)

    def samples(self, batch):
        self.buffer.extend(batch)
        for _ in range(2):
            yield self.buffer.sample()
            self.targets.step()


class SAC(OffPolicy):
    def build(self, spec):
        self.actor = self.gaussian_actor(spec)
        self.loss = SACLoss(self.actor, ValueOperator(mlp(5, 1), ["observation", "action"]).to(spec.device))
        return self.actor


class DQN(OffPolicy):
    name = "CartPole-v1"

    def build(self, spec):
        self.actor = QValueActor(mlp(4, 2), spec=spec).to(spec.device)
        self.loss = DQNLoss(self.actor, action_space=spec)
        return TensorDictSequential(self.actor, EGreedyModule(spec, device=spec.device))


def weights(run):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in run.actor.parameters()])


def count(run):
    return run.env.state_dict()["NormalizeReward.0.reward.count"].item()


@pytest.mark.one_device
@pytest.mark.parametrize("algorithm", [PPO, SAC, DQN])
def test_a_run_trains_evaluates_resumes_and_exports(accelerator, algorithm, tmp_path):
    first = algorithm(seed=0)
    untrained = weights(first)
    first.train(3)
    assert weights(first).isfinite().all()
    assert not torch.equal(weights(first), untrained)

    statistics, episode = first.env.state_dict(), first.evaluate()
    torch.testing.assert_close(first.env.state_dict(), statistics, rtol=0, atol=0)

    checkpoint.save(tmp_path / "run.pt", {name: part.state_dict() for name, part in first.parts.items()}, **FORMAT)
    second, saved = algorithm(seed=1), checkpoint.load(tmp_path / "run.pt", **FORMAT)
    if isinstance(second, OffPolicy):
        second.buffer.add(TensorDict())  # A stock storage that is still lazy would keep the file's host tensors.
    for name, part in second.parts.items():
        part.load_state_dict(saved[name])
    assert_same(second.evaluate(), episode)
    if isinstance(second, OffPolicy):
        assert_same(second.buffer[:], first.buffer[:])
    second.train(1)
    assert count(second) == pytest.approx(4 * FRAMES, abs=1e-3)
    assert {state["step"].item() for state in second.optimizer.state.values()} == {8}
    assert not torch.equal(weights(second), weights(first))

    episode = second.evaluate().cpu()
    raw = dk.make_env(algorithm.name, device="cpu", seed=100).reset()["observation"]
    whole = TensorDictSequential(second.normaliser.to_observation_norm(), second.actor.cpu()).select_out_keys("action")
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        program = torch.export.export(whole, (), kwargs={"observation": torch.zeros(4)})
    torch.export.save(program, tmp_path / "policy.pt2")
    action = torch.export.load(tmp_path / "policy.pt2").module()(observation=raw)
    assert_same(TensorDict(action=action), episode[0].select("action"), tolerance=1e-4)
