"""Distribution heads, in closed form. A log-probability is that of the stored action, as a loss will work it out."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial

import torch
from tensordict.nn import InteractionType, ProbabilisticTensorDictModule
from torchrl import modules
from torchrl.envs.utils import exploration_type

from torchrl_devicekit.compat import tensordict_compat
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.arithmetic import Arithmetic, Operand
from torchrl_devicekit.engine.policy import KeyedFormula, formula_fast_path

#: What was drawn, and a function that returns its log-probability.
Sample = tuple[Operand, Callable[[], Operand]]
#: Takes a distribution's parameters. Returns ``None``, before it draws, for parameters that it cannot handle.
Sampler = Callable[..., Sample | None]

_ROOT_TWO_PI = math.sqrt(2 * math.pi)
# TorchRL keeps tanh this far from 1.
_TANH_LIMIT = 1.0 - torch.finfo(torch.float32).resolution
# Log-probabilities as close as this differ by rounding alone.
_ROUNDING = 4e-5


@formula_fast_path(ProbabilisticTensorDictModule, modules.SafeProbabilisticModule)
def build_head(module: ProbabilisticTensorDictModule, arithmetic: Arithmetic) -> KeyedFormula | None:
    """Fast path for a head that draws one sample of one of ``_DISTRIBUTIONS``, from torch's global generator."""
    build_sampler, names = _DISTRIBUTIONS.get(module.distribution_class, (None, ()))
    parameters = zip(module.dist_keys, module.in_keys, strict=True)
    keys = {name if type(name) is str else name[-1]: key for name, key in parameters}
    given, (out_key, *others) = module.distribution_kwargs, module.dist_sample_keys
    if build_sampler is None or others or keys.keys() != set(names):
        return None
    if type(given) is not dict or not given.keys() <= inspect.signature(build_sampler).parameters.keys():
        return None
    sampler = build_sampler(arithmetic, exploration_type() or module.default_interaction_type, **given)
    if sampler is None or not tensordict_compat.draws_plainly(module):
        return None
    log_prob_key, wrap = module.log_prob_key if module.return_log_prob else None, arithmetic.xp.asarray

    def formula(*parameters: Operand) -> Flat | None:
        drawn = sampler(*parameters)
        if drawn is None:
            return None
        return {out_key: wrap(drawn[0]), log_prob_key: wrap(drawn[1]())} if log_prob_key else {out_key: wrap(drawn[0])}

    return [keys[name] for name in names], formula


def _build_normal(
    arithmetic: Arithmetic, kind: InteractionType, event_dim: int = 1, tanh_loc: bool = False, upscale: object = None
) -> Sampler | None:
    xp, axes = arithmetic.xp, tuple(range(-event_dim, 0))

    def sample(loc: Operand, scale: Operand) -> Sample | None:
        if not _are_normal(arithmetic, loc, scale, event_dim):
            return None
        value = loc + arithmetic.draw("normal_", loc.shape) * scale if kind is InteractionType.RANDOM else loc + 0

        def log_prob() -> Operand:
            standard = (value - loc) / scale
            return -(0.5 * standard * standard + xp.log(scale * _ROOT_TWO_PI)).sum(axes)

        return value, log_prob

    return None if tanh_loc or not event_dim or kind is InteractionType.MEDIAN else sample


