"""Starting and ending a simulation."""

from __future__ import annotations

import contextlib
import functools
import importlib
import multiprocessing.spawn
import threading
from collections.abc import Callable, Iterator

import torch

from torchrl_devicekit.core import devices
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.processes.pickling import Call
from torchrl_devicekit.testing.device import internals, state
from torchrl_devicekit.testing.device.faults import FaultLog
from torchrl_devicekit.testing.device.patches import Patches

__tracebackhide__ = True

_starting = threading.Lock()
_for_life = contextlib.ExitStack()

# Taken before any simulation replaces them.
_mps_is_reported = torch.backends.mps.is_available
_PROBES: dict[str, Callable[[], bool]] = {
    # Cached: under simulated MPS the trial would succeed, and that simulation asks before it starts.
    "mps": functools.cache(lambda: _mps_is_reported() and devices.find_mps_failure() is None),
    "cuda": torch.cuda.is_available,
}


def is_present(kind: str) -> bool:
    """Tell whether this machine really has a working device of some kind. A simulation does not change the answer.

    Args:
        kind: A device type, such as ``"mps"``, ``"cuda"`` or ``"xpu"``.

    Returns:
        Whether it is there. If so, it cannot be simulated. An MPS device that cannot allocate counts as absent.
    """
    if kind in _PROBES:
        return _PROBES[kind]()
    probe = getattr(getattr(torch, kind, None), "is_available", None)
    return probe is not None and probe()


@contextlib.contextmanager
def simulate(kind: str, *, profile: bool = False) -> Iterator[state.Simulation]:
    """Give the process a simulated device, which computes on the CPU and refuses what the real backend refuses.

    The device exists inside the ``with`` block: in every thread, and in the ``multiprocessing`` children that are
    started there. Leaving the block restores torch.

    ``torch.save`` tags a file as the real device would, so outside the block load it with ``map_location="cpu"``. A
    tensor that outlives the block reports ``lazy:0``, as do errors that C++ raises by itself, and ``.cpu()`` still
    reads it: its kernels stay registered on torch's HPU dispatch key. Where torch picks a CPU-only kernel by device, as
    for LSTMs and attention, the last bits differ from the CPU's. ``linalg.svd``, an embedding's ``max_norm`` and
    ``upsample_nearest3d`` fall back to the CPU by themselves, in the releases whose MPS lacks them.

    To bring about a race on MPS, a thread pauses for 0.1 s inside its operator when the device changes hands. The
    pauses take at most 0.5 s and 5% of the run. The freed source of a copy is reported only where your own code asked
    for ``non_blocking=True``, since TensorDict and TorchRL free their temporaries early.

    Args:
        kind: ``"mps"`` or ``"cuda"``.
        profile: Whether to keep the counts for each source line too, for ``Simulation.hotspots``.

    Yields:
        The running ``Simulation``.

    Raises:
        DeviceKitError: If the machine really has that device, or another simulation is running.

    Example:
        >>> with simulate("cuda" if is_present("mps") else "mps") as sim:
        ...     torch.ones(2).to(sim.device).sum().item(), sim.counts.uploads, sim.counts.waits
        (2.0, 1, 1)
    """
    with simulating(kind, profile=profile, log=None) as sim:
        yield sim


@contextlib.contextmanager
def simulating(kind: str, *, profile: bool, log: FaultLog | None) -> Iterator[state.Simulation]:
    """Do what ``simulate`` does. Given a ``log``, the device writes each fault there, repairs it and goes on."""
    with Patches() as patches:
        with _starting:
            _check_possible(kind)
            sim = state.Simulation(kind, profile=profile)
            _install(patches, sim, log)
        yield sim


def _check_possible(kind: str) -> None:
    if kind not in ("mps", "cuda"):
        raise DeviceKitError(f"Cannot simulate {kind!r}. Pass 'mps' or 'cuda'.")
    if state.current is not None:
        raise DeviceKitError(
            f"Cannot simulate {kind!r} while {state.current.kind!r} is being simulated: simulations do not nest. "
            "End that one first, or use it through torchrl_devicekit.testing.active()."
        )
    if is_present(kind):
        raise DeviceKitError(f"Cannot simulate {kind!r}: this machine really has that device. Use it directly.")
    internals.require_all()


def _install(patches: Patches, sim: state.Simulation, log: FaultLog | None) -> None:
    # These modules bind private names as they load, so they come after the check for those.
    from torchrl_devicekit.testing.device import backend_api, kernels, repairs, storage_api, tensor_api

    # Optimisers import this on first use, and it builds tables of torch's functions, which must be the real ones.
    importlib.import_module("torch._dynamo")

    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    try:
        kernels.register_operators()
        kernels.register_factories(library, sim.kind)
        kernels.run_self_test()
    except (AttributeError, RuntimeError, TypeError) as error:
        raise internals.make_unknown_torch_error(f"a trial run raised {error!r}") from error
    patches.set(state, current=sim)
    patches.callback(lambda: sim.in_flight.finish(check=log is not None))
    tensor_api.install(patches, sim)
    backend_api.install(patches, sim)
    if log is not None:
        repairs.install(patches, sim, log)
    storage_api.install(patches, sim)
    # A spawned child unpickles this entry before it imports the main module or unpickles its work.
    prepare, join = multiprocessing.spawn.get_preparation_data, Call(_join, sim.kind, log)
    patches.set(multiprocessing.spawn, get_preparation_data=lambda name: {**prepare(name), "devicekit": join})


def _join(kind: str, log: FaultLog | None) -> None:
    """Simulate until this process, a spawned child, ends."""
    if state.current is None:
        _for_life.enter_context(simulating(kind, profile=False, log=log))
