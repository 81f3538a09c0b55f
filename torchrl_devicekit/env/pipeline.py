"""An env and its transforms as one function over NumPy arrays, for the transforms whose effect is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from torchrl.envs import EnvBase, InitTracker, RewardSum, StepCounter, Transform

from torchrl_devicekit.devices import host_default
from torchrl_devicekit.dtypes import FLOAT32, Array, Arrays, Key, convert, numpy_dtype
from torchrl_devicekit.gym import GymnasiumEnv
from torchrl_devicekit.gym.arrays import FLAGS, ArrayEnv
from torchrl_devicekit.transforms import DeviceCast, DoubleToFloat, FloatAction, NormalizeObservation
from torchrl_devicekit.transforms.float_action import legal_action


class Pipeline:
    """Does to arrays what the transforms do to tensordicts. No stage writes into an array that it is given."""

    def __init__(self, env: ArrayEnv) -> None:
        self.env = env
        #: The keys that a step reads.
        self.inputs: list[Key] = [leaf.key for leaf in env.actions.leaves]
        #: The keys that a reset gives. A step gives these and the reward.
        self.outputs: list[Key] = [*(leaf.key for leaf in env.outputs), *FLAGS]
        self._inverses: list[Callable[[Arrays], None]] = []
        self._steps: list[Callable[[Arrays, Arrays], None]] = []
        self._resets: list[Callable[[Array | None, Arrays], None]] = []

    @classmethod
    def of(cls, base_env: EnvBase, transforms: Sequence[Transform]) -> Pipeline | None:
        """The pipeline for an env, or ``None`` if any part of it is unknown. Subclasses are unknown."""
        if type(base_env) is not GymnasiumEnv:
            return None
        arrays = base_env.arrays
        if any(leaf.dtype == object for leaf in (*arrays.outputs, *arrays.actions.leaves)):
            return None
        pipeline = cls(arrays)
        for transform in transforms:
            add = _STAGES.get(type(transform))
            if add is None or not add(pipeline, transform):
                return None
        return pipeline

    def step(self, inputs: Arrays) -> Arrays:
        """The entries of ``"next"``."""
        for inverse in self._inverses:
            inverse(inputs)
        with host_default():
            result = self.env.step(inputs)
        for stage in self._steps:
            stage(inputs, result)
        return result

    def reset(self, mask: Array | None = None) -> Arrays:
        """The first entries of an episode, in the rows that ``mask`` marks."""
        with host_default():
            result = self.env.reset(mask)
        partial = None if mask is None or mask.all() else mask
        for stage in self._resets:
            stage(partial, result)
        return result

    def restart(self, stepped: Arrays) -> Arrays:
        """The input of the step after ``stepped``, in which some episodes ended."""
        mask = stepped["done"].reshape(-1)
        result = self.reset(mask)
        if mask.all():
            return result
        return {
            key: np.where(mask.reshape(-1, *[1] * (new.ndim - 1)), new, stepped[key]) for key, new in result.items()
        }

    def _add_cast(self, cast: DeviceCast) -> bool:
        return cast.whole

    def _add_float_action(self, transform: FloatAction) -> bool:
        limits = transform.limits

        def inverse(inputs: Arrays) -> None:
            for key in limits:
                inputs[key] = legal_action(inputs[key], limits, key)

        if limits:
            self._inverses.insert(0, inverse)
        return True

    def _add_double_to_float(self, transform: DoubleToFloat) -> bool:
        plan = transform.plan
        if plan is None or transform.has_keys:
            return False
        outputs = [(key, numpy_dtype(dtype)) for key, dtype in plan.outputs.items()]

        def inverse(inputs: Arrays) -> None:
            for key in plan.inputs:
                inputs[key] = plan.restore(key, inputs[key])

        def narrow(_: object, result: Arrays) -> None:
            for key, dtype in outputs:
                if key in result:
                    result[key] = convert(result[key], dtype, key)

        if plan.inputs:
            self._inverses.insert(0, inverse)
        if outputs:
            self._steps.append(narrow)
            self._resets.append(narrow)
        return True

    def _add_normaliser(self, transform: NormalizeObservation) -> bool:
        targets, normalise, batch_dims = list(transform.targets.items()), transform.normalise, len(self.env.batch)

        def reset(mask: Array | None, result: Arrays) -> None:
            for in_key, out_key in targets:
                values = result[in_key]
                if mask is None:
                    result[out_key] = normalise(in_key, values, batch_dims)
                else:
                    result[out_key] = np.zeros(values.shape, FLOAT32)
                    result[out_key][mask] = normalise(in_key, values[mask], batch_dims)

        self.outputs += [out_key for _, out_key in targets if out_key not in self.outputs]
        self._steps.append(lambda inputs, result: reset(None, result))
        self._resets.append(reset)
        return True

    def _add_step_counter(self, counter: StepCounter) -> bool:
        key = counter.step_count_key

        def step(inputs: Arrays, result: Arrays) -> None:
            count = result[key] = inputs[key] + 1
            if counter.max_steps is not None and np.count_nonzero(cut := count >= counter.max_steps):
                result["truncated"] = result["truncated"] | cut
                result["done"] = result["done"] | cut

        self.inputs.append(key)
        self._steps.append(step)
        self._add_constant_at_reset(key, 0, np.dtype(np.int64))
        return counter.truncated_key == "truncated" and counter.update_done

    def _add_init_tracker(self, tracker: InitTracker) -> bool:
        key, shape = tracker.init_key, (*self.env.batch, 1)
        self._steps.append(lambda inputs, result: result.__setitem__(key, np.zeros(shape, bool)))
        self._add_constant_at_reset(key, 1, np.dtype(bool))
        return True

    def _add_reward_sum(self, transform: RewardSum) -> bool:
        if transform.in_keys != ["reward"] or getattr(transform, "reward_spec", False):
            return False
        (key,) = transform.out_keys
        self.inputs.append(key)
        self._steps.append(lambda inputs, result: result.__setitem__(key, inputs[key] + result["reward"]))
        self._add_constant_at_reset(key, 0, numpy_dtype(transform.parent.reward_spec.dtype))
        return True

    def _add_constant_at_reset(self, key: Key, value: int, dtype: np.dtype[np.generic]) -> None:
        shape = (*self.env.batch, 1)
        self.outputs += [key] * (key not in self.outputs)
        self._resets.append(lambda mask, result: result.__setitem__(key, np.full(shape, value, dtype)))


_STAGES: dict[type, Callable[[Pipeline, Transform], bool]] = {
    DeviceCast: Pipeline._add_cast,
    DoubleToFloat: Pipeline._add_double_to_float,
    FloatAction: Pipeline._add_float_action,
    InitTracker: Pipeline._add_init_tracker,
    NormalizeObservation: Pipeline._add_normaliser,
    RewardSum: Pipeline._add_reward_sum,
    StepCounter: Pipeline._add_step_counter,
}
