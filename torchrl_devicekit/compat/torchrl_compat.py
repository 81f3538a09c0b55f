"""The private names of TorchRL that the package uses. A test fails when one moves."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.utils import NestedKey
from torch import nn
from torchrl import envs
from torchrl.collectors import _evaluator
from torchrl.data import Choice, TensorSpec
from torchrl.envs import Compose, EnvBase, Transform
from torchrl.envs.transforms._base import _CallableTransform
from torchrl.envs.utils import _make_compatible_policy, _update_during_reset
from torchrl.modules import MultiAgentMLP
from torchrl.modules.tensordict_module.common import _forward_hook_safe_action

from torchrl_devicekit.compat.call_stack import is_evaluating
from torchrl_devicekit.compat.torch_compat import is_plain_but_for_forward_hooks

Policy = Callable[[TensorDictBase], TensorDictBase]
#: One of TorchRL's hooks. It takes one or two tensordicts, and returns as many or the last of them.
StockHook = Callable[..., TensorDictBase]
#: The attributes in which envs and transforms, and tensordicts and specs, keep what they have worked out.
ENV_CACHES = ("_parent", "_cache")
DATA_CACHES = ("_cache", "_bounds_cache", "_encode_memo_dict", "_last_op", "_last_op_queue")
#: The attribute by which a transform knows its Compose or its env.
HOLDER = "_container"
#: The name under which a ``TransformedEnv`` registers its transform, once it has its base env.
TRANSFORM_SLOT = "_transform"
#: The methods through which every step and every reset of a stock env goes.
STEP_AND_RESET = ("_step", "_reset")
_ENV_HOOKS = (
    *("_step", "_call", "_reset", "_inv_call", "_reset_env_preprocess", "_post_step_mdp_hooks"),
    *("_apply_transform", "_inv_apply_transform"),
)


def get_choices(spec: Choice) -> list[TensorSpec | TensorDictBase]:
    """What a ``Choice`` spec chooses from."""
    return spec._choices


def get_holder(transform: Transform) -> Transform | EnvBase | None:
    """The Compose or env that directly holds ``transform``."""
    reference = vars(transform).get(HOLDER)
    return None if reference is None else reference()


class Place(NamedTuple):
    """Where a transform stands: the Compose or env that holds it, and its parent env if that has been built."""

    holder: Transform | EnvBase | None
    parent: EnvBase | None


def get_place(transform: Transform) -> Place:
    """Return where ``transform`` stands."""
    return Place(get_holder(transform), vars(transform).get("_parent"))


def swap_places(places: dict[Transform, Place]) -> None:
    """Put each transform into its place in ``places``, which then has the place that the transform left."""
    for transform, place in places.items():
        places[transform] = get_place(transform)
        vars(transform)[HOLDER] = None if place.holder is None else weakref.ref(place.holder)
        vars(transform)["_parent"] = place.parent


def get_given_keys(transform: Transform) -> list[list[NestedKey] | None]:
    """Return a transform's four key lists in the order of its arguments, with ``None`` for those left to infer."""
    return [vars(transform).get(name) for name in ("_in_keys", "_out_keys", "_in_keys_inv", "_out_keys_inv")]


def freeze_if_evaluating(env: EnvBase) -> None:
    """Under an ``Evaluator``, freeze the ``VecNorm`` transforms of ``env`` as it does those of the env it is given."""
    if is_evaluating():
        _evaluator._freeze_vecnorm(env)


def as_policy(policy: Callable[..., object], env: EnvBase, trusted: bool) -> Policy:
    """Wrap a plain module or function as ``EnvBase.rollout`` does."""
    return _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True, trust_policy=trusted)


def only_projects(module: nn.Module) -> bool:
    """Whether calling ``module`` runs its class's ``forward``, and then only the hook that ``safe=True`` adds."""
    hooks = list(vars(module)["_forward_hooks"].values())
    return hooks == [_forward_hook_safe_action] and is_plain_but_for_forward_hooks(module)


def get_template(network: MultiAgentMLP) -> nn.Sequential:
    """The layers of a multi-agent network, without their weights."""
    return network._empty_net


