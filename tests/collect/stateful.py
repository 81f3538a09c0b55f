"""Policies that keep state in each way that people do, and ways to tell true data from false."""

import collections
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import Transform
from torchrl.modules import MultiAgentMLP, NoisyLinear

import torchrl_devicekit as dk


def pendulum(device="auto", **options):
    return dk.make_env("Pendulum-v1", device=device, seed=0, **options)


def linear(device="cpu"):
    torch.manual_seed(0)
    return TensorDictModule(nn.Sequential(nn.Linear(3, 1), nn.Tanh()), ["observation"], ["action"]).to(device)


class Extra(nn.Module):
    """A network that also writes one number, which `draw` gives."""

    def __init__(self, state, draw):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.state, self.draw = nn.Linear(3, 1), state, draw

    def forward(self, x):
        return self.net(x).tanh(), torch.as_tensor(self.draw(self, x)).float().reshape(1).to(x.device)

    def on(self, device):
        return TensorDictModule(self, ["observation"], ["action", "extra"]).to(device)


def count_in_dict(net, x):
    net.state["calls"] += 1
    return net.state["calls"]


def count_in_attribute(net, x):
    net.state += 1
    return net.state


def remember_in_tuple(net, x):
    net.state = (x[:1] * 0 + 1 + (0 if net.state is None else net.state[0]), x)
    return net.state[0]


def remember_in_list(net, x):
    net.state.append(x)
    return torch.stack(net.state).sum()


def learn_online(net, x):
    net.state = net.state or torch.optim.Adam(net.net.parameters(), 0.1, foreach=False)
    with torch.enable_grad():
        net.state.zero_grad()
        (loss := net.net(x).square().sum()).backward()
    net.state.step()
    return loss.detach()


STATES = {
    "numpy generator": lambda: Extra(np.random.default_rng(0), lambda net, x: net.state.normal()),
    "torch generator": lambda: Extra(torch.Generator().manual_seed(0), lambda n, x: torch.rand(1, generator=n.state)),
    "dict": lambda: Extra({"calls": 0}, count_in_dict),
    "attribute": lambda: Extra(0, count_in_attribute),
    "deque": lambda: Extra(collections.deque(), lambda net, x: net.state.append(1) or len(net.state)),
    "tuple": lambda: Extra(None, remember_in_tuple),
    "list": lambda: Extra([], remember_in_list),
    "frozen parameter": lambda: Extra(nn.Parameter(torch.zeros(1), False), lambda net, x: net.state.add_(1).clone()),
    "optimiser": lambda: Extra(None, learn_online),
}


def agents(share):
    network = MultiAgentMLP(1, 1, 3, centralized=False, share_params=share, norm_class=None)
    network.register_forward_hook(lambda *arguments: None)  # So that TorchRL's own forward runs.
    return nn.Sequential(nn.Unflatten(-1, (3, 1)), network, nn.Flatten(-2), nn.Linear(3, 1))


NETWORKS = {
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 1)),
    "noisy": lambda: NoisyLinear(3, 1, use_exploration_type=False),
    "agents": lambda: agents(False),
    "agents, shared": lambda: agents(True),
}
if hasattr(torch.jit, "script"):  # Torch 2.16 has no TorchScript.
    NETWORKS["scripted"] = lambda: torch.jit.script(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))


Pair = collections.namedtuple("Pair", ["first", "second"])


class Remembering(nn.Module):
    """A policy for three observations and two actions, which keeps its memory outside its state dict."""

    def __init__(self, kind):
        super().__init__()
        self.layer, self.kind, self.gain = nn.Linear(3, 2), kind, 0.5
        if kind == "buffer":
            self.register_buffer("memory", None, persistent=False)
        else:
            self.memory = None

    def forward(self, x):
        pack, unpack = MEMORIES[self.kind]
        action = (self.layer(x) + (0 if self.memory is None else self.gain * unpack(self.memory))).tanh()
        self.memory = pack(action)
        return action


#: For each kind of memory, how a tensor is put into it and taken out.
MEMORIES = {
    "buffer": (torch.clone, torch.clone),
    "tensor": (torch.clone, torch.clone),
    "tuple": (lambda x: (x * 2, x * 3), sum),
    "named tuple": (lambda x: Pair(x * 2, None), lambda pair: pair.first),
    "dict of lists": (lambda x: {"layers": [x * 2]}, lambda memory: memory["layers"][0]),
}


def remembering(kind, env):
    return TensorDictModule(Remembering(kind), ["observation"], ["action"]).to(env.device)


class Arcade(gym.Env):
    """Makes its generators at the first reset and at each seed, and keeps them in objects, as MinAtar does."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        if seed is not None or not hasattr(self, "game"):
            shared = np.random.RandomState(seed)
            players = [SimpleNamespace(random=np.random.default_rng(seed))]
            self.game = SimpleNamespace(random=shared, level=SimpleNamespace(random=shared), players=players)
        self.steps_left = self.game.level.random.randint(3, 8)
        return self.observe(), {}

    def step(self, action):
        self.steps_left -= 1
        return self.observe(), self.game.random.rand() + action[0], self.steps_left == 0, False, {}

    def observe(self):
        game = self.game
        return np.array([game.random.normal(), game.level.random.normal(), game.players[0].random.normal()])


class Novelty(gym.Wrapper):
    """Pays less for each step that it has ever taken, as MiniGrid's PositionBonus does."""

    visits = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.visits += 1
        return observation, reward + 1 / self.visits, *rest


def column(batches, key, count=3):
    return torch.cat([next(batches)[key].cpu().clone() for _ in range(count)])


class Own(nn.Module):
    """A network of the user's own class. `also(self, x)` is added to its output."""

    def __init__(self, also=lambda self, x: 0, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.also = nn.Linear(3, 1), also
        vars(self).update(attributes)

    def forward(self, x):
        return self.layer(x) + self.also(self, x)


class AtReset(Transform):
    """Calls a function before each episode, as parameter noise or a population does."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def _reset(self, tensordict, tensordict_reset):
        self.change()
        return tensordict_reset


def actor(network, device="mps"):
    return TensorDictModule(network, ["observation"], ["action"]).to(device)


def agrees_with_stock(scenario):
    """`scenario(kind)` builds a collector with `kind`, uses it, and returns what it saw."""
    torch.testing.assert_close(scenario(dk.make_collector), scenario(Collector), rtol=1e-4, atol=1e-4)


def assert_acts_on(collector, side, reason=""):
    """For one of our collectors. A stock one passes."""
    if type(collector) is not Collector:
        assert collector.act_on == side and reason in collector.act_on_reason, collector.act_on_reason


def false_rows(batch):
    """The rows of a Pendulum-v1 batch that break the pendulum's own law."""
    before, after = batch["observation"].cpu(), batch["next", "observation"].cpu()
    angle = torch.atan2(before[:, 1], before[:, 0]) + 0.05 * after[:, 2]
    return ((angle.cos() - after[:, 0]).abs() + (angle.sin() - after[:, 1]).abs() > 1e-3).nonzero().flatten().tolist()
