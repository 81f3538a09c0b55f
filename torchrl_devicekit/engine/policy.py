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

from torchrl_devicekit import upstream
from torchrl_devicekit.dtypes import Key
from torchrl_devicekit.engine.arithmetic import Arithmetic
from torchrl_devicekit.engine.site import WHOLE, Guard, Hook, Site
from torchrl_devicekit.engine.stepper import Stepper
from torchrl_devicekit.engine.stock_stepper import StockStepper
from torchrl_devicekit.engine.tables import entering
from torchrl_devicekit.flat import Flat
from torchrl_devicekit.transforms.chain import leaf_specs


@dataclass
class Step:
    """One module. It may hold the module's weights and settings of the moment: each run builds its steps anew."""

    module: Any
    run: Hook
    #: The keys that it looks at; ``None`` for the adapter, which is handed all.
    reads: Sequence[Key] | None = None


Form = Callable[[Any, Site], list[Step] | None]
F = TypeVar("F", bound=Form)
#: Takes a module's inputs, ``None`` for a missing one. Gives its outputs, or ``None`` before it has drawn anything.
Formula = Callable[..., Flat | None]

_FORMS: dict[type, Form] = {}


def policy_form(*kinds: type) -> Callable[[F], F]:
    """Make a function the lean form of modules of exactly these types. It returns ``None`` for options it lacks."""
    return entering(_FORMS, kinds)


def formula_form(*kinds: type) -> Callable[[Any], Any]:
    """As :func:`policy_form`, for a function from a module and its ``Arithmetic`` to its input keys and its formula.

    The adapter takes the inputs that the formula declines.
    """

    def register(make: Callable[[Any, Arithmetic], tuple[Sequence[Key], Formula] | None]) -> Any:
        @policy_form(*kinds)
        def form(module: Any, site: Site) -> list[Step] | None:
            arithmetic = Arithmetic.of(site)
            made = None if arithmetic is None else make(module, arithmetic)
            if made is None:
                return None
            keys, formula = made

            def run(row: Flat) -> None:
                outputs = formula(*map(row.get, keys))
                adapter(module, site)(row) if outputs is None else row.update(outputs)

            return [Step(module, run, keys)]

        return make

    return register


def steps_for(module: Any, site: Site) -> list[Step]:
    """The lean form of ``module``, or else its adapter."""
    form, steps = _FORMS.get(type(module)), None
    if form is not None and (not isinstance(module, nn.Module) or upstream.only_calls_forward(module)):
        steps = form(module, site)
    elif form is not None and upstream.only_projects(module) and (arithmetic := Arithmetic.of(site)):
        steps = form(module, site)
        steps = None if steps is None else [*steps, _projection(module, arithmetic)]
    return [Step(module, adapter(module, site))] if steps is None else steps


def adapter(module: Any, site: Site) -> Hook:
    """Calls any module or function with a tensordict."""

    def act(tensordict: TensorDictBase) -> None:
        result = module(tensordict)
        if result is not tensordict and result is not None:
            tensordict.update(result)

    def run(row: Flat) -> None:
        site.fetch(row)
        if WHOLE in row:
            row[WHOLE] = row[WHOLE].copy()
            site.run(act, row[WHOLE])
        else:
            site.call(act, row)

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
    """A policy that acts at ``site`` for ``stepper``. ``whole`` says that its inputs are tensordicts that stay whole.

    With a ``guard``, the site is the host although the policy belongs elsewhere.
    """

    def __init__(
        self, policy: Any, site: Site, stepper: Stepper | StockStepper, whole: bool = False, guard: Guard | None = None
    ) -> None:
        whole = whole or isinstance(stepper, StockStepper)
        steps = [Step(policy, adapter(policy, site))] if whole or skip_existing() else steps_for(policy, site)
        #: The modules that have no lean form.
        self.adapted = [step.module for step in steps if step.reads is None]
        #: Each adds to a row. What none of them reads stays where it is.
        self.runs = [
            guard(step.module, step.run, partial(adapter, step.module), site)
            if guard and step.module is not None
            else step.run
            for step in steps
        ]
        if not (site.on_host and stepper.site.on_host):
            reads = None if self.adapted else list({key: None for step in steps for key in step.reads or ()})
            self.runs.insert(0, partial(site.fetch, keys=reads))
        if stepper.site.on_host and not site.on_host:
            self.runs.append(stepper.site.fetch)
