"""Modules that turn a network's output into an action, and those that explore from it."""

from __future__ import annotations

import math

import numpy as np
import torch
from tensordict import unravel_key
from torchrl import modules
from torchrl.data import Composite
from torchrl.envs.utils import ExplorationType, exploration_type
from torchrl.modules import OrnsteinUhlenbeckProcessModule

from torchrl_devicekit.core.flat import Flat, as_tensor, as_value
from torchrl_devicekit.core.keys import as_path
from torchrl_devicekit.engine.arithmetic import Arithmetic, Operand
from torchrl_devicekit.engine.policy import KeyedFormula, formula_fast_path
from torchrl_devicekit.transforms.chain import flatten_specs

#: Reads nothing and writes nothing.
_IDLE: KeyedFormula = (), dict
_FLOAT32 = torch.finfo(torch.float32)


@formula_fast_path(modules.RandomPolicy)
def build_random_policy(policy: modules.RandomPolicy, arithmetic: Arithmetic) -> KeyedFormula | None:
    """Fast path for ``RandomPolicy``: samples from the policy's own ``action_spec``."""
    spec = policy.action_spec
    if spec is None or spec.device != arithmetic.device:
        return None
    specs = flatten_specs(spec) if isinstance(spec, Composite) else {unravel_key(policy.action_key): spec}
    samplers = {key: arithmetic.sampler(leaf) for key, leaf in specs.items()}
    return (), lambda: {key: sample() for key, sample in samplers.items()}


@formula_fast_path(modules.QValueModule)
def build_greedy(module: modules.QValueModule, arithmetic: Arithmetic) -> KeyedFormula | None:
    """Fast path for ``QValueModule`` with one discrete action, as an index or one-hot."""
    xp, one_hot = arithmetic.xp, module.action_space == "one_hot"
    lowest = arithmetic.constant(_FLOAT32.min)  # As a Python float it would make NumPy 1 widen the values.
    keys = [unravel_key(key) for key in module.out_keys]
    spec, group = module.spec.get(keys[0], None), as_path(keys[0])[:-1]
    shape = None if spec is None else spec.shape[(module.spec[group] if group else module.spec).ndim :]

    def formula(values: Operand, *mask: Operand) -> Flat | None:
        if not arithmetic.is_float32(values) or shape not in (None, values.shape[-1:] if one_hot else ()):
            return None
        if mask:
            if not arithmetic.is_mask(mask[0]):
                return None
            values = xp.where(mask[0], values, lowest)
        action = xp.asarray(values.argmax(-1))
        chosen = arithmetic.pick(values, action)
        if one_hot:  # A tie marks all the best, as in TorchRL.
            action = arithmetic.cast(best := values == chosen, torch.int64)
            if not arithmetic.on_host or np.count_nonzero(best) != chosen.size:
                chosen = (values * best).sum(-1)[..., None]
        return dict(zip(keys, (action, values, chosen), strict=False))

    known = one_hot or module.action_space == "categorical"
    return ([unravel_key(key) for key in module.in_keys], formula) if known else None


@formula_fast_path(modules.TanhModule)
def build_tanh(module: modules.TanhModule, arithmetic: Arithmetic) -> KeyedFormula | None:
    """Fast path for ``TanhModule`` with one key."""
    (in_key, *others), key = module.in_keys, unravel_key(module.out_keys[0])
    low, high = (arithmetic.constant(getattr(module, "_".join((*as_path(key), end)))) for end in ("low", "high"))
    if others or low is None or high is None:
        return None
    limit = 1 - _FLOAT32.resolution

    def formula(value: Operand) -> Flat | None:
        if not arithmetic.is_float32(value):
            return None
        unit = arithmetic.xp.tanh(value)
        return {key: low + (high - low) * ((arithmetic.clip(unit, -limit, limit) if module.clamp else unit) + 1) / 2}

    return [unravel_key(in_key)], formula


