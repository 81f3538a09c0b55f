"""Joins a stock ``TransformedEnv`` or ``Collector`` to the ``DeviceEnv`` that it wraps.

TorchRL merges only its own class into a wrapper. Around any other, the wrapper's ``state_dict``, ``load_state_dict``,
``train`` and ``eval`` reach its own transform alone. The functions here take their place on that one object, whose
class must stay TorchRL's, or a further wrapper would not merge with it.
"""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from functools import cache, partial
from typing import Any, TypeGuard

import torch
import torchrl.envs
from tensordict import TensorDictBase
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torchrl.collectors import BaseCollector, Collector
from torchrl.envs import Compose, EnvBase, Transform, TransformedEnv

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.engine.stages import derives_action
from torchrl_devicekit.libs.common.attributes import refuse_assignment
from torchrl_devicekit.state import env_state, wrapper_statistics
from torchrl_devicekit.state.snapshot import restore_on_error
from torchrl_devicekit.state.sub_envs import find_sub_envs
from torchrl_devicekit.stock import lending
from torchrl_devicekit.transforms import DoubleToFloat
from torchrl_devicekit.transforms.chain import find_neighbors, iter_transforms
from torchrl_devicekit.transforms.normalizer import Normalizer

#: What the keys of the wrapped env start with, in the state of a wrapper that has state of its own.
PREFIX = "base_env."
_VERSION = "format_version"


class InnerEnv(TransformedEnv):
    """An env to which each stock wrapper is joined. Torch's hook for that is registered once such an env exists."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _register_hook()
        super().__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, object]) -> None:
        _register_hook()
        super().__setstate__(state)

    def register_collector(self, collector: BaseCollector) -> None:
        """Note the collector that steps this env. TorchRL's collectors call this.

        Args:
            collector: The collector. If it wraps the env, as for ``max_frames_per_traj``, it still saves its state.
        """
        super().register_collector(collector)
        _join_collector(self, collector)


@cache
def _register_hook() -> None:
    register_module_module_registration_hook(_join)


def _join(module: nn.Module, name: str, child: nn.Module | None) -> Transform | None:
    """Torch calls this whenever any module takes a submodule. A result takes the place of ``child``."""
    if name != torchrl_compat.TRANSFORM_SLOT:
        return None
    lending.reattach_taken(module)
    if not _is_wrapper(module):
        return None
    methods = state_dict, load_state_dict, train, eval, reset, append_transform, insert_transform, register_collector
    for method in methods:
        vars(module).setdefault(method.__name__, partial(method, module))
    transform = accept_float32(child)
    if transform is not child:
        transform.set_container(module)
    if any(map(_has_dump, module.base_env.modules())):
        first = next(iter_transforms(transform), transform)
        vars(first)["dump"] = partial(_dump, first)
    return transform


def _is_wrapper(module: nn.Module | None) -> TypeGuard[TransformedEnv]:
    if not isinstance(module, TransformedEnv) or isinstance(module, InnerEnv):
        return False
    return any(isinstance(layer, InnerEnv) for layer in list_layers(module))


def state_dict(env: TransformedEnv, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return the state of both envs. A wrapper without state adds no prefix, so the env within can load the result."""
    state, inner = type(env).state_dict(env, *args, **kwargs), env.base_env.state_dict()
    start = kwargs.get("prefix", "")
    if any(key.startswith(start) for key in state) or not isinstance(env.base_env, InnerEnv):
        start += PREFIX
    if _has_state(inner):
        state.update({start + key: value for key, value in inner.items()})
    return state


def load_state_dict(env: TransformedEnv, state_dict: Mapping[str, Any], strict: bool = True, **kwargs: Any) -> None:
    """Load what :func:`state_dict` gave, or a state of the wrapper's own transform alone."""
    own = OrderedDict((key, value) for key, value in state_dict.items() if not key.startswith(PREFIX))
    inner = {key.removeprefix(PREFIX): value for key, value in state_dict.items() if key not in own}
    if not inner and _is_inner_state(env, own):
        own, inner = OrderedDict(), own
    with restore_on_error(env):
        if kwargs or type(env).load_state_dict is not TransformedEnv.load_state_dict:
            # A subclass has its own way to load, and only torch's knows options such as assign.
            type(env).load_state_dict(env, own, **kwargs, **({} if strict else {"strict": False}))
        else:
            env_state.load(env, own, strict)
        if inner:
            env.base_env.load_state_dict(inner, strict=strict)
            env_state.refresh_specs(env)
    if not inner and strict and _has_state(env.base_env.state_dict()):
        warnings.warn(
            "The saved state has nothing for the env from make_env within this TransformedEnv, so its transforms keep "
            "the state that they have. Load theirs with env.base_env.load_state_dict(...), or gather it anew.",
            stacklevel=2,
        )


