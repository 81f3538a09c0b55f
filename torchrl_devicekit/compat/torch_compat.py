"""The private names of torch that the package uses. A test fails when one moves."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import flop_counter

#: The attributes in which a module keeps its buffers, and in which it keeps its parameters, buffers and submodules.
BUFFER_DICT = "_buffers"
REGISTERED_DICTS = ("_parameters", BUFFER_DICT, "_modules")
#: The attributes in which a module keeps its hooks.
HOOK_DICTS = frozenset(name for name, value in vars(nn.Module()).items() if "hook" in name and value is not None)


def default_device_may_be_set() -> bool:
    """Return ``False`` if this thread has no default device. This is much faster than asking torch for that device."""
    return torch._C._len_torch_function_stack() > 0


def needs_driver_to_count_gpus() -> bool:
    """Whether there are GPUs that NVML cannot count, so that ``torch.cuda.device_count()`` starts their driver."""
    if not hasattr(torch._C, "_cuda_getDeviceCount"):
        return False
    count = torch.cuda._device_count_amdsmi() if torch.version.hip else torch.cuda._device_count_nvml()
    return count < 0 and torch._C._cuda_getDeviceCount() > 0


def get_version(tensor: torch.Tensor) -> int | None:
    """A number that grows when ``tensor`` is changed in place, or ``None`` if it keeps none."""
    return None if tensor.is_inference() else tensor._version


def is_vmapped(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is one of those that ``vmap`` leaves behind, which no operator takes."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def get_forward_hooks(module: nn.Module) -> tuple[dict[int, object], dict[int, object]]:
    """Return the live dicts of the hooks that run before and after ``module.forward``."""
    return vars(module)["_forward_pre_hooks"], vars(module)["_forward_hooks"]


def is_scripted_or_compiled(module: nn.Module) -> bool:
    """Return whether a module came from ``torch.jit`` or ``torch.compile``, or its ``compile()`` was called."""
    is_scripted = any(kind.__module__.startswith("torch.jit") for kind in type(module).__mro__)
    return is_scripted or "_orig_mod" in module._modules or module._compiled_call_impl is not None


def _count_recurrent(inputs: torch.Tensor, input_weight: torch.Tensor, state_weight: torch.Tensor, *_: object) -> int:
    return math.prod(inputs.shape[:-1]) * (input_weight.numel() + state_weight.numel())


def _count_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _count_attention_layer(tokens: torch.Tensor, *others: object) -> int:
    """Self-attention and the layer's matrices. ``tokens`` may be nested, and then it has no shape."""
    count = tokens.numel() // tokens.size(-1)
    matrices = [other for other in others if isinstance(other, nn.Parameter) and other.ndim == 2]
    return count * sum(map(torch.numel, matrices)) + 2 * tokens.numel() * count // max(tokens.size(0), 1)


def _make_formula(count_multiplications: Callable[..., int]) -> Callable[..., int]:
    def formula(*args: object, **kwargs: object) -> int:
        return 2 * count_multiplications(*args)

    vars(formula)["_get_raw"] = True  # The counter then passes tensors, and not their shapes.
    return formula


#: The CPU's fused kernels for LSTMs and attention, which torch's counter takes to cost nothing.
_FUSED_KERNELS = {
    torch.ops.aten.mkldnn_rnn_layer: _make_formula(_count_recurrent),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _make_formula(_count_attention),
    torch.ops.aten._native_multi_head_attention: _make_formula(_count_attention_layer),
    torch.ops.aten._transformer_encoder_layer_fwd: _make_formula(_count_attention_layer),
}


@contextlib.contextmanager
def count_flops() -> Iterator[flop_counter.FlopCounterMode]:
    """Count this thread's operations, but not by module.

    Entering the counter itself would hook all modules of all threads, and its hooks fail on ``TensorDictParams`` and
    under ``torch.autograd.grad``.
    """
    counter = flop_counter.FlopCounterMode(display=False, custom_mapping=_FUSED_KERNELS)
    with flop_counter._FlopCounterMode(counter):
        yield counter


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and dtype in the arguments of a ``.to()``."""
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype


def only_calls_forward(module: nn.Module) -> bool:
    """Whether calling ``module`` runs its class's ``forward`` and nothing else: no hook, and no compiled form."""
    return not vars(module)["_forward_hooks"] and is_plain_but_for_forward_hooks(module)


def is_plain_but_for_forward_hooks(module: nn.Module) -> bool:
    """Whether calling ``module`` runs its class's ``forward``, and at most its own forward hooks after that."""
    own = vars(module)
    return (
        type(module).__call__ is nn.Module.__call__
        and "forward" not in own
        and module._compiled_call_impl is None
        and not (own["_forward_pre_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"])
        and not has_global_hooks()
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered for the calls of all modules."""
    shared = nn.modules.module
    return bool(
        shared._global_forward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_backward_pre_hooks
        or shared._global_backward_hooks
    )


def list_attribute_values(part: nn.Module) -> list[object]:
    """All of a module's attributes but its tensors."""
    return [*vars(part).values(), *part._modules.values()]


def get_buffers(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers, live."""
    return module._buffers
