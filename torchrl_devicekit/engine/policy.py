"""Policy steps: the modules of a policy, as functions that add to a flat dict."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from tensordict import TensorDictBase
from tensordict.nn import skip_existing
from torch import nn
from torchrl.data import Composite

from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.core.dtypes import Key
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.engine.arithmetic import Arithmetic
from torchrl_devicekit.engine.placement import WHOLE, AroundReset, Guard, Hook, Placement
from torchrl_devicekit.engine.registry import register
from torchrl_devicekit.engine.stepper import Stepper
from torchrl_devicekit.engine.stock_stepper import StockStepper
from torchrl_devicekit.engine.watch import PolicyWatch
from torchrl_devicekit.transforms.chain import leaf_specs


@dataclass
class Step:
    """One module. It may hold the module's weights and settings of the moment: each run builds its steps anew."""

    module: Any
    run: Hook
    #: The keys that it looks at; ``None`` for the adapter, which is handed all.
    reads: Sequence[Key] | None = None


Form = Callable[[Any, Placement], list[Step] | None]
F = TypeVar("F", bound=Form)
#: Takes a module's inputs, ``None`` for a missing one. Gives its outputs, or ``None`` before it has drawn anything.
Formula = Callable[..., Flat | None]

_FORMS: dict[type, Form] = {}


def policy_fast_path(*kinds: type) -> Callable[[F], F]:
    """Make a function the lean form of modules of exactly these types. It returns ``None`` for options it lacks."""
    return register(_FORMS, kinds)


def formula_fast_path(*kinds: type) -> Callable[[Any], Any]:
    """As :func:`policy_form`, for a function from a module and its ``Arithmetic`` to its input keys and its formula.

    The adapter takes the inputs that the formula declines.
    """

    def register(make: Callable[[Any, Arithmetic], tuple[Sequence[Key], Formula] | None]) -> Any:
        @policy_fast_path(*kinds)
        def form(module: Any, placement: Placement) -> list[Step] | None:
            arithmetic = Arithmetic.of(placement)
            made = None if arithmetic is None else make(module, arithmetic)
            if made is None:
                return None
            keys, formula = made

            def run(row: Flat) -> None:
                outputs = formula(*map(row.get, keys))
                adapter(module, placement)(row) if outputs is None else row.update(outputs)

            return [Step(module, run, keys)]

        return make

    return register


def steps_for(module: Any, placement: Placement) -> list[Step]:
    """The lean form of ``module``, or else its adapter."""
    form, steps = _FORMS.get(type(module)), None
    if form is not None and (not isinstance(module, nn.Module) or torch_compat.only_calls_forward(module)):
        steps = form(module, placement)
    elif form is not None and torchrl_compat.only_projects(module) and (arithmetic := Arithmetic.of(placement)):
        steps = form(module, placement)
        steps = None if steps is None else [*steps, _projection(module, arithmetic)]
    return [Step(module, adapter(module, placement))] if steps is None else steps


def adapter(module: Any, placement: Placement) -> Hook:
    """Calls any module or function with a tensordict."""

    def act(tensordict: TensorDictBase) -> None:
        result = module(tensordict)
        if result is not tensordict and result is not None:
            tensordict.update(result)

    def run(row: Flat) -> None:
        placement.fetch(row)
        if WHOLE in row:
            row[WHOLE] = row[WHOLE].copy()
            placement.run(act, row[WHOLE])
        else:
            placement.call(act, row)

    return run


def _projection(module: Any, arithmetic: Arithmetic) -> Step:
    """What ``safe=True`` adds to a module."""
    specs = leaf_specs(module.spec) if isinstance(module.spec, Composite) else {module.out_keys[0]: module.spec}
    projectors = {key: arithmetic.projector(spec) for key, spec in specs.items()}

    def run(row: Flat) -> None:
        for key, project in projectors.items():
            if key in row:
                row[key] = project(row[key])

    return Step(None, run, list(specs))


class PolicySteps:
    """A policy that acts at ``placement`` for ``stepper``. With ``whole``, its inputs stay tensordicts.

    The CPU copy of a policy passes a ``guard``, which wraps each step, and ``sync``, which runs each reset.
    """

    def __init__(
        self,
        policy: Any,
        placement: Placement,
        stepper: Stepper | StockStepper,
        whole: bool = False,
        guard: Guard | None = None,
        sync: AroundReset | None = None,
    ) -> None:
        self._policy, self._placement, self._env_placement = policy, placement, stepper.placement
        self._whole, self._guard, self._sync = whole or isinstance(stepper, StockStepper), guard, sync
        #: The steps in order. Each adds to the step data, and what none of them reads stays where it is.
        self.runs: list[Hook] = []
        self._watch: PolicyWatch | None = None
        self._build()

    def around_reset(self, reset: Callable[[], Flat]) -> Flat:
        """Run a reset. Its code may change the policy, as parameter noise does, and the steps then follow."""
        watch = self._watch = self._watch or PolicyWatch(self._policy)
        result = reset() if self._sync is None else self._sync(reset)
        if watch.has_changed():
            self._watch = None
            self._build()
        return result

    def _build(self) -> None:
        policy, placement, guard = self._policy, self._placement, self._guard
        is_whole = self._whole or skip_existing()
        steps = [Step(policy, adapter(policy, placement))] if is_whole else steps_for(policy, placement)
        #: The modules that have no fast path.
        self.adapted = [step.module for step in steps if step.reads is None]
        runs = [
            guard(step.module, "forward", step.run, adapter, placement)
            if guard and step.module is not None
            else step.run
            for step in steps
        ]
        if not (placement.on_host and self._env_placement.on_host):
            reads = None if self.adapted else list({key: None for step in steps for key in step.reads or ()})
            runs.insert(0, partial(placement.fetch, keys=reads))
        if self._env_placement.on_host and not placement.on_host:
            runs.append(self._env_placement.fetch)
        self.runs[:] = runs  # A running loop holds this list.