def _is_inner_state(env: TransformedEnv, state: Mapping[str, Any]) -> bool:
    """Whether ``state`` is that of our env. A normaliser outside a Compose has a version under the same key."""
    return _VERSION in state and not isinstance(env.transform, Normalizer)


def _has_state(state: Mapping[str, Any]) -> bool:
    return bool(state.keys() - {_VERSION})


def train(env: TransformedEnv, mode: bool = True) -> TransformedEnv:
    """Set the mode of both envs' transforms."""
    env.base_env.train(mode)
    return type(env).train(env, mode)


def eval(env: TransformedEnv) -> TransformedEnv:
    """Freeze both envs' transforms."""
    env.base_env.eval()
    return type(env).eval(env)


def reset(env: TransformedEnv, *args: Any, **kwargs: Any) -> TensorDictBase:
    """Start new episodes."""
    refuse_past_assignments(env)
    return type(env).reset(env, *args, **kwargs)


@torch.compiler.disable
def refuse_past_assignments(env: EnvBase) -> None:
    """Take back and refuse an assignment to a simulator's attribute. TorchRL's class gives no way to do so at once."""
    if type(env) is not TransformedEnv or not _is_wrapper(env):  # A subclass has attributes of its own.
        return
    checked = vars(env).setdefault("_checked_attributes", {"training", "cache_specs"})
    for name in vars(env).keys() - checked:
        if not name.startswith("_") and not hasattr(TransformedEnv, name):
            value = vars(env).pop(name)
            refuse_assignment(find_sub_envs(env.base_env), name)
            vars(env)[name] = value
        checked.add(name)


def append_transform(env: TransformedEnv, transform: Transform) -> TransformedEnv:
    """Add a transform, which gets float32."""
    return type(env).append_transform(env, accept_float32(transform))


def insert_transform(env: TransformedEnv, index: int, transform: Transform) -> TransformedEnv:
    """Insert a transform, which gets float32."""
    return type(env).insert_transform(env, index, accept_float32(transform))


def register_collector(env: TransformedEnv, collector: BaseCollector) -> None:
    """Note the collector that steps the wrapper."""
    type(env).register_collector(env, collector)
    _join_collector(env, collector)


def _join_collector(env: TransformedEnv, collector: BaseCollector) -> None:
    """The stock ``Collector`` goes past its env, and saves ``env.transform``. It loads through the env."""
    if isinstance(collector, Collector):
        vars(collector)["state_dict"] = partial(_save_collector, collector)
        if type(collector).rollout is Collector.rollout:
            warn_of_lost_action(env, "The stock Collector steps this env", "Use make_collector.")


def _save_collector(collector: Collector, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Return the collector's state, with what its env has outside ``env.transform``."""
    state, env = type(collector).state_dict(collector, *args, **kwargs), collector.env
    if "env_state_dict" not in state or _is_inner_state(env, state["env_state_dict"]):
        return state
    whole = env.state_dict()
    if _is_wrapper(env):
        state["env_state_dict"] = whole
    else:
        state["env_state_dict"].update(
            {key: whole[key] for key in ("base_env", wrapper_statistics.KEY) if key in whole}
        )
    return state


def _has_dump(module: nn.Module) -> bool:
    return isinstance(module, Transform) and type(module).dump not in (Transform.dump, Compose.dump)


def _dump(transform: Transform, *args: Any, **kwargs: Any) -> None:
    """The ``Evaluator``, like many scripts, writes videos by ``env.transform.dump()``."""
    env, _, _ = find_neighbors(transform)
    if _is_wrapper(env):
        env.base_env.transform.dump(**kwargs)
    type(transform).dump(transform, *args, **kwargs)


def accept_float32(transform: Transform) -> Transform:
    """Return ``transform`` with our ``DoubleToFloat`` in the place of each stock one that names its keys.

    The stock class refuses a key that is float32 already. Ours lets it pass, and neither has state.
    """
    if isinstance(transform, Compose):
        for index, part in enumerate(transform):
            if (replacement := accept_float32(part)) is not part:
                transform.transforms[index] = replacement
                replacement.set_container(transform)
    elif type(transform) is torchrl.envs.DoubleToFloat and any(keys := torchrl_compat.get_given_keys(transform)):
        return DoubleToFloat(*keys)
    return transform


def warn_of_lost_action(env: EnvBase, cause: str, fix: str) -> None:
    """Warn of an ``ActionDiscretizer`` with ``out_action_key``: TorchRL steps a copy, and keeps only its ``"next"``."""
    for transform in filter(derives_action, env.modules()):
        warnings.warn(
            f"{cause}, so the continuous action {transform.action_key!r} of ActionDiscretizer may be missing from the "
            f"data, or be zeros. {fix}",
            stacklevel=3,
        )
