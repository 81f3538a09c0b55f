"""What differs between kinds of vector env: how chosen sub-envs are reset, seeded and reached."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import ArrayLike
from torch.torch_version import TorchVersion

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import OutOfReach, SubEnvs, Task
from torchrl_devicekit.libs.common.logged import add_log
from torchrl_devicekit.libs.common.protocol import CannotReplay, Options, Seeds
from torchrl_devicekit.libs.common.schema import allocate_rows, store_row
from torchrl_devicekit.libs.gymnasium.array_env import Reset, sample_actions
from torchrl_devicekit.libs.gymnasium.schema import GymSchema, SpaceDescription, describe_space, require_same_space
from torchrl_devicekit.state.simulators.episode_log import EpisodeLog

#: Observations, rewards, terminations, truncations and infos, each for all sub-envs.
VectorStep = tuple[Any, Array, Array, Array, Mapping[str, Any]]

ONE_LINE_FIX = 'Pass vectorization_mode="sync" to gymnasium.make_vec, or call make_env(id, num_envs=N).'
_TRIALS = 8
#: Earlier releases of ale-py hang at a reset of some sub-envs.
_OLDEST_ALE = "0.12.1"
_NO_SEED = -1


class _ResetOptions(dict[str, Any]):
    """Options in which every wrapper finds ``reset_mask`` and no sub-env does.

    The vector env pops the mask, and RecordEpisodeStatistics, which looks later, would forget all running episodes.
    """

    def __init__(self, options: Mapping[str, Any] | None, mask: Array) -> None:
        super().__init__(options or {}, reset_mask=mask)
        self.mask = mask

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def __contains__(self, key: object) -> bool:
        return key == "reset_mask" or super().__contains__(key)

    def __missing__(self, key: str) -> Array:
        if key != "reset_mask":
            raise KeyError(key)
        return self.mask

    def pop(self, key: str, *default: Any) -> Any:
        return super().pop(key, self.mask) if key == "reset_mask" else super().pop(key, *default)


class Driver(SubEnvs):
    """Drives a vector env of no known kind. ``env`` is the outermost wrapper, and ``core`` what is under them all."""

    #: Whether it is certain to honour ``reset_mask``. Gymnasium asks that of the DISABLED mode alone.
    resets_chosen = False
    #: Whether each info entry takes the dtype of the first sub-env's value.
    casts_infos = False
    #: Whether SAME_STEP autoreset gives the last info of an episode.
    keeps_final_info = True

    def __init__(self, env: VectorEnv) -> None:
        self.env, self.size = env, env.num_envs
        mode = getattr(self.core, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        if self.size > 1 and self.mode == AutoresetMode.NEXT_STEP:
            self._require_partial_resets()

    @property
    def core(self) -> Any:
        return self.env.unwrapped

    def step(self, actions: object) -> VectorStep:
        """What the vector env's ``step`` returns."""
        return self.env.step(actions)

    def reset(self, seeds: Seeds, options: Options, ended: set[int] | None) -> Reset:
        """Observations and infos with a row for every sub-env, of which those in ``seeds`` are new.

        ``ended`` has those whose episode is over, or is ``None`` if someone else may have stepped the env.
        """
        seed = None if all(seed is None for seed in seeds.values()) else self._convert_seeds(seeds)
        return self.env.reset(seed=seed, options=self._add_reset_mask(seeds, options))

    def check_final_values(self, index: int, schema: GymSchema) -> None:
        """Raise if the autoreset overwrites last values. It is called when one equals the next episode's first."""

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        raise OutOfReach(
            f"{type(self.core).__name__} has no Python object for each sub-env, so call, get_attr and set_attr have "
            "nothing to reach. Use env.gym_env, which is the vector env itself."
        )

    def has_attr(self, name: str) -> bool:
        return name in vars(self.core)

    def start_logs(self) -> list[EpisodeLog]:
        """Return each sub-env's log, which the first call starts."""
        raise CannotReplay(
            f"the sub-envs of a {type(self.core).__name__} cannot be replayed, as those of "
            "make_env(id_or_function, num_envs=N) can"
        )

    def _convert_seeds(self, seeds: Seeds) -> Any:
        """The ``seed`` argument of a reset. Gymnasium's API has one number, to which each sub-env adds its own."""
        first, *others = {None if seed is None else seed - index for index, seed in seeds.items()}
        if others or first is None or first < 0:
            raise DeviceKitError(
                f"{type(self.core).__name__} takes one seed for the sub-envs that it resets, but got the seeds "
                f"{dict(seeds)}. Call reset() right after set_seed(), without static_seed."
            )
        return first

    def _add_reset_mask(self, seeds: Seeds, options: Options) -> Options:
        if len(seeds) == self.size:
            return options
        self._require_partial_resets()
        return _ResetOptions(options, mark_envs(self.size, seeds))

    def _require_partial_resets(self) -> None:
        if not self.resets_chosen and self.mode != AutoresetMode.DISABLED:
            raise DeviceKitError(
                f"{type(self.core).__name__} is not known to reset one sub-env alone (its autoreset mode is "
                f"{self.mode.name}), so a transition would cross a reset. {ONE_LINE_FIX}"
            )

    def _require_whole_batches(self, batch_size: int) -> None:
        if batch_size not in (0, self.size):
            raise DeviceKitError(
                f"{type(self.core).__name__} has batch_size={batch_size}, expected {self.size}, its num_envs: a row "
                "would hold another sub-env at each step. Make it without batch_size."
            )


