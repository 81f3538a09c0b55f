"""``Acting``: the engine's loop for one batch, with each part on the side that was chosen for it."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.collect import env_parts
from torchrl_devicekit.collect.host.choice import Choice, device_of
from torchrl_devicekit.collect.host.loan import Loan
from torchrl_devicekit.collect.host.replica import Replica, host_side_shares, others_may_look
from torchrl_devicekit.collect.host.trial import Trial
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.engine import Batch, Placement, PolicySteps, RolloutState, Stepper, StockStepper, run
from torchrl_devicekit.engine.placement import WHOLE, Hook
from torchrl_devicekit.env.sampling import RandomActions
from torchrl_devicekit.errors import DeviceKitError

LOG = logging.getLogger("torchrl_devicekit")

_ABOUT_DEVICES = re.compile(r"\b(?i:devices?|cuda|mps|xpu|cpu|gpu)(?![a-z])")


class Acting:
    """``choice`` changes when a part proves unable to run on the host, unless the caller has ``insisted``."""

    def __init__(self, env: EnvBase, choice: Choice, insisted: bool, policy: Any, lock: Any) -> None:
        self.choice = choice
        self._env, self._insisted, self._lock = env, insisted, lock
        home, self._env_is_on_host = device_of(policy), is_host(env.device)
        self._policy_device: torch.device = env.device if home is None or is_host(home) else home
        self._builder, self._replica = threading.current_thread(), Replica()
        self._loan, self._epoch = Loan(self._policy_device, lock), object()
        self._skipped: set[int] = set()
        self._steppers = {False: env_parts.Steppers(), True: env_parts.Steppers(self._guard)}
        #: The ids of the parts that have run on the host, and of those that could not.
        self._able: set[int] = set()
        self._unable: set[int] = set()
        # Lazy layers must make their weights where they live.
        self._is_lazy = isinstance(policy, nn.Module) and any(map(nn.parameter.is_lazy, policy.parameters()))

    def log(self, policy: Any) -> None:
        """Say where the policy acts, and which of its modules have no lean form."""
        self._choose(self.choice)
        if LOG.isEnabledFor(logging.INFO):
            with torch.no_grad(), ExitStack() as stack:
                for module in self._parts(stack, policy, whole=False)[1].adapted:
                    LOG.info("%s [adapter]", _name(module))

    def call(self, policy: Any, tensordict: TensorDictBase) -> TensorDictBase:
        """One call of the policy, outside any batch."""
        row = {WHOLE: tensordict}
        with ExitStack() as stack:
            for act in self._parts(stack, policy, whole=True)[1].runs:
                act(row)
        self._is_lazy = False
        if self.choice.lends_policy:
            self._able.update(map(id, policy.modules() if isinstance(policy, nn.Module) else ()))
        return move_tensordict(row[WHOLE], self._env.device or HOST).clear_device_()

    def run(self, policy: Any, position: RolloutState, steps: int, reset: bool) -> Batch:
        """Take ``steps`` steps, after a ``reset`` or if there is no position. The policy ``None`` acts at random."""
        with ExitStack() as stack:
            stepper, act = self._parts(stack, policy, whole=False)
            if reset or position.row is None:
                before, position.row = position.row or {}, None
                position.row = stepper.restart(before)
            batch = run(stepper, act, position, steps)
        self._is_lazy = self._is_lazy and policy is None
        return batch

    def _parts(self, stack: ExitStack, policy: Any, whole: bool) -> tuple[Stepper | StockStepper, PolicySteps]:
        """The env and the policy, where they are to run until ``stack`` closes."""
        choice, env = self.choice, self._env
        if self._is_lazy and choice.lends_policy:
            choice = Choice("device", "")
        elif choice.lends_env or (choice.lends_policy and policy is not None):
            env, policy = self._borrow(stack, policy)
            choice = self.choice
        lends_policy = choice.lends_policy and policy is not None
        if choice.act_on == "device" or not (choice.lends_env or self._env_is_on_host):
            stack.enter_context(self._lock)
        stepper = self._steppers[choice.lends_env].of(env)
        placement = stepper.placement
        if policy is not None and placement.on_host != (choice.act_on == "cpu"):
            placement = placement.at(HOST if choice.act_on == "cpu" else self._policy_device)
        act = RandomActions(env) if policy is None else policy
        return stepper, PolicySteps(act, placement, stepper, whole=whole, guard=self._guard if lends_policy else None)

    def _borrow(self, stack: ExitStack, policy: Any) -> tuple[EnvBase, Any]:
        """Bring the parts to the host until ``stack`` closes. Return the env and the policy to use meanwhile."""
        env, core, (before, after) = self._env, env_parts.core_of(self._env), env_parts.sides(self._env)
        lends_policy, lends_env = self.choice.lends_policy, self.choice.lends_env
        roots = [*[policy] * lends_policy, *([*env_parts.layers(env), *after] if lends_env else [])]
        self._skipped = set(map(id, [*before, *after * (not lends_env), *[policy] * (not lends_policy)]))
        shared = core is not None and host_side_shares(core.base_env, before, roots, self._skipped)
        if shared and not self._insisted:
            self._choose(Choice("device" if lends_policy else "cpu", "the host side uses the same device tensors"))
            return env, policy
        if core is not None and self._epoch is not core.cast.epoch:
            self._loan, self._epoch = (
                Loan(env.device if lends_env else self._policy_device, self._lock),
                core.cast.epoch,
            )
        if shared or others_may_look(self._builder):
            stand_in = stack.enter_context(self._replica.of(roots, self._skipped))
            env, policy, roots = stand_in(env), stand_in(policy), list(map(stand_in, roots))
        stack.enter_context(self._loan.of(roots, self._skipped))
        return env, policy

    def _guard(self, part: Any, hook: Hook, elsewhere: Callable[[Placement], Hook], placement: Placement) -> Hook:
        """``hook``, or the same on the device once it has failed here for want of one."""
        tried = id(part) in self._able

        def guarded(*flats: Flat) -> None:
            nonlocal tried
            if id(part) in self._unable:
                failure = None
            elif not tried:
                tried, failure = True, self._try(part, hook, flats)
                if failure is None:
                    return
            else:
                try:
                    return hook(*flats)
                except (RuntimeError, TypeError, AssertionError) as error:
                    if not _ABOUT_DEVICES.search(str(failure := error)):
                        raise
            with self._loan.suspended():
                there = placement.at(placement.env.device if isinstance(part, Transform) else self._policy_device)
                for flat in flats:
                    there.fetch(flat)
                elsewhere(there)(*flats)
                for flat in flats:
                    placement.fetch(flat)
            if failure is not None:
                self._give_up(part, failure)

        return guarded

    def _try(self, part: Any, hook: Hook, flats: Sequence[Flat]) -> Exception | None:
        """A first call, which may fail in any way, and is then undone."""
        trial, moves = Trial(part, flats, self._skipped), env_parts.moves(self._env)
        try:
            with trial:
                hook(*flats)
        except Exception as error:
            trial.undo()
            if env_parts.moves(self._env) == moves:
                return error
            self._give_up(part, error)
            raise DeviceKitError(
                f"{_name(part)} has stepped the simulator and then failed on the host ({error}), so this batch is "
                "lost. The next one runs it on the device; pass act_on='device' to start there."
            ) from error
        self._able.add(id(part))
        if trial.on_purpose:
            self._loan.leave_on_host(trial.on_purpose)
        return None

    def _give_up(self, part: Any, error: Exception) -> None:
        failure = f"{type(error).__name__}: {error}".splitlines()[0]
        is_transform = any(type(part) is type(transform) for transform in env_parts.sides(self._env)[1])
        if self._insisted and not is_transform:
            raise DeviceKitError(
                f"act_on='cpu', but a host copy of the policy does not work: {failure}. Make it a module that follows "
                "the device of its inputs, or pass act_on='device'."
            ) from error
        self._unable.add(id(part))
        reason = f"a host copy of {_name(part) if is_transform else 'the policy'} does not work: {failure}"
        if is_transform and (self._insisted or not self.choice.lends_policy):
            self._choose(replace(self.choice, reason=f"the device side stays on the device: {reason}", lends_env=False))
        else:
            self._choose(Choice("device", reason))

    def _choose(self, choice: Choice) -> None:
        self.choice = choice
        LOG.info("The policy acts on %s (%s).", "cpu" if choice.act_on == "cpu" else self._policy_device, choice.reason)


def _name(part: Any) -> str:
    return getattr(part, "__qualname__", None) or type(part).__name__
