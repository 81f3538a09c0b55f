"""Which entries are action masks, and which action each one belongs to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from torchrl_devicekit.core.arrays import Shape
from torchrl_devicekit.core.keys import Key, KeyPath, as_path

ACTION_MASK = "action_mask"


def is_action_mask(key: Key) -> bool:
    """Return whether ``key`` holds flags and not measurements, which is so if a name in it contains ``action_mask``."""
    return any(ACTION_MASK in name for name in as_path(key))


def match_action_masks(
    actions: Iterable[Key], entries: Mapping[Key, Shape], fits: Callable[[Key, Shape], bool], single_agent: bool = False
) -> dict[Key, list[Key]]:
    """Return, for each action that has a mask, the entries that form that mask when they are laid end to end.

    Only the exact name ``action_mask`` is matched to an action. It belongs to the one action that it fits in its own
    node of the tensordict, or else in the nearest node above. A part of it, such as ``("action_mask", "move")``,
    belongs to the action's part of that name. Numbered parts may also be one mask, as Gymnasium's for a MultiDiscrete.

    Args:
        actions: The keys of the actions.
        entries: The shape of each entry that may be a mask.
        fits: Tells whether a mask of some shape has a flag for each choice of an action.
        single_agent: Whether nested actions are parts of one agent's action, and not the actions of other agents.
    """
    places = {action: _locate_action(action, single_agent) for action in actions}
    masks: dict[KeyPath, dict[KeyPath, Key]] = {}
    for key in entries:
        if ACTION_MASK in (path := as_path(key)):
            depth = path.index(ACTION_MASK)
            masks.setdefault(path[:depth], {})[path[depth + 1 :]] = key
    matched: dict[Key, list[Key]] = {}
    for node, parts in masks.items():
        numbered = [parts[str(index),] for index in range(len(parts)) if (str(index),) in parts]
        whole = [((), numbered)] if len(numbered) == len(parts) else []
        for name, keys in (*((name, [key]) for name, key in parts.items()), *whole):
            if not all(shapes := [entries[key] for key in keys]):
                continue
            shape = (*shapes[0][:-1], sum(each[-1] for each in shapes))
            fitting = [action for action, (_, part) in places.items() if name in ((), part) and fits(action, shape)]
            for depth in reversed(range(len(node) + 1)):
                if near := [action for action in fitting if places[action][0] == node[:depth]]:
                    if len(near) == 1:
                        matched.setdefault(near[0], keys)
                    break
    return matched


def _locate_action(action: Key, single_agent: bool) -> tuple[KeyPath, KeyPath]:
    """Return the node that holds an action, and the name of this part of it."""
    path = as_path(action)
    if single_agent:
        return (), path[1:] if len(path) > 1 and path[0] == "action" else path
    if "action" in path[:-1]:
        return path[: path.index("action")], path[path.index("action") + 1 :]
    return path[:-1], path[-1:]
