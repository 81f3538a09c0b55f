"""PettingZoo envs, parallel or turn-based, under the keys of TorchRL's ``PettingZooWrapper``."""

from torchrl_devicekit.libs.pettingzoo.env import PettingZooEnv
from torchrl_devicekit.libs.pettingzoo.game import is_pettingzoo, is_turn_based

__all__ = ["PettingZooEnv", "is_pettingzoo", "is_turn_based"]
