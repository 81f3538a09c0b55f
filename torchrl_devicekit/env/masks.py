"""Which mask says what a discrete action may be, and draws that obey it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torchrl.data import Categorical, MultiCategorical, MultiOneHot, OneHot, TensorSpec
from torchrl.envs import ActionMask, EnvBase

from torchrl_devicekit.core.arrays import Shape
from torchrl_devicekit.core.flat import Entries, Value, as_tensor
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.core.layers import list_layers
from torchrl_devicekit.core.mask_keys import match_action_masks
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.libs.gymnasium.env import GymnasiumEnv
from torchrl_devicekit.transforms.chain import flatten_specs, iter_transforms

_DISCRETE = (Categorical, OneHot)


class Masks:
    """Where the masks of an env's actions are: in the data, or else with the base env as it last reported them."""

    def __init__(self, env: EnvBase) -> None:
        self._specs = flatten_specs(env.full_action_spec)
        seen = flatten_specs(env.full_state_spec, env.full_observation_spec)
        #: A mask is one entry, or one for each part of the action.
        self._in_data: dict[Key, list[Key]] = {}
        self._sizes: dict[tuple[Key, torch.Size], list[int] | None] = {}
        self._base = base = list_layers(env)[-1]
        #: A mask that is declared as a MultiDiscrete of twos is one-hot, so the second of each pair is its flag.
        self._paired = {key for key, spec in (flatten_specs(base.observation_spec) | seen).items() if _is_paired(spec)}
        shapes = {
            key: (*spec.shape[:-1], len(spec.nvec)) if _is_paired(spec) else spec.shape for key, spec in seen.items()
        }
        declared = list(_list_declared(env))
        #: The actions that an ``ActionMask`` names.
        self.declared = {action for action, _ in declared}
        named = base.action_masks if isinstance(base, HostEnv) else {}
        for action, mask in (*declared, *named.items()):
            if action in self._specs and mask in seen and _find_sizes(self._specs[action], shapes[mask]):
                self._in_data.setdefault(action, [mask])
        # An entry of info binds only once an ActionMask says so, as under the stock collector.
        info = base.info_keys if isinstance(base, GymnasiumEnv) else ()
        shapes = {key: shape for key, shape in shapes.items() if key not in info}
        matched = match_action_masks(self._specs, shapes, lambda key, shape: bool(_find_sizes(self._specs[key], shape)))
        for action, parts in matched.items():
            self._in_data.setdefault(action, parts)
        # TorchRL's wrappers put the mask into their own spec, and a TransformedEnv keeps an old copy of that.
        inner = {} if isinstance(base, HostEnv) else flatten_specs(base.full_action_spec)
        self._inner = {key: spec for key, spec in inner.items() if isinstance(spec, _DISCRETE)}
        self._reported = self._specs.keys() & {*named, *self._inner}
        #: The actions that may have a mask, and the keys of the masks that are in the data.
        self.actions = self._reported.union(self._in_data)
        self.keys = [key for parts in self._in_data.values() for key in parts]

    def find(self, action: Key, data: Entries, device: torch.device | None) -> Mask | None:
        """Return the mask that now holds for ``action``, if any. ``data`` is a tensordict or a flat dict."""
        spec = self._specs[action]
        flags = _concatenate([self._read(data, key) for key in self._in_data.get(action, ())])
        # An env that takes any batch size may have been given more dimensions than its specs have.
        extra = () if flags is None or self._base.batch_size else getattr(data, "batch_size", ())
        flags = self._get_latest(action) if flags is None and action in self._reported else flags
        if flags is None:
            return None
        if (kind := (action, torch.Size(flags.shape[len(extra) :]))) not in self._sizes:
            self._sizes[kind] = _find_sizes(spec, kind[1])
        if (sizes := self._sizes[kind]) is None:
            return None
        flags = as_tensor(flags).reshape(-1, sum(sizes)).bool()
        return Mask(flags.to(device), sizes, isinstance(spec, OneHot), (*extra, *spec.shape), spec.dtype)

    def _get_latest(self, action: Key) -> Value | None:
        if action in self._inner:
            return self._inner[action].mask
        return self._read(self._base.runner.latest, self._base.action_masks[action])

    def _read(self, data: Entries, key: Key) -> Value | None:
        value = data.get(key, None)
        return value[..., 1::2] if value is not None and key in self._paired else value


@dataclass
class Mask:
    """Each row of ``flags`` has a flag for each choice of each part of an action, end to end."""

    flags: torch.Tensor
    sizes: list[int]
    one_hot: bool
    shape: tuple[int, ...]
    dtype: torch.dtype

    def draw(self) -> torch.Tensor:
        """Return a random action among those that it allows. Where it allows none, any will do."""
        parts = self.flags.split(self.sizes, -1)
        picks = [torch.multinomial((part | ~part.any(-1, keepdim=True)).float(), 1) for part in parts]
        if self.one_hot:
            picks = [pick == torch.arange(n, device=pick.device) for pick, n in zip(picks, self.sizes, strict=True)]
        return torch.cat(picks, -1).reshape(self.shape).to(self.dtype)

    def repair(self, action: torch.Tensor) -> torch.Tensor:
        """Return ``action``, with a new draw in each row that it forbids."""
        rows = action.reshape(len(self.flags), -1)
        if self.one_hot:
            legal = self.flags | ~rows.bool()
        else:
            parts = zip(self.flags.split(self.sizes, -1), rows.long().split(1, -1), strict=True)
            legal = torch.cat([part.gather(-1, index) for part, index in parts], -1)
        return torch.where(legal.all(-1, keepdim=True), rows, self.draw().reshape(rows.shape)).reshape(action.shape)


def _is_paired(spec: TensorSpec) -> bool:
    return isinstance(spec, MultiOneHot) and all(n == 2 for n in spec.nvec)


def _concatenate(parts: list[Value | None]) -> Value | None:
    if not parts or any(part is None for part in parts):
        return None
    return parts[0] if len(parts) == 1 else torch.cat([as_tensor(part).bool() for part in parts], -1)


def _find_sizes(spec: TensorSpec, mask_shape: Shape) -> list[int] | None:
    """Return the number of choices in each part of a mask's row, or ``None`` if it is no mask for ``spec``."""
    if not isinstance(spec, _DISCRETE) or not mask_shape or min((*spec.shape, *mask_shape)) < 1:
        return None
    if isinstance(spec, OneHot):
        row = [int(n) for n in spec.nvec] if isinstance(spec, MultiOneHot) else [spec.shape[-1]]
        each = row * spec.shape[:-1].numel()
    elif isinstance(spec, MultiCategorical):
        each = spec.nvec.expand(spec.shape).flatten().tolist()
    else:
        each = [spec.space.n] * spec.shape.numel()
    rows = torch.Size(mask_shape[:-1]).numel()
    sizes = each[: len(each) // rows]
    return sizes if sizes * rows == each and sum(sizes) == mask_shape[-1] else None


def _list_declared(env: EnvBase) -> Iterator[tuple[Key, Key]]:
    """Yield the action and mask of each ``ActionMask``, outermost first."""
    for layer in list_layers(env)[:-1]:
        masking = [transform for transform in iter_transforms(layer.transform) if isinstance(transform, ActionMask)]
        yield from (tuple(transform.in_keys) for transform in reversed(masking))
