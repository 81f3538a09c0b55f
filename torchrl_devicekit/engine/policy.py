"""Policy steps: the modules of a policy, as functions that add to a flat dict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase, skip_existing
from torch import nn
from torchrl.data import Composite

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.core.keys import Key
from torchrl_devicekit.engine.arithmetic import Arithmetic
from torchrl_devicekit.engine.placement import WHOLE, AroundReset, Guard, Hook, Placement, join_reads
from torchrl_devicekit.engine.registry import register
from torchrl_devicekit.engine.stepper import Stepper, StockStepper
from torchrl_devicekit.engine.watch import PolicyWatch
from torchrl_devicekit.transforms.chain import flatten_specs


@dataclass
class Step:
    """Runs one module on the step data. It may hold the module's present settings, as a change builds it anew."""

    #: ``None`` for a step that stands for no module of its own.
    module: Policy | None
    run: Hook
    #: The keys that it looks at; ``None`` for the fallback, which is handed all.
    reads: Sequence[Key] | None = None


FastPath = Callable[[Any, Placement], list[Step] | None]
#: Takes a module's inputs, with ``None`` for a missing one. Returns the outputs, or ``None`` to fall back to the
#: module. Return ``None`` before drawing any random number.
Formula = Callable[..., Flat | None]
#: The keys of a module's inputs, and the formula that takes their values.
KeyedFormula = tuple[Sequence[Key], Formula]
FormulaBuilder = Callable[[Any, Arithmetic], KeyedFormula | None]

_FAST_PATHS: dict[type, FastPath] = {}


def policy_fast_path(*kinds: type) -> Callable[[FastPath], FastPath]:
    """Make a function the fast path of modules of exactly these types. It returns ``None`` for options it lacks."""
    return register(_FAST_PATHS, kinds)


def formula_fast_path(*kinds: type) -> Callable[[FormulaBuilder], FormulaBuilder]:
    """As :func:`policy_fast_path`, for a function that takes a module and returns its input keys and its formula.

    The fallback takes the inputs that the formula declines.
    """

    def register(make: FormulaBuilder) -> FormulaBuilder:
        @policy_fast_path(*kinds)
        def fast_path(module: Policy, placement: Placement) -> list[Step] | None:
            arithmetic = Arithmetic.of(placement)
            made = None if arithmetic is None else make(module, arithmetic)
            if made is None:
                return None
            keys, formula = made

            def run(data: Flat) -> None:
                outputs = formula(*map(data.get, keys))
                build_fallback_step(module, placement)(data) if outputs is None else data.update(outputs)

            return [Step(module, run, keys)]

        return make

    return register


def build_steps(module: Any, placement: Placement) -> list[Step]:
    """Return the fast path of ``module``, or else its fallback."""
    fast_path, steps = _FAST_PATHS.get(type(module)), None
    if fast_path is not None and (not isinstance(module, nn.Module) or torch_compat.only_calls_forward(module)):
        steps = fast_path(module, placement)
    elif fast_path is not None and torchrl_compat.only_projects(module) and (arithmetic := Arithmetic.of(placement)):
        steps = fast_path(module, placement)
        steps = None if steps is None else [*steps, _build_projection(module, arithmetic)]
    return [Step(module, build_fallback_step(module, placement))] if steps is None else steps


def build_fallback_step(module: Policy, placement: Placement) -> Hook:
    """Return a step that calls any module or function with a TensorDict."""

    def act(tensordict: TensorDictBase) -> None:
        result = module(tensordict)
        if result is not tensordict and result is not None:
            tensordict.update(result)

    def run(data: Flat) -> None:
        placement.fetch(data)
        if WHOLE in data:
            data[WHOLE] = data[WHOLE].copy()
            placement.run(act, data[WHOLE])
        else:
            placement.call(act, data)

    return run


def _build_projection(module: TensorDictModuleBase, arithmetic: Arithmetic) -> Step:
    """Return the step that ``safe=True`` adds after a module: it projects the outputs on their specs."""
    specs = flatten_specs(module.spec) if isinstance(module.spec, Composite) else {module.out_keys[0]: module.spec}
    projectors = {key: arithmetic.projector(spec) for key, spec in specs.items()}

    def run(data: Flat) -> None:
        for key, project in projectors.items():
            if key in data:
                data[key] = project(data[key])

    return Step(None, run, list(specs))


class PolicySteps:
    """A policy that acts at ``placement`` for ``stepper``. With ``whole``, its inputs stay tensordicts.

    The CPU copy of a policy passes a ``guard``, which wraps each step, and ``sync``, which runs each reset.
    """

    def __init__(
        self,
        policy: Policy,
        placement: Placement,
        stepper: Stepper | StockStepper,
        whole: bool = False,
        guard: Guard | None = None,
        sync: AroundReset | None = None,
    ) -> None:
        self._policy, self._placement, self._env_placement = policy, placement, stepper.placement
        self._whole, self._guard, self._sync = whole or isinstance(stepper, StockStepper), guard, sync
        self.uses_device = not (placement.on_host and stepper.placement.on_host)
        #: The steps in order. Each adds to the step data, and what none of them reads stays where it is.
        self.runs: list[Hook] = []
        self._build()

    def refresh(self) -> None:
        """Build the steps anew if the policy has changed in a way that they do not follow by themselves."""
        if self._watch.has_changed():
            self._build()

    def around_reset(self, reset: Callable[[], Flat]) -> Flat:
        """Run a reset. Its code may change the policy, as parameter noise does, and the steps then follow."""
        result = reset() if self._sync is None else self._sync(reset)
        self.refresh()
        return result

    def _build(self) -> None:
        policy, placement, guard = self._policy, self._placement, self._guard
        is_whole = self._whole or skip_existing()
        steps = [Step(policy, build_fallback_step(policy, placement))] if is_whole else build_steps(policy, placement)
        #: The modules that have no fast path.
        self.fallbacks = [step.module for step in steps if step.reads is None]
        runs = [
            guard(step.module, "forward", step.run, build_fallback_step, placement)
            if guard and step.module is not None
            else step.run
            for step in steps
        ]
        if self.uses_device:
            runs.insert(0, partial(placement.fetch, keys=join_reads([step.reads for step in steps])))
        if self._env_placement.on_host and not placement.on_host:
            runs.append(self._env_placement.fetch)
        self._watch = PolicyWatch(policy, placement)
        self.runs[:] = runs  # A running loop holds this list.
