"""A base env as two functions over flat dicts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.engine.placement import Placement
from torchrl_devicekit.engine.registry import F, register
from torchrl_devicekit.transforms.chain import flatten_specs


@dataclass
class BaseSteps:
    """Each function returns new entries: all of the specs' outputs, but no reward from a reset."""

    step: Callable[[Flat], Flat]
    #: Its argument is empty, or has the masks of the envs to reset.
    reset: Callable[[Flat], Flat]
    #: The keys that a step looks at; ``None`` for the fallback, which is handed all.
    reads: Sequence[Key] | None = None
    #: Returns ``False`` once the env has changed so that these steps must be built anew.
    is_current: Callable[[], bool] = lambda: True


FastPath = Callable[[EnvBase, Placement], BaseSteps | None]

_FAST_PATHS: dict[type, FastPath] = {}


def env_fast_path(*kinds: type) -> Callable[[F], F]:
    """Make a function the fast path of base envs of exactly these types. It returns ``None`` for one it cannot step."""
    return register(_FAST_PATHS, kinds)


def build_base_steps(env: EnvBase, placement: Placement) -> BaseSteps:
    """Return the fast path of ``env``, or else its fallback."""
    fast_path = _FAST_PATHS.get(type(env))
    steps = fast_path(env, placement) if fast_path and not torchrl_compat.has_own_hooks(env) else None
    return steps or build_env_fallback(env, placement)


def build_env_fallback(env: EnvBase, placement: Placement) -> BaseSteps:
    """Step any TorchRL env through its own ``_step`` and ``_reset``."""
    shapes = {key: spec.shape for key, spec in flatten_specs(env.full_done_spec).items()}

    def complete(result: TensorDictBase) -> Flat:
        outputs = placement.flatten(result)
        if all(key in outputs and outputs[key].shape == shape for key, shape in shapes.items()):
            return outputs
        placement.run(torchrl_compat.complete_done, env, result)
        return placement.flatten(result)

    def step(inputs: Flat) -> Flat:
        return complete(placement.run(torchrl_compat.step_base_env, env, placement.nest(inputs)))

    def reset(inputs: Flat) -> Flat:
        return complete(placement.run(torchrl_compat.reset_base_env, env, placement.nest(inputs) if inputs else None))

    return BaseSteps(step, reset)
