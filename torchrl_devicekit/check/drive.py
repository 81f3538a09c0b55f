"""The ways in which a check runs an env: step by step, under a ``Collector``, and in a plain Gymnasium loop."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import AutoResetTransform, EnvBase, VecGymEnvTransform

from torchrl_devicekit.check import fidelity
from torchrl_devicekit.check.anatomy import branches, peel, tensors
from torchrl_devicekit.check.data import DataRules
from torchrl_devicekit.check.journal import Journal
from torchrl_devicekit.check.locate import definition
from torchrl_devicekit.check.normalisers import NormaliserRules
from torchrl_devicekit.check.policy import Actor
from torchrl_devicekit.check.taps import GymTap, difference, snapshot, taps_for
from torchrl_devicekit.check.trail import Trail
from torchrl_devicekit.dtypes import Arrays, Key, to_array
from torchrl_devicekit.flat import as_path

#: While no episode has ended, stepping goes on to this many times ``steps``.
PATIENCE = 5
_AFTER_RESET = 3
# These stand over simulators that reset themselves, and cannot end an episode on request.
_SELF_RESETTING = (AutoResetTransform, VecGymEnvTransform)


class Driver:
    """Runs one TorchRL env. ``bare`` says that the user gave only the Gymnasium env underneath it."""

    def __init__(self, journal: Journal, env: EnvBase, actor: Actor, bare: bool) -> None:
        self.journal, self.env, self.actor, self.bare = journal, env, actor, bare
        self.trail = Trail()
        self._stored: list[Arrays] = []

    def step_through(self, steps: int) -> None:
        """Step through episode ends and a forced reset, checking all that passes."""
        journal, env = self.journal, self.env
        journal.when = "at the first reset"
        with contextlib.suppress(NotImplementedError):
            env.set_seed(0)
        if len(branches(env)) == 1 and env.is_closed:
            env.reset()  # A batch builds its members when it starts.
        rules = self._rules()
        normalisers = NormaliserRules(journal, self.trail)
        with self._recording("in the steps taken"), contextlib.ExitStack() as finish:
            finish.callback(normalisers.finish, branches(env)[0].chain)
            state = env.reset()
            seen, episodes = rules.check_output(state, "_reset"), journal.episodes
            kept: list[tuple[dict[Key, torch.Tensor], Arrays]] = []
            finish.callback(self._check_kept, kept)
            taken = 0
            while taken < steps or (journal.episodes == episodes and taken < PATIENCE * steps):
                taken += 1
                journal.when = f"at step {taken}"
                state, seen = self._step(rules, state, seen, kept)
                normalisers.observe()
            if journal.episodes == episodes:
                journal.note(f"No episode ended in {taken} steps, so a reset was forced. Raise steps to reach an end.")
            journal.when = "at a partial reset" if env.batch_size.numel() > 1 else "at a forced reset"
            state = self._force_reset(state)
            seen = rules.check_output(state, "_reset")
            for _ in range(_AFTER_RESET):
                state, seen = self._step(rules, state, seen, kept)

    def collect(self, steps: int, device: torch.device | None) -> None:
        """Run a stock ``Collector``, which moves the env if it is given a ``device``, and check what it stores."""
        env, size = self.env, max(self.env.batch_size.numel(), 1)
        half = -(-steps // 2)
        stage = self.journal.when
        collector = Collector(env, self.actor, frames_per_batch=half * size, device=device, trust_policy=True)
        try:
            with self._recording(stage):
                rules = self._rules()
                collector.reset()
                for _, batch in zip(range(2), collector, strict=False):
                    self._take_batch(rules, batch, half)
        finally:
            collector.shutdown(close_env=False)

    def _take_batch(self, rules: DataRules, batch: TensorDictBase, length: int) -> None:
        arrays, axis = snapshot(batch), len(self.env.batch_size)
        for time in range(length):
            self._stored.append({key: np.asarray(array.take(time, axis)) for key, array in arrays.items()})
            self._count(self._stored[-1])
        rules.check_batch(batch, arrays)

    def _rules(self) -> DataRules:
        return DataRules(self.journal, self.env, self.actor.device, self.trail, self.actor.sampled)

    @contextlib.contextmanager
    def _recording(self, when: str) -> Iterator[None]:
        """Tap the simulators, and afterwards, crash or not, compare their records with what was stored."""
        parts = branches(self.env)
        tapped = [(branch, tap) for branch in parts for tap in taps_for(self.journal, branch, self.bare)]
        if not tapped:
            self.journal.note(
                "The simulators are out of this process's sight, so stored data was not compared with theirs."
            )
        self._stored = []
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.trail.following(transform for branch in parts for transform in branch.chain))
            for _, tap in tapped:
                stack.enter_context(tap.attached())
            try:
                yield
            finally:
                stack.close()
                with self.journal.at(when):
                    for branch, tap in tapped:
                        fidelity.check_emitted(self.journal, branch, tap, self.trail, self._stored)
                        fidelity.check_stored(self.journal, branch, tap, self.trail, self._stored)

    def _step(
        self, rules: DataRules, state: TensorDictBase, seen: Arrays, kept: list[Any]
    ) -> tuple[TensorDictBase, Arrays]:
        self.trail.latest.clear()
        state = self.actor(state)
        chosen = rules.check_actions(state)
        held = tensors(state)
        stepped, following = self.env.step_and_maybe_reset(state)
        self._check_actions_kept(held, chosen)
        result = rules.check_output(stepped["next"], "_step")
        self._stored.append({**seen, **chosen, **{("next", *as_path(key)): array for key, array in result.items()}})
        # A rollout keeps these very tensors until it stacks them.
        kept.append((tensors(stepped["next"]), result))
        if len(kept) > 8:
            self._check_kept([kept.pop(0)])
        if self._count(self._stored[-1]):
            return following, rules.check_output(following, "_reset")
        return following, {key: array for key, array in result.items() if key in rules.observations}

    def _count(self, stored: Arrays) -> int:
        flags = [stored.get(("next", *as_path(key))) for key in self.env.done_keys if as_path(key)[-1] == "done"]
        ended = max((int(flag.sum()) for flag in flags if flag is not None), default=0)
        self.journal.steps += 1
        self.journal.episodes += ended
        return ended

    def _force_reset(self, state: TensorDictBase) -> TensorDictBase:
        """End the first env's episode, as its own flags would."""
        if any(isinstance(transform, _SELF_RESETTING) for branch in branches(self.env) for transform in branch.chain):
            return self.env.reset()
        state = state.copy()
        for key in self.env.done_keys:
            flag = torch.zeros_like(state.get(key))
            flag[(0,) * len(self.env.batch_size)] = True
            state.set(key, flag)
        return self.env.maybe_reset(state)

    def _check_actions_kept(self, held: dict[Key, torch.Tensor], chosen: Arrays) -> None:
        for key, array in chosen.items():
            change = difference(array, to_array(held[key]))
            if change and not self.journal.has(["action-mutated"], key):
                writes = self.trail.latest.get(("_inv_call", key), ())
                culprit = next((write.transform for write in writes if write.before is write.after), None)
                self.journal.add(
                    "action-mutated",
                    key,
                    f"the step changed the stored action: {change}",
                    "the action as the policy chose it",
                    "Work on a copy: write action * k or action.clamp(...), not *= or clamp_.",
                    transform=culprit,
                    location=None if culprit else definition(peel(self.env)[0], ("_step",)),
                )

    def _check_kept(self, kept: list[Any]) -> None:
        for held, copies in kept:
            for key, array in copies.items():
                change = difference(array, to_array(held[key]))
                if change and not self.journal.has(["reused-buffer"], key):
                    culprit = self.trail.blame("_step", key, lambda _: False)
                    self.journal.add(
                        "reused-buffer",
                        key,
                        f"a tensor that a step had returned changed later: {change}",
                        "a new tensor at each step, since a rollout stores it without a copy",
                        "Return a clone() of the state, or do not update it in place.",
                        transform=culprit,
                        location=None if culprit else definition(peel(self.env)[0], ("_step",)),
                    )


def plain_loop(journal: Journal, env: Any, steps: int) -> None:
    """Step a Gymnasium env with nothing above it, to see the faults that lie behind one that stopped TorchRL."""
    tap, actions = GymTap(journal, env, None, guarded=False), copy.deepcopy(env.action_space)
    actions.seed(0)
    try:
        with tap.attached():
            env.reset(seed=0)
            for step in range(1, steps + 1):
                journal.when = f"at step {step} of a plain Gymnasium loop"
                result = env.step(actions.sample())
                if not isinstance(result, (tuple, list)) or len(result) != 5:
                    return  # GymnasiumEnv refuses that, and says why.
                terminated, truncated = result[2:4]
                journal.steps += 1
                if terminated or truncated:
                    journal.episodes += 1
                    env.reset()
    finally:
        fidelity.check_emitted(journal, None, tap, Trail(), [])
