"""Guards for the stock entries of a collector's state, which the stock class loads one by one, unchecked."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral

from torch import nn

from torchrl_devicekit.core.devices import HOST
from torchrl_devicekit.core.saved_state import copy_state
from torchrl_devicekit.errors import DeviceKitError


def require_entries(state: object, has_policy: bool, strict: bool) -> None:
    """Raise unless ``state`` has the stock entries. The stock class finds one missing after it has loaded others."""
    if not isinstance(state, Mapping):
        raise DeviceKitError(f"Got a {type(state).__name__}, expected what collector.state_dict() gave.")
    kinds: dict[str, type] = {"frames": Integral, "iter": Integral}
    if strict:
        kinds |= dict.fromkeys(["env_state_dict", "policy_state_dict"][: 1 + has_policy], Mapping)
    for key, kind in kinds.items():
        if not isinstance(state.get(key), kind):
            raise DeviceKitError(
                f"The state's {key!r} is {state.get(key)!r:.60}, expected what collector.state_dict() gave."
            )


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
        raise _DoesNotFit(f"The saved state does not fit this collector: {error}") from error


class _DoesNotFit(DeviceKitError, RuntimeError):
    """Also what torch raises for it."""
