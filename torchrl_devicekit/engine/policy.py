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
from torchrl_devicekit.engine.placement import WHOLE, Guard, Hook, Placement
from torchrl_devicekit.engine.registry import register
from torchrl_devicekit.engine.stepper import Stepper
from torchrl_devicekit.engine.stock_stepper import StockStepper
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

    With a ``guard``, the site is the host although the policy belongs elsewhere.
    """

    def __init__(
        self,
        policy: Any,
        placement: Placement,
        stepper: Stepper | StockStepper,
        whole: bool = False,
        guard: Guard | None = None,
    ) -> None:
        whole = whole or isinstance(stepper, StockStepper)
        steps = [Step(policy, adapter(policy, placement))] if whole or skip_existing() else steps_for(policy, placement)
        #: The modules that have no lean form.
        self.adapted = [step.module for step in steps if step.reads is None]
        #: Each adds to a row. What none of them reads stays where it is.
        self.runs = [
            guard(step.module, step.run, partial(adapter, step.module), placement)
            if guard and step.module is not None
            else step.run
            for step in steps
        ]
        if not (placement.on_host and stepper.placement.on_host):
            reads = None if self.adapted else list({key: None for step in steps for key in step.reads or ()})
            self.runs.insert(0, partial(placement.fetch, keys=reads))
        if stepper.placement.on_host and not placement.on_host:
            self.runs.append(stepper.placement.fetch)
