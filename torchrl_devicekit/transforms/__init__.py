"""TensorDict transforms for the boundary between a base env and a learner."""

from torchrl_devicekit.transforms.device_cast import DeviceCast
from torchrl_devicekit.transforms.double_to_float import DoubleToFloat
from torchrl_devicekit.transforms.float_action import FloatAction
from torchrl_devicekit.transforms.normalize_observation import NormalizeObservation
from torchrl_devicekit.transforms.normalize_reward import NormalizeReward

__all__ = ["DeviceCast", "DoubleToFloat", "FloatAction", "NormalizeObservation", "NormalizeReward"]