@formula_fast_path(modules.EGreedyModule)
def build_epsilon_greedy(module: modules.EGreedyModule, arithmetic: Arithmetic) -> KeyedFormula | None:
    """Fast path for ``EGreedyModule``. It draws a random action at every step, as TorchRL does."""
    if not _explores():
        return _IDLE
    xp, key, eps = arithmetic.xp, unravel_key(module.action_key), arithmetic.constant(module.eps)
    spec = module.spec.get(key, None) if isinstance(module.spec, Composite) else None
    if spec is None or eps is None or spec.device != arithmetic.device:
        return None
    placement, samplers = arithmetic.placement, {}
    batch_shape = tuple(placement.groups.get(as_path(key)[:-1], placement.batch_size))

    def formula(action: Operand, *mask: Operand) -> Flat | None:
        if type(action) is not arithmetic.kind or (mask and type(mask[0]) is not arithmetic.kind):
            return None
        shape = tuple(action.shape)
        if shape not in samplers:
            batch = shape[: len(shape) - spec.ndim]
            if (*batch, *spec.shape) != shape or shape[: len(batch_shape)] != batch_shape:
                return None
            own = spec.expand(shape) if batch and mask else spec
            samplers[shape] = own, arithmetic.sampler(own, () if mask else batch)
        own, sample = samplers[shape]
        explores = arithmetic.draw("uniform_", batch_shape) < eps
        if mask:
            own.update_mask(as_tensor(mask[0]))
        drawn = sample()
        if drawn.dtype != action.dtype:
            drawn, action = as_tensor(drawn), as_tensor(action)
            dtype = torch.promote_types(drawn.dtype, action.dtype)
            drawn, action = as_value(drawn.to(dtype)), as_value(action.to(dtype))
        if arithmetic.on_host and not batch_shape:
            return {key: drawn if explores else action}
        return {key: xp.where(explores.reshape(batch_shape + (1,) * (len(shape) - len(batch_shape))), drawn, action)}

    return [unravel_key(name) for name in module.in_keys], formula


@formula_fast_path(modules.AdditiveGaussianModule)
def build_gaussian_noise(module: modules.AdditiveGaussianModule, arithmetic: Arithmetic) -> KeyedFormula | None:
    """Fast path for ``AdditiveGaussianModule``. The noisy action is projected on the spec."""
    if not _explores():
        return _IDLE
    key = unravel_key(module.action_key)
    mean, std, sigma = map(arithmetic.constant, (module.mean, module.std, module.sigma))
    if mean is None or std is None or sigma is None or module.spec is None:
        return None
    project = arithmetic.projector(module.spec[key])

    def formula(action: Operand) -> Flat | None:
        if not arithmetic.is_float32(action):
            return None
        return {key: project(action + (arithmetic.draw("normal_", action.shape) * std + mean) * sigma)}

    return [key], formula


@formula_fast_path(OrnsteinUhlenbeckProcessModule)
def build_correlated_noise(module: OrnsteinUhlenbeckProcessModule, arithmetic: Arithmetic) -> KeyedFormula | None:
    """Fast path for Ornstein-Uhlenbeck noise on a root action. The step data carries the noise and its age."""
    if not _explores():
        return _IDLE
    xp, process, eps = arithmetic.xp, module.ou, arithmetic.constant(module.eps)
    numbers = process.x0, process.theta, process.mu, process.dt, process.m, process.c, process.sigma_min
    if eps is None or type(process.key) is not str or not all(type(number) in (int, float) for number in numbers):
        return None
    (start, theta, mu, dt, slope, sigma, least), placement = numbers, arithmetic.placement
    batch_shape = tuple(placement.batch_size)

    def formula(action: Operand, is_init: Operand, noise: Operand, steps: Operand) -> Flat | None:
        has_flags = type(is_init) is arithmetic.kind and is_init.shape == (*batch_shape, 1)
        if not has_flags or not arithmetic.is_float32(action):
            return None
        if steps is None:
            noise, steps = placement.full(action.shape, 0, torch.float32), placement.full(batch_shape, 0, torch.int64)
        spread = batch_shape + (1,) * (action.ndim - len(batch_shape))
        steps, noise = xp.where(is_init[..., 0], 0, steps), xp.where(is_init.reshape(spread), 0, noise) + start
        scale = arithmetic.clip(slope * arithmetic.cast(steps, torch.float32).reshape(spread) + sigma, least, math.inf)
        noise = noise + theta * (mu - noise) * dt + scale * math.sqrt(dt) * arithmetic.draw("normal_", action.shape)
        return {
            process.noise_key: noise - start,
            process.key: action + eps * noise,
            process.steps_key: xp.asarray(steps + 1),
        }

    return [process.key, unravel_key(module.is_init_key), process.noise_key, process.steps_key], formula


def _explores() -> bool:
    return exploration_type() in (ExplorationType.RANDOM, None)
