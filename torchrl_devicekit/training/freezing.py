"""An env and a policy as an evaluation needs them, with nothing changed that training will see."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, TransformedEnv, VecNorm, VecNormV2

from torchrl_devicekit.compat import training_compat
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import sub_envs, wrapper_statistics
from torchrl_devicekit.state.values.generators import read_generator
from torchrl_devicekit.transforms import NormalizeObservation, NormalizeReward
from torchrl_devicekit.transforms.normalizer import Normalizer

_STOCK = (VecNorm, VecNormV2)


def copy_policy(policy: nn.Module) -> nn.Module:
    """Return a copy in ``eval()`` mode, with buffers, tensors and generators of its own. It shares all else.

    ``deepcopy`` would fail on a lock, and would pickle the function of a ``TensorDictModule`` with its closure.
    """
    copies: dict[int, Any] = {}

    def copy_value(value: Any) -> Any:
        if id(value := training_compat.get_uncompiled(value)) in copies:
            return copies[id(value)]
        if isinstance(value, torch.jit.ScriptModule) or read_generator(value) is not None:
            copies[id(value)] = copy.deepcopy(value)
        elif isinstance(value, nn.Module):
            copies[id(value)] = object.__new__(type(value))
            vars(copies[id(value)]).update(training_compat.map_attributes(copy_value, value))
        elif isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter) and not is_lazy(value):
            copies[id(value)] = value.detach().clone()
        elif isinstance(value, MethodType):
            return MethodType(value.__func__, copy_value(value.__self__))
        return copies.get(id(value), value)

    return copy_value(policy).eval()


@contextlib.contextmanager
def freeze(env: EnvBase, source: EnvBase | None) -> Iterator[None]:
    """Put the env in ``eval()`` mode for the block, and give its normalisers a copy of the statistics of ``source``."""
    _refuse_hidden_statistics(env)
    _ = env.observation_spec, env.reward_spec  # Normalisers make their empty statistics with the specs.
    sources = {} if source is None else _pair_normalizers(env, source)
    if source is not None and list_transforms(env, _STOCK):
        env.load_state_dict(source.state_dict(), strict=False)
    with contextlib.ExitStack() as stack:
        stack.callback(_forget_clones, env)
        for module in reversed(list_transforms(env, nn.Module)):  # Undone outermost first, since train() recurses.
            stack.callback(module.train, module.training)
        for layer in list_layers(env)[:-1]:
            layer.transform.eval()
        for stock in list_transforms(env, _STOCK):
            stack.callback(setattr, stock, "frozen", stock.frozen)
            stock.freeze()
        for normalizer in list_transforms(env, Normalizer):
            # The dict itself may be shared with a clone that is training in another thread.
            stack.callback(setattr, normalizer, "moments", normalizer.moments)
            normalizer.moments = copy.deepcopy(sources.get(normalizer, normalizer).moments)
            if isinstance(normalizer, NormalizeReward) and normalizer not in sources:
                # Frozen without statistics it would warn, though returns do not depend on it.
                normalizer.train(all(each.fields()["count"].max() < 1 for each in normalizer.moments.values()))
        _forget_clones(env)
        yield


def list_transforms(env: EnvBase, kinds: type | tuple[type, ...]) -> list[Any]:
    """Return the transforms of these kinds in all layers of ``env``, in the order in which a step passes them."""
    layers = [layer for layer in reversed(list_layers(env)) if isinstance(layer, TransformedEnv)]
    return [module for layer in layers for module in layer.transform.modules() if isinstance(module, kinds)]


def _forget_clones(env: EnvBase) -> None:
    for layer in list_layers(env)[:-1]:
        layer.transform.empty_cache()  # Later transforms step through clones of earlier ones.


def _pair_normalizers(env: EnvBase, source: EnvBase) -> dict[Normalizer, Normalizer]:
    found, expected = (_describe(list_transforms(each, (NormalizeObservation, *_STOCK))) for each in (env, source))
    if found != expected:
        raise DeviceKitError(
            f"The env has the normalisers {found}, expected those of statistics, {expected}. Build it as the "
            "training env is built."
        )
    kinds = NormalizeObservation, NormalizeReward
    pairs = [zip(list_transforms(env, kind), list_transforms(source, kind), strict=False) for kind in kinds]
    return {own: other for each in pairs for own, other in each}


def _describe(normalizers: Iterable[Any]) -> list[str]:
    return [f"{type(each).__name__} of {list(getattr(each, 'targets', each.in_keys))}" for each in normalizers]


def _refuse_hidden_statistics(env: EnvBase) -> None:
    scales_rewards = any(key in env.reward_keys for stock in list_transforms(env, _STOCK) for key in stock.in_keys)
    if scales_rewards or any(sub_envs.map_sub_envs(env, _normalizes)) or wrapper_statistics.save(env):
        raise DeviceKitError(
            "The env keeps running statistics in a Gymnasium wrapper, inside the sub-envs of a batch, or in a VecNorm "
            "of rewards, where evaluate cannot freeze them or see the env's own rewards. Pass make_env "
            "normalize_obs=True, or NormalizeReward in transforms, in their place."
        )


def _normalizes(sub_env: EnvBase) -> bool:
    return bool(list_transforms(sub_env, (Normalizer, *_STOCK)))