def run_step_mdp(env: EnvBase, stepped: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    """What a rollout stores for a step, and the input of the next one, with no reset between."""
    hook, following = get_after_step_mdp_hook(env), env.step_mdp(stepped)
    return (stepped, following) if hook is None else hook(stepped, following)


class TransformHooks(NamedTuple):
    """What ``TransformedEnv`` calls on a transform; ``None`` for what would do nothing."""

    inverse: StockHook | None
    step: StockHook | None
    #: Takes the place of ``step`` for a transform that does not look at a step's inputs.
    call: StockHook | None
    before_reset: StockHook | None
    reset: StockHook | None
    after_step_mdp: StockHook | None


def get_hooks(transform: Transform) -> TransformHooks:
    """The hooks of ``transform``, as it now is."""

    def own(name: str, has_work: object = False) -> StockHook | None:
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


def list_hook_settings(part: Transform | EnvBase) -> list[object]:
    """The attributes that decide which of a part's hooks have work."""
    return list(map(vars(part).get, (*_ENV_HOOKS, "_in_keys", "_in_keys_inv", "enable_inv_on_reset")))


def get_value_functions(transform: Transform) -> tuple[Callable[[torch.Tensor], torch.Tensor], ...]:
    """What a transform does to one value, and its inverse."""
    return transform._apply_transform, transform._inv_apply_transform


def get_frame_buffer(transform: envs.CatFrames, key: NestedKey) -> torch.Tensor:
    """The frames that a ``CatFrames`` has kept of ``key``."""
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
    """Whether an env resets by itself, checks types at each step, or has shapes that vary."""
    return vars(env).get("_torchrl_native_autoreset") or env._has_dynamic_specs or base.run_type_checks


def skip_step(env: EnvBase, inputs: TensorDictBase) -> TensorDictBase:
    """The outputs of a step that no env takes."""
    return env._skip_tensordict(inputs)


def get_after_step_mdp_hook(env: EnvBase) -> StockHook | None:
    """What an env runs on a stored step and the inputs of the next, if anything."""
    return env._post_step_mdp_hooks


def get_carried_observations(env: EnvBase) -> list[NestedKey]:
    """The observation keys that ``step_mdp`` carries on."""
    return env._observation_keys_step_mdp


def allows_done_after_reset(env: EnvBase) -> bool:
    """Whether an episode may end with its reset."""
    return env._allow_done_after_reset


def get_reset_key(done_key: NestedKey) -> NestedKey:
    """The key of the mask that resets what ``done_key`` ends."""
    return "_reset" if isinstance(done_key, str) else (*done_key[:-1], "_reset")


def merge_reset(env: EnvBase, fresh: TensorDictBase, running: TensorDictBase) -> TensorDictBase:
    """``running`` with ``fresh`` where its reset masks say so."""
    return _update_during_reset(fresh, running, env.reset_keys)


def get_frame_buffer_names(transform: nn.Module) -> dict[str, str | tuple[str, ...]]:
    """Return the names of the buffers in which a ``CatFrames`` or a ``TimeMaxPool`` keeps frames, each with its key."""
    if isinstance(transform, envs.CatFrames):
        return {f"_cat_buffers_{key}": key for key in transform.in_keys}
    if isinstance(transform, envs.TimeMaxPool):
        return {transform._buffer_name(key): key for key in transform.in_keys}
    return {}


def list_memory_attributes(transform: nn.Module) -> tuple[str, ...]:
    """Return the plain attributes in which one of TorchRL's transforms remembers something between steps."""
    if isinstance(transform, envs.RandomTruncationTransform):
        return "_horizons", "_first_episode", "_initialized"
    if isinstance(transform, envs.TrajCounter):
        return ("_initialized",)
    return ("_saved_td_autorest",) if isinstance(transform, envs.AutoResetTransform) else ()


def empty_cache_but_input_spec(env: EnvBase) -> None:
    """Have a ``TransformedEnv`` build everything anew but the specs of its actions and state."""
    spec = env.input_spec
    env.empty_cache()
    vars(env)["_input_spec"] = spec
