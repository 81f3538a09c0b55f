"""An env and a policy as an evaluation needs them, with nothing changed that training will see."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torchrl.envs import EnvBase, TransformedEnv, VecNorm, VecNormV2

from torchrl_devicekit.compat import training_compat
from torchrl_devicekit.core.flat import as_array
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state import sub_envs, wrapper_statistics
from torchrl_devicekit.state.values.generators import read_generator
from torchrl_devicekit.transforms import NormalizeObservation, NormalizeReward
from torchrl_devicekit.transforms.normalizer import Normalizer

#: The sum of each reward over the running episodes, with a row for each env.
Returns = defaultdict[Any, Any]
_STOCK = (VecNorm, VecNormV2)
_NO_STATISTICS = (
    "The env's normaliser has no statistics, so the policy would not get the observations that it has learnt from. "
    "Pass the training env or its collector as statistics, or load that env's state."
)


def copy_policy(policy: nn.Module) -> nn.Module:
    """Return a copy in ``eval()`` mode, with tensors and generators of its own. It shares all else.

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
        elif isinstance(value, torch.Tensor) and not is_lazy(value):
            copies[id(value)] = value.detach().clone()
        elif isinstance(value, MethodType):
            return MethodType(value.__func__, copy_value(value.__self__))
        return copies.get(id(value), value)

    return copy_value(policy).eval()


@contextlib.contextmanager
def freeze(env: EnvBase, source: EnvBase | None) -> Iterator[Returns]:
    """Put the env in ``eval()`` mode for the block, and give its normalisers a copy of the statistics of ``source``.

    Yields the sum of each reward as it enters the first ``NormalizeReward`` that writes it, since that clips.
    """
    _refuse_hidden_statistics(env)
    _ = env.observation_spec, env.reward_spec  # Normalisers make their empty statistics with the specs.
    sources = {} if source is None else _pair_normalizers(env, source)
    if source is not None and _list_transforms(env, _STOCK):
        env.load_state_dict(source.state_dict(), strict=False)
    unscaled: Returns = defaultdict(float)
    first: dict[object, NormalizeReward] = {}

    def add_and_scale(normalizer: NormalizeReward, outputs: Any, targets: Any, *others: Any) -> None:
        for in_key, out_key, _ in (targets := list(targets)):
            if first.setdefault(out_key, normalizer) is normalizer:
                unscaled[out_key] += as_array(outputs[in_key]).astype("float64")
        type(normalizer).process_step(normalizer, outputs, targets, *others)

    with contextlib.ExitStack() as stack:
        for module in reversed(_list_transforms(env, nn.Module)):  # Undone outermost first, since train() recurses.
            stack.callback(module.train, module.training)
        for layer in list_layers(env)[:-1]:
            # Later transforms step through clones of earlier ones, which are made again as they are needed.
            layer.transform.eval().empty_cache()
            stack.callback(layer.transform.empty_cache)
        for stock in _list_transforms(env, _STOCK):
            if not training_compat.has_statistics(stock):
                raise DeviceKitError(_NO_STATISTICS)
            stack.callback(setattr, stock, "frozen", stock.frozen)
            stock.freeze()
        for normalizer in _list_transforms(env, Normalizer):
            # The dict itself may be shared with a clone that is training in another thread.
            stack.callback(setattr, normalizer, "moments", normalizer.moments)
            normalizer.moments = copy.deepcopy(sources.get(normalizer, normalizer).moments)
            is_empty = all(each.fields()["count"].max() < 1 for each in normalizer.moments.values())
            if isinstance(normalizer, NormalizeReward):
                normalizer.train(is_empty)  # Frozen it would warn, though returns do not depend on it.
                normalizer.__dict__["process_step"] = partial(add_and_scale, normalizer)
                stack.callback(normalizer.__dict__.pop, "process_step")
            elif is_empty and source is None:
                raise DeviceKitError(_NO_STATISTICS)
        yield unscaled


def _list_transforms(env: EnvBase, kinds: type | tuple[type, ...]) -> list[Any]:
    """Return the transforms of these kinds in all layers of ``env``, in the order in which a step passes them."""
    layers = [layer for layer in reversed(list_layers(env)) if isinstance(layer, TransformedEnv)]
    return [module for layer in layers for module in layer.transform.modules() if isinstance(module, kinds)]


def _pair_normalizers(env: EnvBase, source: EnvBase) -> dict[Normalizer, Normalizer]:
    found, expected = _describe_normalizers(env), _describe_normalizers(source)
    if found != expected:
        raise DeviceKitError(
            f"The env has the normalisers {found}, expected those of statistics, {expected}. Build it as the "
            "training env is built."
        )
    kinds = NormalizeObservation, NormalizeReward
    pairs = [zip(_list_transforms(env, kind), _list_transforms(source, kind), strict=False) for kind in kinds]
    return {own: other for each in pairs for own, other in each}


def _describe_normalizers(env: EnvBase) -> list[str]:
    normalizers = _list_transforms(env, (NormalizeObservation, *_STOCK))
    return [f"{type(each).__name__} of {list(getattr(each, 'targets', each.in_keys))}" for each in normalizers]


def _refuse_hidden_statistics(env: EnvBase) -> None:
    scales_rewards = any(key in env.reward_keys for stock in _list_transforms(env, _STOCK) for key in stock.in_keys)
    in_sub_envs = sub_envs.map_sub_envs(env, lambda sub_env: bool(_list_transforms(sub_env, (Normalizer, *_STOCK))))
    if scales_rewards or any(in_sub_envs) or wrapper_statistics.save(env):
        raise DeviceKitError(
            "The env keeps running statistics in a Gymnasium wrapper, inside the sub-envs of a batch, or in a VecNorm "
            "of rewards, where evaluate cannot freeze them or see the env's own rewards. Pass make_env "
            "normalize_obs=True, or NormalizeReward in transforms, in their place."
        )
