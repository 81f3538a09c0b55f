"""The private names of torch and TensorDict that a recorded update uses. A test fails when one moves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

#: The attributes of a tensor that hold its hooks, and those of a module that hold the hooks which a call runs.
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

read_scalar = torch.ops.aten._local_scalar_dense.default
pack_sequence = torch.ops.aten._pack_padded_sequence.default
is_autocast_enabled = torch._C._is_any_autocast_enabled
#: Inside, operators skip autograd's bookkeeping of views and versions.
skip_autograd = torch._C._AutoDispatchBelowADInplaceOrView
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
#: The attribute of a ``TensorDictParams`` that holds its tensors.
PARAMETER_TENSORDICT = "_param_td"


def copy_all(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    """Copy each value to its target. On CUDA that takes one launch for each dtype."""
    for dtype in {target.dtype for target in targets}:
        torch._foreach_copy_([t for t in targets if t.dtype is dtype], [v for v in values if v.dtype is dtype])


def list_global_hooks() -> list[dict[int, object]]:
    """Return the live dicts of the hooks that the calls of all modules run."""
    return [getattr(nn.modules.module, f"_global{name}") for name in CALL_HOOKS]


def list_written(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that an operator changes in place. The schemas of batch norm do not name theirs."""
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(op._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in ("running_mean", "running_var")
    ]


def get_kernel(op: Any) -> Callable[..., Any]:
    """Return the function that an operator's ``__call__`` passes its arguments to. That saves a Python frame."""
    return getattr(op, "_op", op)


def read_settings() -> tuple[object, ...]:
    """Return torch's global settings that choose a call's operators, or the kernels that a CUDA graph keeps."""
    precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None) or torch.get_float32_matmul_precision()
    validates = torch.distributions.Distribution._validate_args
    return precision, validates, torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
