"""The private names of torch, TensorDict and TorchRL that the package reads; a test fails when one moves.

Hooks that a subclass overrides (``_step``, ``_reset`` and so on) stay with that subclass.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.data import Choice
from torchrl.envs import EnvBase, Transform
from torchrl.envs.utils import _make_compatible_policy

Policy = Callable[[TensorDictBase], Any]

_TRANSFORM_MODULE = Transform.__module__
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def default_device_may_be_set() -> bool:
    """A cheap test before a dear one: a default device is a torch function mode of the current thread."""
    return torch._C._len_torch_function_stack() > 0


def version(tensor: torch.Tensor) -> int | None:
    """A number that grows when ``tensor`` is changed in place, or ``None`` if it keeps none."""
    return None if tensor.is_inference() else tensor._version


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and dtype in the arguments of a ``.to()``."""
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype


def new_tensordict(
    entries: dict[str, Any], batch_size: torch.Size, device: torch.device | None, names: list[Any] | None = None
) -> TensorDict:
    """A TensorDict over entries that are known to fit: validating them costs more than a step of most envs."""
    return TensorDict._new_unsafe(entries, batch_size, device, names, nested=False)


def entries(tensordict: TensorDict) -> dict[str, Any]:
    """The live top-level entries of a plain TensorDict."""
    return tensordict._tensordict


def declare_device(tensordict: TensorDictBase, device: torch.device | None) -> None:
    """Set the device of a tensordict whose entries are there already, in place."""
    tensordict._device = device


def choices(spec: Choice) -> list[Any]:
    """What a ``Choice`` spec chooses from."""
    return spec._choices


def holder(transform: Transform) -> Transform | EnvBase | None:
    """The Compose or env that directly holds ``transform``."""
    reference = transform.__dict__.get("_container")
    return None if reference is None else reference()


def is_being_attached() -> bool:
    """Whether the running ``train(False)`` is the one that TorchRL issues whenever it attaches a transform."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_name in ("train", "eval"):
        frame = frame.f_back
    return frame.f_globals.get("__name__") == _TRANSFORM_MODULE


def as_policy(policy: Any, env: EnvBase, trusted: bool) -> Policy:
    """Wrap a plain module or function as ``EnvBase.rollout`` does."""
    return _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True, trust_policy=trusted)


def only_calls_forward(module: nn.Module) -> bool:
    """Whether calling ``module`` runs its class's ``forward`` and nothing else: no hook, and no compiled form."""
    return (
        type(module).__call__ is nn.Module.__call__
        and "forward" not in vars(module)
        and module._compiled_call_impl is None
        and not any(getattr(module, hooks) or getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)
    )


def only_passes_tensors(module: Any) -> bool:
    """Whether a ``TensorDictModule`` calls its module with its inputs in order, and writes each output in place."""
    return (
        only_calls_forward(module)
        and module.inplace is True
        and module._kwargs is None
        and module.method is None
        and not module.method_kwargs
        and "_" not in module.out_keys
    )


def only_runs_its_modules(sequence: Any) -> bool:
    """Whether a ``TensorDictSequential`` runs each of its modules in place, and keeps all that they write."""
    return (
        only_calls_forward(sequence)
        and sequence.inplace is None
        and not sequence.partial_tolerant
        and not sequence._select_before_return
    )


def advance(env: EnvBase, stepped: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """What a rollout stores for a step, and the input of the next one, with no reset between."""
    return env._post_step_mdp_hooks(stepped, env.step_mdp(stepped))
