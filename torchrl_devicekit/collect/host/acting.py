"""``Acting``: runs the engine's loop for a collector, on the CPU copy or on the originals."""

from __future__ import annotations

import contextlib
import logging
import operator
import re
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import nn
from torchrl.envs import EnvBase, Transform

from torchrl_devicekit.collect.host.choice import MAX_MULTIPLICATIONS, Choice, find_device, make_copy
from torchrl_devicekit.collect.host.cpu_copy import CpuCopy
from torchrl_devicekit.collect.host.undo import Savepoint
from torchrl_devicekit.collect.turns import Turns
from torchrl_devicekit.compat import torch_compat, torchrl_compat
from torchrl_devicekit.compat.torchrl_compat import Policy
from torchrl_devicekit.core.devices import HOST, is_host
from torchrl_devicekit.core.flat import Flat
from torchrl_devicekit.core.libraries import is_from_library
from torchrl_devicekit.core.transfer import move_tensordict
from torchrl_devicekit.engine import Batch, Placement, PolicySteps, RolloutState, Stepper, StockStepper, run
from torchrl_devicekit.engine.placement import WHOLE, Hook, HookMaker
from torchrl_devicekit.env import wrapped
from torchrl_devicekit.env.sampling import RandomActions
from torchrl_devicekit.errors import DeviceKitError

LOG = logging.getLogger("torchrl_devicekit")
# The constructor's call, the call before the env's first step, and the one after it.
_EARLY_CALLS = 3


