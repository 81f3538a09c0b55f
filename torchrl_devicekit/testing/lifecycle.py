"""Starting and ending a simulation."""

from __future__ import annotations

import contextlib
import importlib
import threading
from collections.abc import Callable, Iterator

import torch

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.testing import internals, state
from torchrl_devicekit.testing.patches import Patches

_starting = threading.Lock()
_for_life = contextlib.ExitStack()

# Taken before any simulation replaces them.
_PROBES: dict[str, Callable[[], bool]] = {"mps": torch.backends.mps.is_available, "cuda": torch.cuda.is_available}


def is_present(kind: str) -> bool:
    """Whether this machine really has a device of this kind. A running simulation does not change the answer."""
    if kind in _PROBES:
        return _PROBES[kind]()
    probe = getattr(getattr(torch, kind, None), "is_available", None)
    return probe is not None and probe()


@contextlib.contextmanager
def simulate(kind: str, *, profile: bool = False) -> Iterator[state.Simulation]:
    """Give the process an `"mps"` or `"cuda"` device that has the CPU's values and the real backend's refusals.

    It holds in every thread, and in the multiprocessing children that are started meanwhile. With `profile=True`
    traffic is also recorded by source line, for `Simulation.hotspots`.

    >>> with simulate("mps") as sim:
    ...     torch.ones(2).to("mps").sum().item(), sim.counts.uploads, sim.counts.waits
    (2.0, 1, 1)
    """
    __tracebackhide__ = True
    with Patches() as patches:
        with _starting:
            _check_possible(kind)
            sim = state.Simulation(kind, profile=profile)
            _install(patches, sim)
        yield sim


def _check_possible(kind: str) -> None:
    __tracebackhide__ = True
    if kind not in ("mps", "cuda"):
        raise DeviceKitError(f"Cannot simulate {kind!r}. Pass 'mps' or 'cuda'.")
    if state.current is not None:
        raise DeviceKitError(
            f"Cannot simulate {kind!r} while {state.current.kind!r} is being simulated: simulations do not nest. "
            "End that one first, or use it through torchrl_devicekit.testing.active()."
        )
    if is_present(kind):
        raise DeviceKitError(f"Cannot simulate {kind!r}: this machine really has that device. Use it directly.")
    internals.check()


def _install(patches: Patches, sim: state.Simulation) -> None:
    # These modules bind private names as they load, so they come after the check for those.
    from torchrl_devicekit.testing import kernels, probes, storage_api, tensor_api, workers

    # Optimisers import this on first use, and it builds tables of torch's functions, which must be the real ones.
    importlib.import_module("torch._dynamo")

    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    try:
        kernels.register_operators()
        kernels.register_factories(library, sim.kind)
        kernels.try_out()
    except (AttributeError, RuntimeError, TypeError) as error:
        raise internals.unrecognised(f"a trial run raised {error!r}") from error
    patches.set(state, current=sim)
    patches.callback(lambda: sim.in_flight.finish(check=False))
    tensor_api.install(patches, sim)
    storage_api.install(patches, sim)
    probes.install(patches, sim)
    workers.install(patches, sim, _join)


def _join(kind: str) -> None:
    """Simulate until this process, a spawned child, ends."""
    if state.current is None:
        _for_life.enter_context(simulate(kind))
