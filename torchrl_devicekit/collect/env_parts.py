"""A collector's env, taken apart for the engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchrl_devicekit.engine import Placement, Stepper, StockStepper
from torchrl_devicekit.engine.placement import Guard
from torchrl_devicekit.env import DeviceEnv
from torchrl_devicekit.transforms.chain import iter_transforms


class LimitedEnv(TransformedEnv):
    """What ``max_frames_per_traj`` puts around a ``DeviceEnv``, whose state and mode are its own too."""

    def state_dict(self, **kwargs: Any) -> Mapping[str, Any]:
        """That of the env within."""
        return self.base_env.state_dict(**kwargs)

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> None:
        """That of the env within."""
        self.base_env.load_state_dict(state_dict, **kwargs)

    def train(self, mode: bool = True) -> LimitedEnv:
        """Set the mode of all transforms."""
        self.base_env.train(mode)
        return super().train(mode)

    def eval(self) -> LimitedEnv:
        """``train(False)``."""
        return self.train(False)


def core_of(env: EnvBase) -> DeviceEnv | None:
    """The ``DeviceEnv`` that ``env`` is or wraps."""
    while isinstance(env, LimitedEnv) or type(env) is TransformedEnv:
        env = env.base_env
    return env if isinstance(env, DeviceEnv) else None


def moves(env: EnvBase) -> int:
    """A number that changes when the :func:`core_of` ``env`` is stepped or reset, or its own base env."""
    core = core_of(env)
    return 0 if core is None else core.moves + vars(core.base_env).get("moves", 0)


def is_stateless(core: DeviceEnv) -> bool:
    """Whether all that the env knows of an episode is in its data."""
    known = core.stepper is not None and not any(isinstance(part, Transform) for part in core.stepper.adapted)
    return known and not core.base_env.batch_locked and next(core.transform.buffers(), None) is None


def layers(env: EnvBase) -> list[EnvBase]:
    """The envs from the :func:`core_of` ``env`` outward."""
    return [env] if isinstance(env, DeviceEnv) else [*layers(env.base_env), env]


def sides(env: EnvBase) -> tuple[list[Transform], list[Transform]]:
    """All transforms before the cast and after it; none if there is no ``DeviceEnv``."""
    core = core_of(env)
    if core is None:
        return [], []
    before, after = core.sides()
    return before, after + [
        transform for layer in layers(env)[1:] for transform in iter_transforms(layer.transform, by_hooks=True)
    ]


class Steppers:
    """Keeps a stepper for as long as its env stays the same."""

    def __init__(self, guard: Guard | None = None) -> None:
        self._guard = guard
        self._known: tuple[list[object], Stepper | StockStepper] | None = None

    def of(self, env: EnvBase) -> Stepper | StockStepper:
        """The stepper for ``env`` on the device where it now is."""
        core = core_of(env)
        if isinstance(env, DeviceEnv) and self._guard is None and (stepper := env.stepper) is not None:
            return stepper
        marks = [env] if core is None else [env, env.input_spec, env.output_spec, core.cast.epoch]
        if (
            self._known is None
            or list(map(id, self._known[0])) != list(map(id, marks))
            or not self._known[1].is_current()
        ):
            self._known = marks, self._build(env, core)
        return self._known[1]

    def _build(self, env: EnvBase, core: DeviceEnv | None) -> Stepper | StockStepper:
        before, after = sides(env)
        if core is None or core.stepper is None or not Stepper.takes(env, core.base_env, before + after):
            return StockStepper(env)
        return Stepper(Placement(env, env.device), core.base_env, before, after, self._guard)
