"""What differs between kinds of vector env: how chosen sub-envs are reset, seeded and reached."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import ArrayLike

from torchrl_devicekit.core.arrays import Array
from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common.attributes import OutOfReach, SubEnvs, Task
from torchrl_devicekit.libs.common.protocol import CannotReplay, Options, Seeds
from torchrl_devicekit.libs.gymnasium.array_env import Reset
from torchrl_devicekit.libs.gymnasium.schema import GymSchema
from torchrl_devicekit.state.simulators.episode_log import EpisodeLog

#: Observations, rewards, terminations, truncations and infos, each for all sub-envs.
VectorStep = tuple[Any, Array, Array, Array, Mapping[str, Any]]

ONE_LINE_FIX = 'Pass vectorization_mode="sync" to gymnasium.make_vec, or call make_env(id, num_envs=N).'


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

    def count_envs(self) -> int:
        return self.size

    def run_tasks(self, tasks: Sequence[Task]) -> list[Any]:
        raise OutOfReach(
            f"{type(self.core).__name__} has no Python object for each sub-env, so call, get_attr and set_attr have "
            "nothing to reach. Use env.gym_env, which is the vector env itself."
        )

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


def are_equal(left: ArrayLike, right: ArrayLike) -> bool:
    """Whether two arrays are equal, with NaN equal to NaN."""
    return np.array_equal(left, right, equal_nan=all(np.asarray(side).dtype.kind in "fc" for side in (left, right)))


def mark_envs(size: int, indices: Iterable[int]) -> Array:
    """A flag for each of ``size`` sub-envs, set for these."""
    mask = np.zeros(size, bool)
    mask[list(indices)] = True
    return mask