def _build_tanh_normal(
    arithmetic: Arithmetic,
    kind: InteractionType,
    low: float | torch.Tensor = -1.0,
    high: float | torch.Tensor = 1.0,
    event_dims: int | None = None,
    tanh_loc: bool = False,
    upscale: float | torch.Tensor = 5.0,
    safe_tanh: bool = True,
) -> Sampler | None:
    xp, dims = arithmetic.xp, 1 if event_dims is None else event_dims
    low, high, upscale = map(arithmetic.constant, (low, high, upscale))
    if low is None or high is None or upscale is None or not safe_tanh or not dims:
        return None
    middle, half, axes = (high + low) / 2, (high - low) / 2, tuple(range(-dims, 0))
    is_degenerate = arithmetic.on_host and not half.min() > 0
    if is_degenerate or kind not in (InteractionType.RANDOM, InteractionType.DETERMINISTIC):
        return None
    width, shape = half * (4 * _ROOT_TWO_PI), tuple(half.shape)
    at_random = kind is InteractionType.RANDOM

    def sample(loc: Operand, scale: Operand) -> Sample | None:
        if not _are_normal(arithmetic, loc, scale, dims) or (len(shape) > 1 and loc.shape[-len(shape) :] != shape):
            return None
        if tanh_loc:
            loc = xp.tanh(loc / upscale) * upscale + middle
        drawn = loc + arithmetic.draw("normal_", loc.shape) * scale if at_random else loc
        value = middle + half * arithmetic.clip(arithmetic.exact_tanh(drawn), -_TANH_LIMIT, _TANH_LIMIT)

        def density(point: Operand) -> Operand:
            """Return the log-density, without the terms that are the same at every point."""
            standard = (point - loc) / scale
            return 2 * xp.logaddexp(point, -point) - 0.5 * standard * standard

        def log_prob() -> Operand:
            found = density(xp.arctanh(arithmetic.clip((value - middle) / half, -_TANH_LIMIT, _TANH_LIMIT)))
            if at_random:  # TorchRL's own value, unless a saturated tanh has lost the draw.
                own = density(drawn)
                found = xp.where(abs(own - found) < _ROUNDING, own, found)
            return (found - xp.log(width * scale)).sum(axes)

        return value, log_prob

    return sample


def _build_categorical(one_hot: bool, arithmetic: Arithmetic, kind: InteractionType) -> Sampler | None:
    xp, at_random = arithmetic.xp, kind is InteractionType.RANDOM

    def sample(logits: Operand, *mask: Operand) -> Sample | None:
        if not arithmetic.is_float32(logits) or logits.shape[-1] < 2:
            return None
        if mask:
            if not arithmetic.is_mask(mask[0]) or mask[0].shape != logits.shape:
                return None
            logits = xp.where(mask[0], logits, -math.inf)
        top = logits.max(-1, keepdims=True) if arithmetic.on_host else logits.amax(-1, keepdim=True)
        if arithmetic.on_host and not math.isfinite(top.item() if top.size == 1 else top.sum()):
            return None
        weights = xp.exp(logits - top)
        if not at_random:
            index = logits.argmax(-1)
        elif arithmetic.on_host:  # As torch.multinomial draws.
            index = (weights / arithmetic.draw("exponential_", logits.shape)).argmax(-1)
        else:
            index = torch.multinomial(weights.reshape(-1, logits.shape[-1]), 1, True).reshape(logits.shape[:-1])

        def log_prob() -> Operand:
            return (arithmetic.pick(logits, index) - top)[..., 0] - xp.log(weights.sum(-1))

        if not one_hot:
            return index, log_prob
        if at_random:
            return arithmetic.one_hot(index, logits.shape[-1]), log_prob
        return arithmetic.cast(logits == top, torch.int64), log_prob

    return sample if at_random or kind in (InteractionType.DETERMINISTIC, InteractionType.MODE) else None


def _are_normal(arithmetic: Arithmetic, loc: Operand, scale: Operand, dims: int) -> bool:
    plain = arithmetic.is_float32(loc) and arithmetic.is_float32(scale)
    return plain and loc.shape == scale.shape and loc.ndim >= dims


_build_index, _build_one_hot = partial(_build_categorical, False), partial(_build_categorical, True)
#: For each distribution, what builds its sampler from the options that it knows, and the parameters in the data.
_DISTRIBUTIONS: dict[type, tuple[Callable[..., Sampler | None], tuple[str, ...]]] = {
    modules.IndependentNormal: (_build_normal, ("loc", "scale")),
    modules.TanhNormal: (_build_tanh_normal, ("loc", "scale")),
    torch.distributions.Categorical: (_build_index, ("logits",)),
    modules.OneHotCategorical: (_build_one_hot, ("logits",)),
    modules.MaskedCategorical: (_build_index, ("logits", "mask")),
    modules.MaskedOneHotCategorical: (_build_one_hot, ("logits", "mask")),
}
