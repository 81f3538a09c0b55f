"""Guards for the stock entries of a collector's state, which the stock class loads one by one, unchecked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral

from torch import Tensor, nn

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.errors import DeviceKitError, StateError
from torchrl_devicekit.state.values.tensors import copy_state

#: The dicts of counts that newer releases of TorchRL save, each with the keys that it must have.
_COUNTERS = {"collector_progress": (), "traj_pool": ("traj_id",)}


def require_entries(state: object, has_policy: bool, strict: bool) -> None:
    """Raise unless ``state`` has the stock entries. The stock class finds a bad one after it has loaded others."""
    if not isinstance(state, Mapping):
        raise DeviceKitError(f"Got a {type(state).__name__}, expected what collector.state_dict() gave.")
    is_sound = {"frames": _is_count(state.get("frames")), "iter": isinstance(state.get("iter"), Integral)}
    if strict:
        is_sound["env_state_dict"] = isinstance(state.get("env_state_dict"), Mapping)
        is_sound["policy_state_dict"] = isinstance(state.get("policy_state_dict"), Mapping) or not has_policy
    for key, needed in _COUNTERS.items():
        if (counts := state.get(key)) is not None:
            is_sound[key] = isinstance(counts, Mapping) and all(_is_count(counts.get(n)) for n in (*counts, *needed))
    for key in is_sound:
        if not is_sound[key]:
            raise DeviceKitError(
                f"The state's {key!r} is {state.get(key)!r:.60}, expected what collector.state_dict() gave."
            )


def _is_count(value: object) -> bool:
    """TorchRL keeps some counts in tensors."""
    number = value.item() if isinstance(value, Tensor) and value.ndim == 0 else value
    return isinstance(number, Integral) and int(number) >= 0


@contextlib.contextmanager
def restore_on_error(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Give the modules their present state again if the block fails, since torch loads all the entries that fit."""
    states = [copy_state(module.state_dict(), HOST, plain=True) for module in modules]
    try:
        yield
    except Exception as error:
        for module, state in zip(modules, states, strict=True):
            module.load_state_dict(state, strict=False)
        if type(error) is not RuntimeError:
            raise
        raise StateError(f"The saved state does not fit this collector: {error}") from error
