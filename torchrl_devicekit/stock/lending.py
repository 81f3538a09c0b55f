"""Keeps a stock env working after ``make_env`` has taken its transforms.

A transform knows one env, from which it reads specs. That is the new env, so the stock env borrows its transforms back
for each of its own steps and resets.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from torch import nn
from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchrl_devicekit.compat import torchrl_compat
from torchrl_devicekit.core.layers import advance_step_version

T = TypeVar("T")

#: The methods of a stock env in which its transforms must know it.
_BORROWING_METHODS = (*torchrl_compat.STEP_AND_RESET, "append_transform", "insert_transform")
_RECORD = "_handed_over"


@dataclass
class Record:
    """What a stock env has handed over."""

    #: Each transform that was taken, with the place that it has in the stock env.
    places: dict[Transform, torchrl_compat.Place] = field(default_factory=dict)
    #: The envs that took them. A transform refers to its env weakly, so they are kept alive here.
    takers: list[TransformedEnv] = field(default_factory=list)
    #: Whether the whole env has become the base env of another.
    is_base: bool = False
    is_borrowing: bool = False


def get_record(env: EnvBase) -> Record:
    """Return what ``env`` has handed over, which at first is nothing."""
    return vars(env).setdefault(_RECORD, Record())


def release(transform: Transform, env: TransformedEnv) -> None:
    """Free ``transform`` for another env, and have ``env`` borrow it from now on."""
    record = get_record(env)
    if not record.places:
        for name in _BORROWING_METHODS:
            # Not a bound method, which pickle would look up by its name, and so find what has replaced it.
            method = vars(env).get(name) or partial(getattr(type(env), name), env)
            if name in torchrl_compat.STEP_AND_RESET:
                method = partial(_count_step, env, method)
            vars(env)[name] = partial(_borrow, record, method)
    record.places[transform] = torchrl_compat.get_place(transform)
    transform.reset_parent()


def reattach_taken(env: nn.Module) -> None:
    """Undo what assigning to ``env.transform`` does to the envs that took the old transforms: it detaches them."""
    record: Record | None = vars(env).get(_RECORD)
    if record is None or record.is_borrowing:
        return
    for taker in record.takers:
        for transform in taker.transform:
            if transform in record.places and torchrl_compat.get_holder(transform) is not taker.transform:
                record.places[transform] = torchrl_compat.get_place(transform)
                transform.reset_parent()
                transform.set_container(taker.transform)


def _count_step(env: TransformedEnv, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Step or reset the stock env, so that a collector of the new env can tell that its episodes are gone."""
    advance_step_version(env)
    return method(*args, **kwargs)


def _borrow(record: Record, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a method of the stock env with its transforms in the places that they have there."""
    if record.is_borrowing:
        return method(*args, **kwargs)
    torchrl_compat.swap_places(record.places)
    record.is_borrowing = True
    try:
        return method(*args, **kwargs)
    finally:
        record.is_borrowing = False
        torchrl_compat.swap_places(record.places)
