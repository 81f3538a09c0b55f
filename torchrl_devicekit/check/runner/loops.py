"""The ways in which a check runs an env: step by step, under a ``Collector``, and in a plain Gymnasium loop."""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict, deque
from collections.abc import Iterator

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.collectors import Collector
from torchrl.envs import AutoResetTransform, EnvBase, VecGymEnvTransform

from torchrl_devicekit.check.observe import events
from torchrl_devicekit.check.observe.monitors import GymMonitor, make_monitors
from torchrl_devicekit.check.observe.structure import copy_to_arrays, find_tensors, list_branches
from torchrl_devicekit.check.observe.writes import WriteLog
from torchrl_devicekit.check.report import ReportBuilder
from torchrl_devicekit.check.runner.policy import PolicyCaller
from torchrl_devicekit.core.arrays import Arrays
from torchrl_devicekit.core.dtypes import to_array
from torchrl_devicekit.core.keys import as_path

#: While no episode has ended, stepping goes on to this many times ``steps``.
MAX_STEPS_FACTOR = 5
_AFTER_RESET = 3
# A rollout keeps each step's tensors, uncopied, until it stacks them. To see reuse, we keep those of this many steps.
_KEPT = 8
# These wrap base envs that reset themselves, which cannot end an episode on request.
_SELF_RESETTING = (AutoResetTransform, VecGymEnvTransform)


