"""The Gymnasium wrappers behind ``GymnasiumEnv``'s arguments."""

from __future__ import annotations

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Env, Space, spaces

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.codecs import as_number, parse_array


class RepeatAction(gymnasium.Wrapper):
    """Repeats each action and sums the rewards, stopping where the episode ends."""

    def __init__(self, env: Env, repeats: int) -> None:
        super().__init__(env)
        self.repeats = repeats

    def step(self, action: object) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        total: Any = 0.0
        for _ in range(self.repeats):
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
            total = total + _as_summand(reward)
            if as_number(terminated, "terminated") or as_number(truncated, "truncated"):
                break
        return observation, total, terminated, truncated, info


class Pixels(gymnasium.ObservationWrapper):
    """Observes frames under ``"pixels"``: the env's own observation if that is a frame, or else what it renders.

    Gymnasium's AddRenderObservation cannot be pickled, and a copy of it renders the original.
    """

    def __init__(self, env: Env, only: bool) -> None:
        super().__init__(env)
        own = env.observation_space
        self._renders = not _is_frame(own)
        self._keeps = self._renders and not only
        others = {} if not self._keeps else own.spaces if isinstance(own, spaces.Dict) else {"observation": own}
        self.observation_space = spaces.Dict({**others, "pixels": self._make_frame_space() if self._renders else own})

    def observation(self, observation: Any) -> dict[Any, Any]:
        frame = self.env.render() if self._renders else observation
        if not self._keeps:
            return {"pixels": frame}
        named = isinstance(self.env.observation_space, spaces.Dict)
        return {**(observation if named else {"observation": observation}), "pixels": frame}

    def _make_frame_space(self) -> Space:
        frame = None
        if self.env.render_mode not in (None, "human"):
            self.env.reset()
            frame = self.env.render()
        if not isinstance(frame, np.ndarray):
            raise DeviceKitError(
                f"from_pixels needs an env that renders arrays, but its render_mode is {self.env.render_mode!r} and "
                f"gives {frame!r:.60}. Build it with render_mode='rgb_array'."
            )
        if frame.dtype.kind == "f":
            return spaces.Box(-np.inf, np.inf, frame.shape, frame.dtype.type)
        return spaces.Box(0, 255, frame.shape, np.uint8)


def add_pixels(env: Env, only: bool) -> Env:
    """Return ``env`` with the frames that TorchRL's ``GymEnv(from_pixels=True, pixels_only=only)`` gives."""
    space = getattr(env, "observation_space", None)
    if space is None or (isinstance(space, spaces.Dict) and "pixels" in space.spaces):
        return env
    return Pixels(env, only)


def _as_summand(reward: object) -> Any:
    """Return a vector reward in float64, and any other as a float."""
    array = None if isinstance(reward, float) else parse_array(reward, "reward")
    if array is not None and array.size != 1 and array.dtype.kind in "biuf":
        return array.astype(np.float64)
    return as_number(reward, "reward")


def _is_frame(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or len(space.shape) != 3 or space.shape[-1] != 3:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())
