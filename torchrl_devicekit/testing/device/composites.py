"""Kernels for the operators that torch takes apart for the simulated device, but treats otherwise on a real one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchrl_devicekit.testing.device import hazards, rules, state


def kernels() -> dict[Any, Callable[..., Any]]:
    """The kernel of each, which stands above autograd."""
    aten: Any = torch.ops.aten
    linear = functools.partial(
        run_checked, hazards.MPS_CHECKS["linear"], functools.partial(_take_apart, aten.linear.default)
    )
    recurrent = [getattr(getattr(aten, name), form) for name in hazards.RECURRENT for form in ("input", "data")]
    with_tolerances = [aten.linalg_pinv.atol_rtol_float, aten.linalg_matrix_rank.atol_rtol_float]
    return {
        aten.linear.default: linear,
        **{op: functools.partial(_run_recurrent, op) for op in recurrent},
        **{op: functools.partial(_run_widening, op) for op in with_tolerances},
    }


def run_checked(check: Any, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `kernel`, on MPS after one of `hazards.MPS_CHECKS`."""
    __tracebackhide__ = True
    sim = state.current
    return kernel(*(check(sim, args) if sim is not None and sim.kind == "mps" else args), **kwargs)


def _take_apart(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Not `op.decompose`, which prefers the compiler's Python version."""
    __tracebackhide__ = True
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _run_recurrent(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    results = _take_apart(op, *args, **kwargs)
    training = args[[argument.name for argument in op._schema.arguments].index("train")]
    if state.current is not None and state.current.kind == "cuda" and not training and torch.backends.cudnn.enabled:
        hazards.forbid_backward(state.current, results)
    return results


def _run_widening(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    token = rules.widening.set(True)
    try:
        return _take_apart(op, *args, **kwargs)
    finally:
        rules.widening.reset(token)
