"""The private names of torch, TensorDict and TorchRL that the package reads; a test fails when one moves.

Hooks that a subclass overrides (``_step``, ``_reset`` and so on) stay with that subclass.
"""

from __future__ import annotations

import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torchrl
from tensordict import TensorDict, TensorDictBase
from torch import nn
from torchrl.data import Choice
from torchrl.envs import CatFrames, Compose, EnvBase, Transform
from torchrl.envs.transforms._base import _CallableTransform
from torchrl.envs.utils import _make_compatible_policy, _update_during_reset
from torchrl.modules.tensordict_module.common import _forward_hook_safe_action

Policy = Callable[[TensorDictBase], Any]

#: The release of TorchRL, for the names that only some of the supported ones have.
TORCHRL = tuple(map(int, re.findall(r"\d+", torchrl.__version__)[:3]))
#: The attributes in which a module keeps its hooks.
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
#: The attributes in which envs and transforms, and tensordicts and specs, keep what they have worked out.
ENV_CACHES = ("_parent", "_cache")
DATA_CACHES = ("_cache", "_bounds_cache", "_encode_memo_dict")
#: The attribute by which a transform knows its Compose or its env.
HOLDER = "_container"

_TRANSFORM_MODULE = Transform.__module__
_ENV_HOOKS = (
    *("_step", "_call", "_reset", "_inv_call", "_reset_env_preprocess", "_post_step_mdp_hooks"),
    *("_apply_transform", "_inv_apply_transform"),
)


def default_device_may_be_set() -> bool:
    """A cheap test before a dear one: a default device is a torch function mode of the current thread."""
    return torch._C._len_torch_function_stack() > 0


def version(tensor: torch.Tensor) -> int | None:
    """A number that grows when ``tensor`` is changed in place, or ``None`` if it keeps none."""
    return None if tensor.is_inference() else tensor._version


def is_vmapped(tensor: torch.Tensor) -> bool:
    """Whether ``tensor`` is one of those that ``vmap`` leaves behind, which no operator takes."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def exchange_caches(owner: Any, names: Sequence[str], others: dict[str, Any]) -> dict[str, Any]:
    """Take the caches out of ``owner``, and give it ``others``, or empty ones."""
    state = vars(owner)
    taken = {name: state[name] for name in names if name in state}
    state.update({name: {} if isinstance(cache, dict) else None for name, cache in taken.items()}, **others)
    return taken


def thread_target(thread: threading.Thread) -> Any:
    """What a thread runs."""
    return vars(thread).get("_target") or type(thread).run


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


def forget_devices(state: dict[Any, Any]) -> None:
    """Let a state dict load anywhere. That of a TensorDict notes its device, and one on another would refuse it."""
    for name, notes in getattr(state, "_metadata", {}).items():
        if "device" in notes:
            state._metadata = {**state._metadata, name: {**notes, "device": None}}  # type: ignore[attr-defined]


def choices(spec: Choice) -> list[Any]:
    """What a ``Choice`` spec chooses from."""
    return spec._choices


def holder(transform: Transform) -> Transform | EnvBase | None:
    """The Compose or env that directly holds ``transform``."""
    reference = vars(transform).get(HOLDER)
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
    return not vars(module)["_forward_hooks"] and _is_plain_but_for_forward_hooks(module)


def only_projects(module: nn.Module) -> bool:
    """Whether calling ``module`` runs its class's ``forward``, and then only the hook that ``safe=True`` adds."""
    hooks = list(vars(module)["_forward_hooks"].values())
    return hooks == [_forward_hook_safe_action] and _is_plain_but_for_forward_hooks(module)


def _is_plain_but_for_forward_hooks(module: nn.Module) -> bool:
    own, shared = vars(module), nn.modules.module
    return (
        type(module).__call__ is nn.Module.__call__
        and "forward" not in own
        and module._compiled_call_impl is None
        and not (own["_forward_pre_hooks"] or own["_backward_pre_hooks"] or own["_backward_hooks"])
        and not (shared._global_forward_pre_hooks or shared._global_forward_hooks)
        and not (shared._global_backward_pre_hooks or shared._global_backward_hooks)
    )


def only_passes_tensors(module: Any) -> bool:
    """Whether a ``TensorDictModule`` calls its module with its inputs in order, and writes each output in place."""
    return (
        module.inplace is True
        and module._kwargs is None
        and module.method is None
        and not module.method_kwargs
        and "_" not in module.out_keys
    )


def only_runs_its_modules(sequence: Any) -> bool:
    """Whether a ``TensorDictSequential`` runs each of its modules in place, and keeps all that they write."""
    return sequence.inplace is None and not sequence.partial_tolerant and not sequence._select_before_return


def samples_anew(sequence: Any) -> bool:
    """Whether a probabilistic sequence's head draws a sample, as opposed to scoring one that is there."""
    return sequence._requires_sample


def draws_plainly(head: Any) -> bool:
    """Whether a probabilistic module draws one sample, from torch's own generator."""
    return head.num_samples is None and head._generator is None and head._generator_key is None


def template(network: Any) -> nn.Sequential:
    """The layers of a multi-agent network, without their weights."""
    return network._empty_net


