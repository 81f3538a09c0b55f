"""``GymnasiumEnv``: the TorchRL env over a Gymnasium env, a vector env or a batch of envs."""

from __future__ import annotations

import functools
from typing import Any

import gymnasium
import torch
from gymnasium import Env
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from torchrl_devicekit.core.arguments import require_count, require_flag
from torchrl_devicekit.core.devices import HOST, host_default
from torchrl_devicekit.core.seeds import Seed, parse_seed
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common import batches
from torchrl_devicekit.libs.common.batches import Maker
from torchrl_devicekit.libs.common.host_env import HostEnv
from torchrl_devicekit.libs.common.info import InfoKeys, parse_info_keys
from torchrl_devicekit.libs.common.protocol import EnvBatch
from torchrl_devicekit.libs.gymnasium.build import EnvBuilder, refuse_make_kwargs
from torchrl_devicekit.libs.gymnasium.vector.batch import VectorBatch

GymSource = str | EnvSpec | Env | VectorEnv | Maker | list[Maker]


class GymnasiumEnv(HostEnv):
    """A TorchRL env on the host, in the env's own floats, over one Gymnasium env or a batch of them.

    It is the base env under :func:`make_env`. Attributes that it lacks, such as ``action_space``, are the Gymnasium
    env's.

    The env may return lists, scalars or tensors, in any float width, strides or byte order, and with dimensions of size
    one missing or extra. Everything is copied both ways, so it may reuse its arrays and change the action in place. A
    key may not start with ``_``, or be ``reward``, ``done``, ``terminated``, ``truncated``, ``next``, ``collector``,
    ``shape``, ``device``, ``dtype`` or ``space``. An ``info`` entry may hold numbers, arrays, tensors, strings and
    dicts of them, and becomes bool if its name contains ``action_mask``. If an env with a ``reward_space`` is under a
    wrapper that may change the reward, one extra reset and step find the reward's shape.

    With ``from_pixels``, an id is made with ``render_mode="rgb_array"``, and one extra reset finds the size of a frame.
    For an ``Env`` or a function, set ``render_mode`` yourself. An env that observes RGB frames already renders nothing.
    An id whose constructor accepts ``from_pixels`` or ``pixels_only``, even through ``**kwargs``, is only passed that
    keyword.

    A ``VectorEnv`` has these limits, which ``num_envs`` avoids:

    - It takes neither ``frame_skip`` nor ``from_pixels``.
    - One that is not Gymnasium's sync or async class, EnvPool or ALE must honour ``reset_mask`` in ``DISABLED`` mode,
      and takes one seed for all. In ``SAME_STEP`` mode nothing else, such as ``max_steps``, may end its episodes.
    - In ``SAME_STEP`` mode, an ``AsyncVectorEnv`` loses the last observation of an env that reuses its array. That is
      an error, and one more env may be built to find out.
    - In place of a ``NEXT_STEP`` autoreset, vector wrappers see a ``reset`` with ``options["reset_mask"]``. A wrapper
      of your own must change only the marked rows, and must not wait for an autoreset step.
    - Gymnasium casts observations to the declared dtype before they can be checked. It also gives an ``info`` entry the
      dtype of the first sub-env's value, so integers in an entry that should hold floats get a warning.

    Args:
        env_or_id: A Gymnasium id, ``Env`` or ``VectorEnv``, a function that returns one, or a list with a function for
            each env.
        num_envs: The number of envs in a batch, which needs an id or a function. ``None`` gives no batch dimension.
        parallel: ``True`` gives each env a process, and a number shares the envs among that many processes.
        info_keys: The entries of ``info`` to keep: a list of names, or a mapping from each name to its value for when
            it is absent.
        seed: The seed of the first reset. Env ``i`` of a batch gets ``seed + i``, or its own from a list.
        frame_skip: How often each action is repeated. The rewards are summed.
        categorical_action_encoding: Whether discrete actions and observations are indices, and not one-hot vectors.
        reward_dtype: ``torch.float32``, or ``torch.float64`` to keep rewards at full precision.
        from_pixels: Whether to observe rendered frames, under ``"pixels"``.
        pixels_only: With ``from_pixels``, ``False`` keeps the env's own observation too.
        **make_kwargs: Keywords for ``gymnasium.make``, which need an id.

    Raises:
        DeviceKitError: If the arguments do not fit the env, or one of its spaces cannot be carried.

    Example:
        >>> GymnasiumEnv("CartPole-v1", num_envs=2, seed=0).rollout(3).shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        env_or_id: GymSource,
        *,
        num_envs: int | None = None,
        parallel: bool | int = False,
        info_keys: InfoKeys = (),
        seed: Seed = None,
        frame_skip: int = 1,
        categorical_action_encoding: bool = False,
        reward_dtype: torch.dtype = torch.float32,
        from_pixels: bool | None = None,
        pixels_only: bool | None = None,
        **make_kwargs: Any,
    ) -> None:
        if "device" in make_kwargs:
            self.to(make_kwargs.pop("device") or HOST)
        if reward_dtype not in (torch.float32, torch.float64):
            raise DeviceKitError(f"reward_dtype is {reward_dtype}, expected torch.float32 or torch.float64.")
        require_flag("categorical_action_encoding", categorical_action_encoding)
        require_count("frame_skip", frame_skip)
        if isinstance(env_or_id, (list, tuple)):
            num_envs = batches.count_functions(env_or_id, num_envs)
        batches.require_batch(num_envs, parallel)
        pixels = {"from_pixels": from_pixels, "pixels_only": pixels_only}
        given = {name: value for name, value in pixels.items() if value is not None}
        builder = EnvBuilder(bool(categorical_action_encoding), parse_info_keys(info_keys), frame_skip, given)
        with host_default():
            batch = _open_envs(env_or_id, builder, num_envs, parallel, parse_seed(seed), make_kwargs)
        super().__init__(batch, num_envs is not None or isinstance(batch, VectorBatch), reward_dtype)
        self._set_seed(seed)

    @property
    def gym_env(self) -> Any:
        """The Gymnasium Env or VectorEnv underneath; with ``num_envs``, the list of envs (``None`` if parallel)."""
        batch = self.runner.batch
        return batch.env if isinstance(batch, VectorBatch) else self.get_library_envs()

    def render(self) -> Any:
        """Return what the env draws in its ``render_mode``; for a batch, a tuple with each env's."""
        return self.gym_env.render() if isinstance(self.gym_env, VectorEnv) else super().render()

    def __getattr__(self, name: str) -> Any:
        if hasattr(type(self), name):
            # A property has raised AttributeError, perhaps in the user's code. Let that error through as it is.
            return object.__getattribute__(self, name)
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "runner" not in self.__dict__:
                raise
        env = self.gym_env
        if isinstance(env, list) and name in ("render_mode", "metadata", "spec"):
            return getattr(env[0], name)
        if env is None or isinstance(env, list):
            if name not in ("observation_space", "action_space"):
                raise AttributeError(f"A batch of envs has no attribute {name!r}; its gym_env lists them.")
            return getattr(self.runner.schema, name.replace("space", "codec")).space
        return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)

    def __repr__(self) -> str:
        env = self.gym_env
        env = env[0] if isinstance(env, list) else env
        name = "in workers" if env is None else getattr(env.spec, "id", None) or type(env.unwrapped).__name__
        return f"GymnasiumEnv({name}, batch_size={list(self.batch_size)})"


