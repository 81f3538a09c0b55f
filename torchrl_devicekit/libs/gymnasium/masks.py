"""Which observation says what an action may be."""

from __future__ import annotations

from collections.abc import Sequence

from torchrl_devicekit.core.dtypes import Key
from torchrl_devicekit.core.flat import as_path
from torchrl_devicekit.libs.common.codecs import IndexLeaf, Leaf

MASK = "action_mask"


def action_masks(actions: Sequence[Leaf], outputs: Sequence[Leaf]) -> dict[Key, Key]:
    """The key of the mask of each discrete action that has one: a flag for each choice, end to end.

    It is ``action_mask``, at any depth. For a Dict or Tuple of actions that has the same parts, or else it belongs
    to the one action that it fits.
    """
    choices = [leaf for leaf in actions if isinstance(leaf, IndexLeaf)]
    masks: dict[Key, Key] = {}
    for mask in outputs:
        path = as_path(mask.key)
        if MASK not in path or (isinstance(mask, IndexLeaf) and mask.one_hot):
            continue
        part = path[path.index(MASK) + 1 :]
        fitting = [leaf.key for leaf in choices if mask.shape == (leaf.sizes.sum(),)]
        named = [key for key in fitting if not part or as_path(key) in (part, ("action", *part))]
        if len(named) == 1:
            masks.setdefault(named[0], mask.key)
    return masks
