"""``DmEnv``: a ``dm_env.Environment`` as a Gymnasium env, which ``GymnasiumEnv`` then batches, skips and steps.

Shimmy's adapter does not do here. It takes only dm_control's own envs, gives a scalar the shape ``()`` where
``DMControlWrapper`` gives ``(1,)``, and frees the caller's physics when it is closed.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.layers import assign, find_owner

SEED_FIX = "Pass the seed where the env is built, or give the env a method seed(number)."


def is_dm_env(env: object) -> bool:
    """Whether ``env`` is one env of the ``dm_env`` API. EnvPool's pools of that type are batches."""
    library = sys.modules.get("dm_env")
    is_pool = any(kind.__module__.startswith("envpool.") for kind in type(env).__mro__)
    return library is not None and isinstance(env, library.Environment) and not is_pool


class DmEnv(gymnasium.Env):
    """An episode's last step is ``terminated`` if its discount is 0, and otherwise ``truncated``.

    ``info`` holds the step's ``discount``. Attributes that it lacks, such as ``physics``, are the env's.
    """

    def __init__(self, env: Any) -> None:
        self.dm_env = env
        self._action_spec = env.action_spec()
        self.observation_space, self.action_space = _make_space(env.observation_spec()), _make_space(self._action_spec)
        rewards = _make_space(env.reward_spec())
        if rewards.shape != (1,):
            self.reward_space = rewards
        self.render_mode = "rgb_array" if hasattr(env, "physics") else None
        self.metadata = {"render_modes": [self.render_mode] if self.render_mode else []}

    @property
    def seeder(self) -> Callable[[int], Any] | None:
        """What seeds the env, if anything does: the API itself has no such call."""
        env = self.dm_env
        # dm_control's composer envs, then its suite's.
        for owner in (getattr(env, "random_state", None), getattr(getattr(env, "task", None), "random", None), env):
            if callable(seed := getattr(owner, "seed", None)):
                return seed
        return None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise DeviceKitError(f"reset got the options {options!r:.60}, but a dm_env takes none. Leave them out.")
        super().reset(seed=seed)
        if seed is not None and (seeder := self.seeder) is not None:
            seeder(seed % 2**32)
        elif seed is not None:
            # No error: workers and the checker seed every env unasked.
            warnings.warn(f"{type(self.dm_env).__name__} cannot be seeded. {SEED_FIX}", stacklevel=1)
        return _convert_observation(self.dm_env.reset().observation), {"discount": 1.0}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        step = self.dm_env.step(_convert_action(self._action_spec, action))
        if step.first():
            raise DeviceKitError("The env was stepped after its episode had ended. Call env.reset() first.")
        last = bool(step.last())
        terminated = last and not np.any(step.discount)
        observation = _convert_observation(step.observation)
        return observation, step.reward, terminated, last and not terminated, {"discount": step.discount}

    def render(self) -> Any:
        """The view of dm_control's first camera, or of its free one if the model has none."""
        if self.render_mode is None:
            return None
        physics = self.dm_env.physics
        return physics.render(camera_id=0 if physics.model.ncam else -1)

    def close(self) -> None:
        self.dm_env.close()

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute where the env or one of its wrappers has it."""
        allowed = force or find_owner(self.dm_env, name) is not None
        if allowed:
            assign(self.dm_env, name, value)
        return allowed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "dm_env" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dm_env, name)

    def __str__(self) -> str:
        return f"<DmEnv {type(self.dm_env).__name__}>"


def _make_space(spec: Any) -> Space:
    specs = sys.modules["dm_env"].specs
    if isinstance(spec, Mapping):
        return spaces.Dict([(name, _make_space(part)) for name, part in spec.items()])
    if isinstance(spec, (list, tuple)):
        return spaces.Tuple([_make_space(part) for part in spec])
    if isinstance(spec, specs.DiscreteArray):
        return spaces.Discrete(spec.num_values)
    if not isinstance(spec, specs.Array) or spec.dtype.kind not in "biuf":
        raise DeviceKitError(
            f"The env has the spec {spec!r:.80}, expected an Array of numbers, or a dict or tuple of them. "
            "Wrap the env to encode the value or leave it out.",
            code="bad-space",
        )
    if isinstance(spec, specs.BoundedArray):
        low, high = spec.minimum, spec.maximum
    elif spec.dtype.kind in "iu":
        low, high = np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    else:
        low, high = (0, 1) if spec.dtype.kind == "b" else (-np.inf, np.inf)
    low, high = (np.full(spec.shape or (1,), bound, spec.dtype) for bound in (low, high))
    return spaces.Box(low, high, dtype=spec.dtype)


def _convert_observation(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value if value.ndim else value.reshape(1)
    if isinstance(value, Mapping):
        return {name: _convert_observation(part) for name, part in value.items()}
    return np.array([value]) if isinstance(value, (float, np.floating)) else value


def _convert_action(spec: Any, value: Any) -> Any:
    if isinstance(spec, Mapping):
        return {name: _convert_action(part, value[name]) for name, part in spec.items()}
    if isinstance(spec, (list, tuple)):
        parts = [_convert_action(part, item) for part, item in zip(spec, value, strict=True)]
        return type(spec)(*parts) if hasattr(spec, "_fields") else type(spec)(parts)
    return value if spec.shape else spec.dtype.type(np.ravel(value)[0])
