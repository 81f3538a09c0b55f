"""The three reads of the call stack that change what the package does. TorchRL gives no other sign of these cases.

Anywhere else, only a message or a profile may look at the stack.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from types import FrameType

from torch import nn
from torchrl.collectors import BaseCollector, _evaluator
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, Transform


def is_being_attached() -> bool:
    """Whether the running ``train(False)`` is the one that TorchRL issues whenever it attaches a transform.

    That call would freeze a normaliser's statistics, and only its caller tells it from the user's ``eval()``.
    """
    caller = next(frame for frame in _iter_callers() if frame.f_code.co_name not in ("train", "eval"))
    return caller.f_globals.get("__name__") == Transform.__module__


def is_evaluating() -> bool:
    """Whether the running call comes from TorchRL's ``Evaluator``.

    It freezes the ``VecNorm`` transforms that it finds, and tells no other transform and no wrapped env.
    """
    return any(frame.f_globals is vars(_evaluator) for frame in _iter_callers())


def is_called_by_its_network(transform: Transform) -> bool:
    """Whether a method of a module that holds ``transform`` calls it, with no buffer, collector or env between them.

    A loss calls a network a second time, on ``"next"``. Only the caller tells that from a pass over stored data.
    """
    for frame in _iter_callers():
        # Reading the locals keeps their values alive, so only those of methods are read.
        is_method = "self" in frame.f_code.co_varnames or "self" in frame.f_code.co_freevars
        caller = frame.f_locals.get("self") if is_method else None
        if isinstance(caller, (ReplayBuffer, BaseCollector, EnvBase)):
            return False
        # A module has no submodules until it has called ``nn.Module.__init__``.
        is_network = isinstance(caller, nn.Module) and not isinstance(caller, Transform) and "_modules" in vars(caller)
        if is_network and any(module is transform for module in nn.Module.modules(caller)):  # type: ignore[arg-type]
            return True
    return False


def _iter_callers() -> Iterator[FrameType]:
    """The frames of this thread that are outside this module, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_globals is not globals())