def advance(env: EnvBase, stepped: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """What a rollout stores for a step, and the input of the next one, with no reset between."""
    hook, following = after_step_mdp_hook(env), env.step_mdp(stepped)
    return (stepped, following) if hook is None else hook(stepped, following)


class TransformHooks(NamedTuple):
    """What ``TransformedEnv`` calls on a transform; ``None`` for what would do nothing."""

    inverse: Any
    step: Any
    #: What ``step`` comes to, where a transform does not look at a step's inputs.
    call: Any
    before_reset: Any
    reset: Any
    after_step_mdp: Any


def transform_hooks(transform: Transform) -> TransformHooks:
    """The hooks of ``transform``, as it now is."""

    def own(name: str, has_work: object = False) -> Any:
        inherited = name not in vars(transform) and getattr(type(transform), name) is getattr(Transform, name)
        return None if inherited and not has_work else getattr(transform, name)

    inverse = own("_inv_call") or own("_inv_call", transform.in_keys_inv)
    if type(transform) is _CallableTransform:
        inverse = None
    return TransformHooks(
        inverse,
        own("_step"),
        own("_call") or own("_call", not own("_step") and transform.in_keys),
        own("_reset_env_preprocess", inverse and transform.enable_inv_on_reset),
        own("_reset"),
        own("_post_step_mdp_hooks"),
    )


def only_maps_values(transform: Transform) -> bool:
    """Whether all that a transform does to a step's outputs is to put each of its keys through one function."""
    return type(transform)._call is Transform._call and "_call" not in vars(transform) and bool(transform.in_keys)


def has_own_hooks(part: Transform | EnvBase) -> bool:
    """Whether a hook has been replaced on this one object."""
    return not vars(part).keys().isdisjoint(_ENV_HOOKS)


def composes_its_own_way(transform: Compose) -> bool:
    """Whether a Compose does more in a step or a reset than run its transforms."""
    overrides = any(getattr(type(transform), name) is not getattr(Compose, name) for name in _ENV_HOOKS)
    return overrides or has_own_hooks(transform)


def hook_choices(part: Transform | EnvBase) -> list[Any]:
    """The attributes that decide which of a part's hooks have work."""
    return list(map(vars(part).get, (*_ENV_HOOKS, "_in_keys", "_in_keys_inv", "enable_inv_on_reset")))


def attribute_values(part: nn.Module) -> list[Any]:
    """All of a module's attributes but its tensors."""
    return [*vars(part).values(), *part._modules.values()]


def buffers(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers, live."""
    return module._buffers


def value_functions(transform: Transform) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """What a transform does to one value, and its inverse."""
    return transform._apply_transform, transform._inv_apply_transform


def looks_ahead(transform: CatFrames) -> bool:
    """Whether it has one of the options that work on stored data alone."""
    return TORCHRL >= (0, 14) and (transform.future or transform.mask_key is not None)


def frame_buffer(transform: CatFrames, key: Any) -> torch.Tensor:
    """The frames that it has kept of ``key``."""
    return transform._buffers[f"_cat_buffers_{key}"]


def step_base_env(env: EnvBase, inputs: TensorDictBase) -> TensorDictBase:
    """A step, as ``TransformedEnv`` takes it, before :func:`complete_done`."""
    return env._step(inputs)


def reset_base_env(env: EnvBase, inputs: TensorDictBase | None) -> TensorDictBase:
    """A reset, as ``TransformedEnv`` makes it, before :func:`complete_done`."""
    return env._reset(inputs)


def complete_done(env: EnvBase, outputs: TensorDictBase) -> None:
    """Give ``outputs`` each flag of the env's spec, in its shape."""
    env._complete_done(env.full_done_spec, outputs)


def steps_its_own_way(env: EnvBase, base: EnvBase) -> bool:
    """Whether it resets by itself, checks types at each step, or has shapes that vary."""
    return vars(env).get("_torchrl_native_autoreset") or env._has_dynamic_specs or base.run_type_checks


def is_compiled(env: EnvBase) -> bool:
    """Whether ``env.compile()`` has replaced its ``step_and_maybe_reset``."""
    return vars(env).get("_compiled_step_and_maybe_reset") is not None


def skipped_step(env: EnvBase, inputs: TensorDictBase) -> TensorDictBase:
    """The outputs of a step that no env takes."""
    return env._skip_tensordict(inputs)


def after_step_mdp_hook(env: EnvBase) -> Any:
    """What an env runs on a stored step and the inputs of the next, if anything."""
    return env._post_step_mdp_hooks


def carried_observations(env: EnvBase) -> list[Any]:
    """The observation keys that ``step_mdp`` carries on."""
    return env._observation_keys_step_mdp


def allows_done_after_reset(env: EnvBase) -> bool:
    """Whether an episode may end with its reset."""
    return env._allow_done_after_reset


def reset_key(done_key: Any) -> Any:
    """The key of the mask that resets what ``done_key`` ends."""
    return "_reset" if isinstance(done_key, str) else (*done_key[:-1], "_reset")


def merge_reset(env: EnvBase, fresh: TensorDictBase, running: TensorDictBase) -> TensorDictBase:
    """``running`` with ``fresh`` where its reset masks say so."""
    return _update_during_reset(fresh, running, env.reset_keys)
