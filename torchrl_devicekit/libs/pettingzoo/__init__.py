"""PettingZoo envs, parallel or turn-based, under the keys of TorchRL's ``PettingZooWrapper``."""