def _open_envs(
    env: Any, builder: EnvBuilder, num_envs: int | None, parallel: bool | int, seed: Seed, make_kwargs: dict[str, Any]
) -> EnvBatch:
    if isinstance(env, (str, EnvSpec)):
        make = functools.partial(builder.from_id, env, make_kwargs)
        return batches.open_batch(batches.list_makers(make, False, num_envs, parallel), parallel, seed=seed)
    refuse_make_kwargs(env, make_kwargs)
    is_built = isinstance(env, (gymnasium.Env, VectorEnv)) or not (callable(env) or isinstance(env, (list, tuple)))
    if callable(env) and not is_built and num_envs is None and not parallel:
        env, is_built = env(), True  # It may be a vector env.
    if not isinstance(env, VectorEnv):
        makers = batches.list_makers(env, is_built, num_envs, parallel)
        return batches.open_batch(makers, parallel, builder.from_env, seed)
    batches.refuse_more_envs(env, env.num_envs, num_envs, parallel)
    fix = "Pass an id or a callable that returns an Env, with num_envs."
    if builder.frame_skip > 1:
        raise DeviceKitError(f"frame_skip cannot stop one sub-env of a VectorEnv at the end of its episode. {fix}")
    if builder.wants_pixels():
        raise DeviceKitError(f"from_pixels cannot render a sub-env of a VectorEnv before its autoreset. {fix}")
    return VectorBatch(env, builder.categorical, builder.info_keys)