class _GymnasiumDriver(Driver):
    resets_chosen = casts_infos = True
    #: The spaces that each sub-env must keep. A driver from an earlier release's pickle has none.
    _spaces: Sequence[tuple[str, SpaceDescription]] = ()

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        # With observation_mode="different", each sub-env has bounds of its own.
        names = ("action_space", "observation_space") if self.core.observation_mode == "same" else ("action_space",)
        self._spaces = [(name, describe_space(getattr(self.core, f"single_{name}"))) for name in names]

    def reset(self, seeds: Seeds, options: Options, ended: set[int] | None) -> Reset:
        result = super().reset(seeds, options, ended)
        for name, declared in self._spaces if ended is None else ():
            for space in self.core.get_attr(name):
                require_same_space(name, space, declared)
        return result

    def has_attr(self, name: str) -> bool:
        return not self.core.closed and any(self.core.call("has_wrapper_attr", name))

    def _convert_seeds(self, seeds: Seeds) -> list[int | None]:
        return [seeds.get(index) for index in range(self.size)]


class SyncDriver(_GymnasiumDriver):
    def step(self, actions: object) -> VectorStep:
        if self.mode != AutoresetMode.SAME_STEP:
            return self.env.step(actions)
        core = self.core
        envs, core.envs = core.envs, [_FinalCopy(env) for env in core.envs]
        try:
            return self.env.step(actions)
        finally:
            core.envs = envs

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        return [task(env) for task, env in zip(tasks, self.core.envs, strict=True)]

    def start_logs(self) -> list[EpisodeLog]:
        self.core.envs = [add_log(env) for env in self.core.envs]
        return [env.log for env in self.core.envs]


class _FinalCopy:
    """A sub-env that copies its last observation: if it reuses its array, the autoreset would overwrite that."""

    def __init__(self, env: Env) -> None:
        self._env = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def step(self, action: object) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        kept = copy.deepcopy(observation) if terminated or truncated else observation
        return kept, reward, terminated, truncated, info


class AsyncDriver(_GymnasiumDriver):
    _trusts_final_values = False

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        if self.mode == AutoresetMode.NEXT_STEP and not self.core.shared_memory:
            raise DeviceKitError(
                "An AsyncVectorEnv with shared_memory=False makes its NEXT_STEP autoreset even after a reset, so a "
                "transition would cross a reset. Make it with shared_memory=True or autoreset_mode='Disabled', or "
                "call make_env(env_function, num_envs=N, parallel=True)."
            )

    def check_final_values(self, index: int, schema: GymSchema) -> None:
        """Test a new copy of the sub-env in this process, since its worker cannot be asked."""
        if self._trusts_final_values:
            return
        with contextlib.closing(self.core.env_fns[index]()) as env:
            if (key := _find_overwritten_key(env, schema)) is not None:
                raise DeviceKitError(
                    f"Sub-env {index} reuses the memory of {key!r}, so the SAME_STEP autoreset of "
                    "an AsyncVectorEnv overwrites the last of each episode. Return copies, or use another mode."
                )
        self._trusts_final_values = True

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        # Asked first, since a worker ends at any exception.
        if not all(self.core.call("has_wrapper_attr", name)):
            raise DeviceKitError(f"A sub-env has no attribute {name!r}, nor has a wrapper of it. Check its spelling.")
        return tuple(self.core.call(name, *args, **kwargs))

    def keeps_statistics(self) -> bool:
        return self.has_attr("obs_rms") or self.has_attr("return_rms")

    def set_attr(self, name: str, values: object) -> None:
        try:
            self.core.set_attr(name, values)
        except ValueError as error:
            raise DeviceKitError(f"set_attr cannot set {name!r}: {error}") from error


def _find_overwritten_key(env: Env, schema: GymSchema) -> Key | None:
    """A key whose value, as a step returned it, is changed by the reset that follows."""
    env.reset(seed=0)
    rows = allocate_rows(schema.outputs, 2)
    for action in sample_actions(env.action_space, _TRIALS):
        observation, *_, info = env.step(action)
        store_row(schema.outputs, schema.split(observation, info), rows, 0)
        env.reset()
        store_row(schema.outputs, schema.split(observation, info), rows, 1)
        for key, (before, after) in rows.items():
            if not are_equal(before, after):
                return key
    return None


class AtariDriver(Driver):
    resets_chosen = True
    keeps_final_info = False

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        self._require_whole_batches(self.core.batch_size)

    def _convert_seeds(self, seeds: Seeds) -> Array:
        # One for each sub-env that is reset, as a C int.
        return np.array([_NO_SEED if seed is None else seed % 2**31 for _, seed in sorted(seeds.items())])

    def _require_partial_resets(self) -> None:
        if TorchVersion(found := sys.modules["ale_py"].__version__) < _OLDEST_ALE:
            raise DeviceKitError(
                f"The vector env of ale-py {found} cannot reset one sub-env alone, expected {_OLDEST_ALE} or later. "
                f"Upgrade it. Or: {ONE_LINE_FIX}"
            )


def make_driver(env: VectorEnv) -> Driver:
    """Return the driver for a vector env that is not EnvPool's."""
    drivers: dict[type, type[Driver]] = {SyncVectorEnv: SyncDriver, AsyncVectorEnv: AsyncDriver}
    if ale := sys.modules.get("ale_py.vector_env"):
        drivers[ale.AtariVectorEnv] = AtariDriver
    return next((driver for kind, driver in drivers.items() if isinstance(env.unwrapped, kind)), Driver)(env)


def are_equal(left: ArrayLike, right: ArrayLike) -> bool:
    """Whether two arrays are equal, with NaN equal to NaN."""
    return np.array_equal(left, right, equal_nan=all(np.asarray(side).dtype.kind in "fc" for side in (left, right)))


def mark_envs(size: int, indices: Iterable[int]) -> Array:
    """A flag for each of ``size`` sub-envs, set for these."""
    mask = np.zeros(size, bool)
    mask[list(indices)] = True
    return mask
