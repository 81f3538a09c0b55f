"""Kernels for operators that torch would split into simpler ones here, but that a real backend runs whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from torchrl_devicekit.testing.device import hazards, refusals, state


def list_kernels() -> dict[OpOverload, Callable[..., Any]]:
    """Return the kernel of each such operator. These kernels run above autograd."""
    aten: Any = torch.ops.aten
    linear = functools.partial(
        run_checked, hazards.MPS_CHECKS["linear"], functools.partial(_decompose, aten.linear.default)
    )
    recurrent = [getattr(getattr(aten, name), form) for name in hazards.RECURRENT for form in ("input", "data")]
    with_tolerances = [aten.linalg_pinv.atol_rtol_float, aten.linalg_matrix_rank.atol_rtol_float]
    return {
        aten.linear.default: linear,
        **{op: functools.partial(_run_recurrent, op) for op in recurrent},
        **{op: functools.partial(_run_upcasting, op) for op in with_tolerances},
    }


def run_checked(check: hazards.Check, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run ``kernel``. On MPS its arguments first go through ``check``, one of ``hazards.MPS_CHECKS``."""
    __tracebackhide__ = True
    sim = state.current
    return kernel(*(check(sim, args) if sim is not None and sim.kind == "mps" else args), **kwargs)


def _decompose(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Run torch's C++ decomposition of ``op``. ``op.decompose`` would prefer the compiler's Python version."""
    __tracebackhide__ = True
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _run_recurrent(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    results = _decompose(op, *args, **kwargs)
    training = args[[argument.name for argument in op._schema.arguments].index("train")]
    if state.current is not None and state.current.kind == "cuda" and not training and torch.backends.cudnn.enabled:
        hazards.forbid_backward(state.current, results)
    return results


def _run_upcasting(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    token = refusals.upcasting.set(True)
    try:
        return _decompose(op, *args, **kwargs)
    finally:
        refusals.upcasting.reset(token)