class EnvRunner:
    """Runs one TorchRL env. ``bare`` says that the user passed an env of another library, and we wrapped it."""

    def __init__(
        self, report: ReportBuilder, emit: events.Emit, env: EnvBase, policy: PolicyCaller, bare: bool
    ) -> None:
        self.report, self.emit, self.env, self.policy, self.bare = report, emit, env, policy, bare
        self.writes = WriteLog()
        self._stored: list[Arrays] = []
        self._kept: deque[events.OutputKept] = deque()

    def step_through(self, steps: int) -> None:
        """Step through episode ends and a forced reset."""
        report, env = self.report, self.env
        report.when = "at the first reset"
        with contextlib.suppress(NotImplementedError):
            env.set_seed(0)
        if len(list_branches(env)) == 1 and env.is_closed:
            env.reset()  # A batch builds its sub-envs when it starts.
        run = self._make_run()
        ending = events.StepsEnded(list_branches(env)[0].transforms, defaultdict(list))
        with self._monitor("in the steps taken"), contextlib.ExitStack() as finish:
            finish.callback(self._finish, ending)
            state = env.reset()
            seen, episodes = self._emit_output(run, "_reset", state).copies, report.episodes
            taken = 0
            while taken < steps or (report.episodes == episodes and taken < MAX_STEPS_FACTOR * steps):
                taken += 1
                report.when = f"at step {taken}"
                state, seen = self._step(run, state, seen)
                for source, pair in self.writes.iter_normalized():
                    ending.normalized[source].append(pair)
            if report.episodes == episodes:
                report.note(f"No episode ended in {taken} steps, so a reset was forced. Raise steps to reach an end.")
            report.when = "at a partial reset" if env.batch_size.numel() > 1 else "at a forced reset"
            state = self._force_reset(state)
            seen = self._emit_output(run, "_reset", state).copies
            for _ in range(_AFTER_RESET):
                state, seen = self._step(run, state, seen)

    def collect(self, steps: int, device: torch.device) -> None:
        """Run a stock ``Collector``, which moves the env to ``device``."""
        env, size = self.env, max(self.env.batch_size.numel(), 1)
        half = -(-steps // 2)
        when = self.report.when
        collector = Collector(env, self.policy, frames_per_batch=half * size, device=device, trust_policy=True)
        try:
            with self._monitor(when):
                run = self._make_run()
                collector.reset()
                for _, batch in zip(range(2), collector, strict=False):
                    self._take_batch(run, batch, half)
        finally:
            collector.shutdown(close_env=False)

    def _take_batch(self, run: events.Run, batch: TensorDictBase, length: int) -> None:
        arrays, axis = copy_to_arrays(batch), len(self.env.batch_size)
        for time in range(length):
            self._stored.append({key: np.asarray(array.take(time, axis)) for key, array in arrays.items()})
            self._count(self._stored[-1])
        self.writes.latest.clear()
        results = find_tensors(batch["next"])
        self.emit(events.BatchCollected(run, results, {key: arrays[("next", *as_path(key))] for key in results}))

    def _make_run(self) -> events.Run:
        return events.Run(self.env, self.policy.device, self.writes, self.policy.sampled)

    @contextlib.contextmanager
    def _monitor(self, when: str) -> Iterator[None]:
        """Monitor the base envs inside the block. Afterwards, even after a crash, emit a ``RunEnded`` for each."""
        parts = list_branches(self.env)
        monitors = [(branch, found) for branch in parts for found in make_monitors(self.emit, branch, self.bare)]
        if not monitors:
            self.report.note("The base envs cannot be watched from here, so stored data was not compared with theirs.")
        self._stored = []
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(self.writes.follow(part for branch in parts for part in branch.transforms))
                for _, monitor in monitors:
                    stack.enter_context(monitor.attach())
                yield
        finally:
            with self.report.stamp(when):
                for branch, monitor in monitors:
                    self.emit(monitor.summarize(branch, self.writes, self._stored))

    def _step(self, run: events.Run, state: TensorDictBase, seen: Arrays) -> tuple[TensorDictBase, Arrays]:
        self.writes.latest.clear()
        state = self.policy(state)
        actions = {key: value for key, value in find_tensors(state).items() if key in run.actions}
        chosen = {key: to_array(value).copy() for key, value in actions.items()}
        self.emit(events.ActionsChosen(run, actions, chosen))
        stepped, following = self.env.step_and_maybe_reset(state)
        self.emit(events.ActionsUsed(run, actions, chosen))
        output = self._emit_output(run, "_step", stepped["next"])
        result = output.copies
        self._stored.append({**seen, **chosen, **{("next", *as_path(key)): array for key, array in result.items()}})
        self._kept.append(events.OutputKept(run, output.values, result))
        if len(self._kept) > _KEPT:
            self.emit(self._kept.popleft())
        if self._count(self._stored[-1]):
            return following, self._emit_output(run, "_reset", following).copies
        return following, {key: array for key, array in result.items() if key in run.observations}

    def _emit_output(self, run: events.Run, hook: events.EnvMethod, tensordict: TensorDictBase) -> events.Output:
        output = events.Output(run, find_tensors(tensordict), copy_to_arrays(tensordict), hook)
        self.emit(output)
        return output

    def _finish(self, ending: events.StepsEnded) -> None:
        while self._kept:
            self.emit(self._kept.popleft())
        with self.report.stamp("in the steps taken"):
            self.emit(ending)

    def _count(self, stored: Arrays) -> int:
        """Count a step in the report, and return how many episodes it ended."""
        keys = [key for key in self.env.done_keys if as_path(key)[-1] == "done"]
        # If the whole env has a "done", a single agent's "done" does not end an episode.
        flags = [stored.get(("next", *as_path(key))) for key in (["done"] if "done" in keys else keys)]
        ended = max((int(flag.sum()) for flag in flags if flag is not None), default=0)
        self.report.steps += 1
        self.report.episodes += ended
        return ended

    def _force_reset(self, state: TensorDictBase) -> TensorDictBase:
        """End the first env's episode, as its own flags would."""
        transforms = [transform for branch in list_branches(self.env) for transform in branch.transforms]
        if any(isinstance(transform, _SELF_RESETTING) for transform in transforms):
            return self.env.reset()
        state = state.copy()
        for key in self.env.done_keys:
            flag = torch.zeros_like(state.get(key))
            flag[(0,) * len(self.env.batch_size)] = True
            state.set(key, flag)
        return self.env.maybe_reset(state)


def run_plain_loop(report: ReportBuilder, emit: events.Emit, env: gymnasium.Env, steps: int) -> None:
    """Step a Gymnasium env without TorchRL, to find the further faults of an env that TorchRL could not run."""
    monitor, actions = GymMonitor(emit, env, None, caller_copies=False), copy.deepcopy(env.action_space)
    actions.seed(0)
    try:
        with monitor.attach():
            env.reset(seed=0)
            for step in range(1, steps + 1):
                report.when = f"at step {step} of a plain Gymnasium loop"
                result = env.step(actions.sample())
                if not isinstance(result, (tuple, list)) or len(result) != 5:
                    return  # GymnasiumEnv refuses that, and says why.
                terminated, truncated = result[2:4]
                report.steps += 1
                if terminated or truncated:
                    report.episodes += 1
                    env.reset()
    finally:
        emit(monitor.summarize(None, WriteLog(), []))