class Acting:
    """Acts where ``choose`` says, until the CPU copy proves unable to serve; from then on, on the device.

    ``cpu_forced`` says that the user passed ``act_on="cpu"``. Call it within a turn. It releases the device while the
    envs step on the CPU, and takes it back whenever the copy and the originals exchange values.
    """

    def __init__(
        self,
        env: EnvBase,
        policy: Policy | None,
        choose: Callable[[], Choice],
        cpu_forced: bool,
        turns: Turns,
    ) -> None:
        self._env, self._choose, self._cpu_forced, self._turns = env, choose, cpu_forced, turns
        home = find_device(policy)
        self._policy_device: torch.device = env.device if home is None or is_host(home) else home
        self._random, self._policy_is_on_host = RandomActions(env), home is not None and is_host(home)
        self.choice = choose()
        #: Why the policy's copy was given up, if it was.
        self.fallback_reason: str | None = None
        #: The copy, and what it was made for. It is ``None`` while the originals act.
        self._copy: CpuCopy | None = None
        self._copied: tuple[object, ...] = ()
        self._has_user_reset = False
        #: The policy's steps of the last batch, and what they were built for.
        self._steps: PolicySteps | None = None
        self._built_for: tuple[object, ...] = ()
        #: The stepper that has left the next step's inputs where it needs them.
        self._admitted: Stepper | StockStepper | None = None
        #: The multiplications in a step, as far as the first calls on the CPU have shown them.
        self._work = 0
        #: The hooks whose first call on the CPU went well: the id of the original part, and the hook's name.
        self._tried: set[tuple[int, str]] = set()
        #: How many of its early calls each module of the policy has made.
        self._calls: Counter[tuple[int, str]] = Counter()
        self._is_lazy = self._has_acted = False
        if (cpu_copy := self._get_copy(policy)) and not self._fall_back_if_unusable(cpu_copy) and cpu_copy.lazy:
            self._is_lazy, reason = True, f"{cpu_copy.lazy} is lazy, and has yet to make its weights"
            self.choice = Choice("cpu" if self._policy_is_on_host else "device", reason)

    @torch.no_grad()
    def log(self, policy: Policy | None) -> None:
        """Say where the policy acts, and which of its modules have no fast path."""
        self._set_choice(self.choice)
        if LOG.isEnabledFor(logging.INFO):
            for module in self._prepare(policy)[1].fallbacks:
                LOG.info("%s [adapter]", _name(module))

    def call(self, policy: Policy, tensordict: TensorDictBase) -> TensorDictBase:
        """Call the policy once, outside any batch."""
        data = {WHOLE: tensordict}
        try:
            for act in self._prepare(policy, whole=True)[1].runs:
                act(data)
        finally:
            self._sync_to_device()
        if self._copy is not None and isinstance(policy, nn.Module):
            self._tried.update((id(module), "forward") for module in policy.modules())
        self._has_acted = True
        return move_tensordict(data[WHOLE], self._env.device or HOST).clear_device_()

    def run(self, policy: Policy | None, state: RolloutState, count: int, reset: bool) -> Batch:
        """Take ``count`` steps, after a reset if it is asked for or needed. The policy ``None`` acts at random."""
        try:
            stepper, steps = self._prepare(policy)
            if state.data is not None and (self._admitted is not stepper or WHOLE in state.data):
                state.data = stepper.admit(state.data)
            self._admitted = stepper
            with contextlib.nullcontext() if steps.uses_device else self._turns.release_device():
                if reset or state.data is None:
                    before, state.data = state.data or {}, None
                    state.data = stepper.admit(steps.around_reset(partial(stepper.restart, before)))
                batch = run(stepper, steps, state, count)
        finally:
            self._sync_to_device()
        self._has_acted = self._has_acted or policy is not None
        return batch

    def move_to_device(self, reason: str) -> None:
        """Act on the device, as the run that this one resumes had come to: each side draws its own random numbers."""
        if self.choice.copies_policy:
            self._copy, self.fallback_reason = None, reason
            self._set_choice(Choice("device", reason))

    def _prepare(self, policy: Policy | None, whole: bool = False) -> tuple[Stepper | StockStepper, PolicySteps]:
        """Bring the CPU copy up to date, and return the env's stepper and the policy's steps."""
        if self._is_lazy and self._has_acted:
            self._is_lazy = False
            self._set_choice(self._choose())
        env, act, guard, sync = self._env, self._random if policy is None else policy, None, None
        if cpu_copy := self._get_copy(policy):
            cpu_copy.sync_from_device()
            if not self._fall_back_if_unusable(cpu_copy):
                env, act = cpu_copy.get_twin(env), cpu_copy.get_twin(act)
                guard, sync = partial(self._guard, cpu_copy), self._sync_at_reset
        choice = self.choice
        stepper = wrapped.get_stepper(env, guard if choice.copies_env else None, reports_resets=sync is not None)
        built_for = act, stepper, choice, self._copy, whole
        if self._steps is not None and all(map(operator.is_, built_for, self._built_for)):
            self._steps.refresh()
            return stepper, self._steps
        placement = stepper.placement
        if policy is not None and placement.on_host != (choice.act_on == "cpu"):
            placement = placement.at(HOST if choice.act_on == "cpu" else self._policy_device)
        if policy is not None and not choice.copies_policy:
            guard = None
        self._steps = PolicySteps(act, placement, stepper, whole=whole, guard=guard, sync=sync)
        self._built_for = built_for
        return stepper, self._steps

    def _get_copy(self, policy: Policy | None) -> CpuCopy | None:
        """Return the copy that the choice calls for. It is made anew when the env's transforms have changed."""
        choice = self.choice
        if not (choice.copies_env or (choice.copies_policy and policy is not None)):
            self._copy = None
            return None
        act, core = self._random if policy is None else policy, wrapped.find_device_env(self._env)
        wanted = act, choice, self._env.input_spec, None if core is None else core.cast.epoch
        if self._copy is None or any(map(operator.is_not, wanted, self._copied)):
            parts = replace(choice, copies_policy=True) if policy is None else choice
            self._copy, self._copied = make_copy(parts, self._env, act), wanted
            transforms = [transform for side in wrapped.list_sides(self._env) for transform in side]
            self._has_user_reset = core is not None and any(map(_has_user_reset, transforms))
        return self._copy

    def _sync_to_device(self) -> None:
        if cpu_copy := self._copy:
            with self._turns.device_lock:
                cpu_copy.check_originals()
                cpu_copy.check_twins()
                cpu_copy.sync_to_device()
            self._fall_back_if_unusable(cpu_copy)

    def _sync_at_reset(self, reset: Callable[[], Flat]) -> Flat:
        """Run a reset, whose code may change the originals. The user's own hook may do so unseen, through ``.data``."""
        if self._has_user_reset:
            self._sync_to_device()
        result = reset()
        if (cpu_copy := self._copy) and (self._has_user_reset or cpu_copy.is_stale()):
            with self._turns.device_lock:
                cpu_copy.check_twins()
                cpu_copy.sync_from_device()
            self._fall_back_if_unusable(cpu_copy)
        return result

    def _fall_back_if_unusable(self, cpu_copy: CpuCopy) -> bool:
        """Give the copy up if it cannot serve, and return whether that is so."""
        reason = cpu_copy.unusable_reason or (None if self._cpu_forced else cpu_copy.unsuitable_reason)
        if reason is not None:
            self._fall_back(cpu_copy, reason)
        return reason is not None

    def _fall_back(self, cpu_copy: CpuCopy, reason: str, keeps_policy: bool = False) -> None:
        """Let the originals act from now on, in the running batch too."""
        with self._turns.device_lock:
            cpu_copy.sync_to_device()
        self._copy = None
        if self._policy_is_on_host or keeps_policy:
            self._set_choice(replace(self.choice, reason=f"the device side stays there: {reason}", copies_env=False))
        else:
            self.fallback_reason = reason
            self._set_choice(Choice("device", reason))
        if self._cpu_forced:
            part = "the env's device side runs" if self.choice.act_on == "cpu" else "the policy acts"
            message = f"act_on='cpu', but {part} on the device: {reason}. Change that, or pass act_on='device'."
            warnings.warn(message, stacklevel=2)

    def _set_choice(self, choice: Choice) -> None:
        self.choice = choice
        LOG.info("The policy acts on %s (%s).", "cpu" if choice.act_on == "cpu" else self._policy_device, choice.reason)

    def _guard(
        self, cpu_copy: CpuCopy, twin: object, name: str, hook: Hook, make_hook: HookMaker, placement: Placement
    ) -> Hook:
        """Return a hook that runs the twin's ``hook``, or the original's on its device once the copy is given up."""
        original, is_transform = cpu_copy.get_original(twin), name != "forward"
        if is_transform and original is twin:
            return hook
        key = id(original), name
        device = self._env.device if is_transform or original is self._random else self._policy_device
        is_host_side = is_transform and any(original is other for other in wrapped.list_sides(self._env)[0])
        about_devices = re.compile(rf"\b{device.type}|same device", re.IGNORECASE)

        def guarded(*flats: Flat) -> None:
            if not is_transform and self._calls[key] < _EARLY_CALLS and self._copy is cpu_copy:
                # An env that changes the policy at each step, say to hand it a mask, must not wait for a batch's end.
                self._calls[key] += 1
                with self._turns.device_lock:
                    cpu_copy.check_originals(cpu_copy.list_changed_state())
                self._fall_back_if_unusable(cpu_copy)
            if self._copy is cpu_copy and key in self._tried:
                version = wrapped.find_step_version(self._env) if is_transform else None
                try:
                    return hook(*flats)
                except Exception as error:
                    if not about_devices.search(str(error)):
                        raise
                    self._fail(cpu_copy, twin, error, is_transform, version)
            elif self._copy is cpu_copy and self._try(cpu_copy, twin, name, hook, flats):
                return self._tried.add(key)
            there = placement if is_host_side else placement.at(device)
            with self._turns.device_lock:
                for flat in flats:
                    there.fetch(flat)
                make_hook(original, there)(*flats)
                for flat in flats:
                    placement.fetch(flat)

        return guarded

    def _try(self, cpu_copy: CpuCopy, twin: object, name: str, hook: Hook, flats: Sequence[Flat]) -> bool:
        """Make a first call on the CPU. If it fails or breaks the rule, undo it, give the copy up and return False.

        A call that is merely too much work stands, and the originals act from the next call on.
        """
        is_transform, may_change_originals = name != "forward", name in ("reset", "before_reset")
        with self._turns.device_lock:
            savepoint, version = Savepoint(cpu_copy, flats), wrapped.find_step_version(self._env)
            try:
                with _refuse_steps(twin), torch_compat.count_flops() as counter:
                    hook(*flats)
            except Exception as error:
                savepoint.restore()
                self._fail(cpu_copy, twin, error, is_transform, version)
                return False
            if not may_change_originals:
                cpu_copy.check_originals(savepoint.list_changed_originals())
            cpu_copy.check_twins()
            if cpu_copy.unusable_reason is None:
                self._work += 0 if may_change_originals else counter.get_total_flops() // 2
                if self._work > MAX_MULTIPLICATIONS and not self._cpu_forced:
                    self._fall_back(cpu_copy, f"a step takes at least {self._work:,} multiplications")
                return True
            has_stepped = wrapped.find_step_version(self._env) != version
            if not has_stepped:
                savepoint.restore()
            self._fall_back(cpu_copy, cpu_copy.unusable_reason, keeps_policy=is_transform and self._cpu_forced)
            return has_stepped

    def _fail(self, cpu_copy: CpuCopy, twin: object, error: Exception, is_transform: bool, version: int | None) -> None:
        """Give the copy up after a call that raised. A call that has stepped the base env cannot be repeated."""
        failure = f"{type(error).__name__}: {error}".splitlines()[0]
        reason = f"the CPU copy of {_name_failed_part(error, twin)} does not work: {failure}"
        self._fall_back(cpu_copy, reason, keeps_policy=is_transform and self._cpu_forced)
        if version is not None and wrapped.find_step_version(self._env) != version:
            raise DeviceKitError(
                f"{_name(twin)} has stepped the base env and then failed on the CPU ({error}), so this batch is "
                "lost. The next one runs it on the device; pass act_on='device' to start there."
            ) from error


@contextlib.contextmanager
def _refuse_steps(twin: object) -> Iterator[None]:
    """Stop a user's transform before it steps its parent env in a first call, since no step can be undone."""

    def refuse(*args: object, **kwargs: object) -> None:
        raise DeviceKitError("it steps or resets its parent env")

    parent = twin.parent if isinstance(twin, Transform) and not is_from_library(type(twin)) else None
    attributes = {} if parent is None else vars(parent)
    attributes.update(_step=refuse, _reset=refuse)
    try:
        yield
    finally:
        del attributes["_step"], attributes["_reset"]


def _has_user_reset(transform: Transform) -> bool:
    hooks = torchrl_compat.get_hooks(transform)
    return any(hook is not None and not is_from_library(hook) for hook in (hooks.reset, hooks.before_reset))


def _name_failed_part(error: Exception, part: object) -> str:
    """Name the user's own modules that ``error`` came through, as in "Noise in Agent", or else ``part``."""
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    own: list[object] = [owner for owner in owners if isinstance(owner, nn.Module) and not is_from_library(type(owner))]
    return " in ".join(dict.fromkeys(map(_name, reversed(own or [part]))))


def _name(part: object) -> str:
    return getattr(part, "__qualname__", None) or type(part).__name__
