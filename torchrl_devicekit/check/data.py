"""Rules that hold a TorchRL env's data against its specs, at every step."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, MultiOneHot, NonTensor, OneHot, TensorSpec
from torchrl.envs import EnvBase, VecNormV2

from torchrl_devicekit.check.anatomy import CASTS, peel, tensors
from torchrl_devicekit.check.journal import Journal
from torchrl_devicekit.check.locate import definition
from torchrl_devicekit.check.spaces import FIND_THE_NAN, beyond
from torchrl_devicekit.check.static import report_dtype
from torchrl_devicekit.check.trail import Trail
from torchrl_devicekit.dtypes import Array, Arrays, Key, locate, to_array
from torchrl_devicekit.flat import as_path
from torchrl_devicekit.transforms.chain import leaf_specs

Test = Callable[[torch.Tensor], bool]
_REDECLARE = "Make the spec and the data agree. A transform that changes a key must also transform its spec."


class DataRules:
    """Checks the tensordicts of one env. ``sampled`` says that there is no policy."""

    def __init__(self, journal: Journal, env: EnvBase, device: torch.device, trail: Trail, sampled: bool) -> None:
        self.journal, self.env, self.device, self.trail = journal, env, device, trail
        self.sampled = sampled
        self.base = peel(env)[0]
        self.observations = _tensor_specs(env.full_observation_spec, env.full_done_spec)
        self.outputs = {**self.observations, **_tensor_specs(env.full_reward_spec)}
        self.actions = _tensor_specs(env.full_action_spec)
        self.known = {*leaf_specs(env.full_observation_spec, env.full_state_spec), *self.outputs, *self.actions}
        self._bounds = {key: _bounds(spec) for key, spec in {**self.outputs, **self.actions}.items()}

    def check_output(self, tensordict: TensorDictBase, hook: str) -> Arrays:
        """Check what the hook ``_reset`` or ``_step`` led to, and return a copy of it."""
        values, specs = tensors(tensordict), self.outputs if hook == "_step" else self.observations
        for key in specs.keys() - values.keys():
            expected = f"every key of the specs after {hook[1:]}"
            self._add("key-mismatch", hook, key, lambda _: False, "no such key in the data", expected, _REDECLARE)
        arrays = {key: to_array(value).copy() for key, value in values.items()}
        for key, value in values.items():
            if key in specs:
                self._check_form(hook, key, value, specs[key])
                self._check_values(hook, key, arrays[key], specs[key])
            elif hook == "_step" and key not in self.known:
                self._check_undeclared(key, value)
        return arrays

    def check_actions(self, tensordict: TensorDictBase) -> Arrays:
        """Check what the policy wrote, and return a copy of it."""
        values, arrays = tensors(tensordict), {}
        for key, spec in self.actions.items():
            value = values.get(key)
            if value is None:
                self._illegal(
                    key, "the policy did not write it", f"the keys {list(self.actions)}", "Add it to out_keys."
                )
                continue
            array = arrays[key] = to_array(value).copy()
            if not self._fits(value, spec):
                found, expected = f"shape {tuple(value.shape)}", f"shape {tuple(spec.shape)}"
                self._illegal(key, found, expected, "Size the policy's output from env.action_spec.")
            elif not _finite(array):
                fix = "The policy has diverged or was given a NaN: check its inputs and weights."
                self._illegal(key, locate(array, ~np.isfinite(array)), "finite numbers", fix)
            elif problem := self._outside(key, array, spec):
                fix = "Bound the policy's output, as TanhNormal, OneHotCategorical or safe=True do."
                self._illegal(key, *problem, fix)
            elif value.dtype != spec.dtype and value.is_floating_point():
                found, expected = f"the policy wrote {value.dtype}", f"{spec.dtype}, as the spec declares"
                fix = "Make the policy produce the spec's dtype, or let make_env convert it."
                self.journal.add(
                    "dtype-mismatch", key, found, expected, fix, severity="warning", of_policy=not self.sampled
                )
        return arrays

    def check_batch(self, batch: TensorDictBase, arrays: Arrays) -> None:
        """Check the results in a collector's batch, whose copy is ``arrays``, one step at a time."""
        self.trail.latest.clear()
        results, dim = tensors(batch["next"]), len(self.env.batch_size)
        for key, spec in self.outputs.items():
            if key in results:
                self._check_form("_step", key, results[key].select(dim, -1), spec)
                for array in np.moveaxis(arrays[("next", *as_path(key))], dim, 0):
                    self._check_values("_step", key, np.asarray(array), spec)

    def _illegal(self, key: Key, found: str, expected: str, fix: str) -> None:
        if self.sampled:
            found = f"the action spec's own sample: {found}"
            fix = "Give the spec finite bounds that float32 can hold, or use make_env, whose specs sample legally."
        if self.sampled or not self.journal.has(["non-finite"]):
            self.journal.add("illegal-action", key, found, expected, fix, of_policy=not self.sampled)

    def _check_form(self, hook: str, key: Key, value: torch.Tensor, spec: TensorSpec) -> None:
        if value.dtype != spec.dtype:
            found, expected = str(value.dtype), f"{spec.dtype}, as its spec declares"
            self._add("dtype-mismatch", hook, key, lambda t: t.dtype == value.dtype, found, expected, _REDECLARE)
            self._check_dtype(hook, key, value)
        if not self._fits(value, spec):
            found, expected = f"shape {tuple(value.shape)}", f"shape {tuple(spec.shape)}, as its spec declares"
            self._add("shape-mismatch", hook, key, lambda t: t.shape == value.shape, found, expected, _REDECLARE)
        if spec.device is not None and value.device.type != spec.device.type:
            found, expected = f"data on {value.device}", f"{spec.device}, as its spec declares"
            fix = "Create it with device=self.device, or on the device of the tensor that it comes from."
            self._add("wrong-device", hook, key, lambda t: t.device == value.device, found, expected, fix)

    def _check_values(self, hook: str, key: Key, array: Array, spec: TensorSpec) -> None:
        if not _finite(array):
            culprit = self.trail.blame(hook, key, lambda t: not _finite(to_array(t)))
            found = locate(array, ~np.isfinite(array))
            if isinstance(culprit, CASTS):
                fix = "Rescale it before the cast, as make_env(normalize_obs=True) does."
                self.journal.add("overflow", key, f"{found} after the cast", "a value that fits its dtype", fix)
            elif not self.journal.has(["non-finite"], key):
                self.journal.add(
                    "non-finite",
                    key,
                    found,
                    "finite numbers",
                    FIND_THE_NAN,
                    transform=culprit,
                    location=self._at(hook, culprit),
                )
            elif isinstance(culprit, VecNormV2):
                fix = "Use NormalizeObservation, whose statistics survive a NaN."
                found = "one NaN has entered its statistics, so every later value is NaN"
                self.journal.add("bad-normaliser", key, found, "finite statistics", fix, transform=culprit)
        elif (problem := self._outside(key, array, spec)) and not self.journal.has(["out-of-bounds"], key):
            fix = "Widen the spec, or clip the value. A transform that rescales a key must also transform its spec."

            def is_bad(tensor: torch.Tensor) -> bool:
                return self._outside(key, to_array(tensor), spec) is not None

            self._add("out-of-bounds", hook, key, is_bad, *problem, fix)

    def _check_undeclared(self, key: Key, value: torch.Tensor) -> None:
        self._check_dtype("_step", key, value)
        if not (key if isinstance(key, str) else key[-1]).startswith("_"):
            culprit = self.trail.blame("_step", key, lambda _: True)
            self.journal.add(
                "key-mismatch",
                key,
                "a key that no spec declares",
                "a spec for it: batched envs and collectors drop or miss undeclared keys",
                "Add it to the observation spec.",
                severity="warning",
                transform=culprit,
                location=self._at("_step", culprit),
            )

    def _check_dtype(self, hook: str, key: Key, value: torch.Tensor) -> None:
        culprit = self.trail.blame(hook, key, lambda t: t.dtype == value.dtype)
        report_dtype(self.journal, self.device, key, value.dtype, "data", culprit, self._at(hook, culprit))

    def _add(self, code: str, hook: str, key: Key, is_bad: Test, found: str, expected: str, fix: str) -> None:
        culprit = self.trail.blame(hook, key, is_bad)
        if culprit is not None or not self.journal.has([code], key):
            self.journal.add(code, key, found, expected, fix, transform=culprit, location=self._at(hook, culprit))

    def _at(self, hook: str, culprit: object) -> str | None:
        return definition(self.base, (hook,)) if culprit is None else None

    def _fits(self, value: torch.Tensor, spec: TensorSpec) -> bool:
        sizes = zip(value.shape, spec.shape, strict=False)
        return value.ndim == len(spec.shape) and all(declared in (size, -1) for size, declared in sizes)

    def _outside(self, key: Key, array: Array, spec: TensorSpec) -> tuple[str, str] | None:
        bounds = self._bounds[key]
        if bounds is None or array.shape != spec.shape:
            return None
        problem = beyond(array, *bounds)
        if problem is None and not isinstance(spec, Bounded) and array.dtype.kind == "f":
            fractions = array != np.rint(array)
            problem = (locate(array, fractions), "whole numbers") if fractions.any() else None
        if (
            problem is None
            and isinstance(spec, OneHot)
            and not isinstance(spec, MultiOneHot)
            and not array.any(-1).all()
        ):
            return "a vector of zeros", "a one-hot vector"
        return problem


def _tensor_specs(*composites: TensorSpec) -> dict[Key, TensorSpec]:
    specs = leaf_specs(*composites)
    return {key: spec for key, spec in specs.items() if not isinstance(spec, NonTensor) and spec.dtype is not None}


def _finite(array: Array) -> bool:
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())


def _bounds(spec: TensorSpec) -> tuple[Array, Array] | None:
    """Taken once and to the host: a spec's own ``is_in`` would wait for the device at every key of every step."""
    if isinstance(spec, Bounded):
        return to_array(spec.low), to_array(spec.high)
    if isinstance(spec, (OneHot, Binary)):
        return np.array(0), np.array(1)
    if isinstance(spec, MultiCategorical):
        return np.array(0), to_array(spec.nvec) - 1
    return (np.array(0), np.array(spec.n - 1)) if isinstance(spec, Categorical) and spec.n > 0 else None
