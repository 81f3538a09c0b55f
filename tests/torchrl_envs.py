"""A TorchRL env written by hand, as input for ``make_env``."""

import torch
from tensordict import TensorDict
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import EnvBase


class Walk(EnvBase):
    """Keeps its position in the tensordict, as state, and insists on its own dtype and device."""

    def __init__(self, device=None, dtype=torch.float64):
        super().__init__(device=device)
        self.kind, self.place, self.length = dtype, torch.device(device or "cpu"), 4
        self.observation_spec = Composite(position=Unbounded(2, device=device, dtype=dtype), device=device)
        self.state_spec = self.observation_spec.clone()
        self.action_spec = Bounded(-0.1, 0.1, (2,), device=device, dtype=dtype)
        self.reward_spec = Unbounded(1, device=device, dtype=dtype)

    def _set_seed(self, seed):
        self.length = 3 + seed % 4

    def _reset(self, tensordict, **kwargs):
        self.t = 0
        return TensorDict(position=torch.full((2,), 0.5, dtype=self.kind, device=self.place), device=self.device)

    def _step(self, tensordict):
        for key in ("position", "action"):
            assert (tensordict[key].dtype, tensordict[key].device) == (self.kind, self.place), key
        self.t += 1
        position, done = tensordict["position"] + tensordict["action"], self.t >= self.length
        flag = torch.tensor([done], device=self.place)
        return TensorDict(position=position, reward=position[:1] * 2, done=flag, terminated=flag, device=self.device)
