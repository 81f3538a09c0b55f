"""Where each part of an observation or action stands in the tensordict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from gymnasium import spaces

from torchrl_devicekit.core.dtypes import Key
from torchrl_devicekit.core.flat import as_key, as_path
from torchrl_devicekit.errors import SPACE_FIX, DeviceKitError
from torchrl_devicekit.libs.common.codecs import ArrayLeaf, IndexLeaf, Leaf, TextLeaf
from torchrl_devicekit.specs import retype
from torchrl_devicekit.specs.spaces import RAGGED, Space, is_text, leaf_spec, parts, require_settable, unsupported

_RESERVED = ("reward", "done", "terminated", "truncated", "next", "collector")


class Layout:
    """The leaves of a space: a Dict's keys stand at the root, anything else under ``name``."""

    def __init__(self, space: Space, name: str, categorical: bool) -> None:
        self.space, self.name = space, name
        self.leaves = list(self._leaves(space, () if isinstance(space, spaces.Dict) else (name,), categorical))
        #: The one leaf of a space without parts.
        self.only = self.leaves[0] if parts(space) is None else None

    def split(self, value: Any) -> list[Any]:
        """The value of each leaf in an observation."""
        return [value] if self.only else list(self._split(self.space, value, ()))

    def join(self, values: list[Any]) -> Any:
        """An action from the value of each leaf."""
        return values[0] if self.only else _join(self.space, iter(values))

    def join_each(self, values: list[list[Any]], envs: int) -> list[Any]:
        """Each env's action, from each leaf's value for each env."""
        return values[0] if self.only else [self.join([column[row] for column in values]) for row in range(envs)]

    def _leaves(self, space: Space, path: tuple[str, ...], categorical: bool) -> Iterator[Leaf]:
        key = as_key(path)
        if not isinstance(space, spaces.Space) or isinstance(space, RAGGED):
            raise unsupported(space, key)
        children = parts(space)
        if children is not None:
            for index, child in children:
                yield from self._leaves(child, (*path, str(index)), categorical)
            return
        spec = leaf_spec(space, categorical, key)
        if is_text(space):
            yield TextLeaf(key, spec)
        elif isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            yield IndexLeaf(key, spec, space, one_hot=not categorical)
        elif self.name == "observation" and spec.dtype == torch.float16:
            # An env that declares float16 and returns more must not be rounded to it.
            yield ArrayLeaf(key, retype(spec, torch.float32, key, inward=False), space)
        else:
            yield ArrayLeaf(key, spec, space)

    def _split(self, space: Space, value: Any, path: tuple[str, ...]) -> Iterator[Any]:
        children = parts(space)
        if children is None:
            yield value
            return
        if isinstance(space, spaces.Dict):
            fits = isinstance(value, Mapping) and value.keys() == space.spaces.keys()
        else:
            fits = hasattr(value, "__len__") and not isinstance(value, Mapping) and len(value) == len(space)  # type: ignore[arg-type]
        if not fits:
            found = f"the keys {list(value)}" if isinstance(value, Mapping) else f"{value!r:.60}"
            raise DeviceKitError(
                f"{as_key(path) if path else self.name!r} holds {found}, expected the parts "
                f"{[index for index, _ in children]}. {SPACE_FIX}",
                code="bad-value",
                key=as_key(path) if path else self.name,
            )
        for index, child in children:
            yield from self._split(child, value[index], (*path, str(index)))


def _join(space: Space, values: Iterator[Any]) -> Any:
    children = parts(space)
    if children is None:
        return next(values)
    joined = {index: _join(child, values) for index, child in children}
    return joined if isinstance(space, spaces.Dict) else tuple(joined.values())


def refuse_collisions(groups: Mapping[str, Iterable[Key]]) -> None:
    """Raise if two values would share a key, or TorchRL would take one for its own."""
    owners: dict[tuple[str, ...], str] = {(name,): "TorchRL's own" for name in _RESERVED}
    for group, keys in groups.items():
        for key in keys:
            path = as_path(key)
            require_settable(path)
            fix = "Rename it in the env, for instance with gymnasium.wrappers.TransformObservation."
            if any(name.startswith("_") for name in path):
                raise DeviceKitError(
                    f"The {group} key {key!r} starts with '_', and TorchRL drops such keys. {fix}",
                    code="bad-key",
                    key=key,
                )
            for other, owner in owners.items():
                if path[: len(other)] == other or other[: len(path)] == path:
                    raise DeviceKitError(
                        f"The {group} key {key!r} collides with {owner} key {as_key(other)!r}; "
                        f"expected a name of its own. {fix}",
                        code="bad-key",
                        key=key,
                    )
            owners[path] = f"the {group}"
