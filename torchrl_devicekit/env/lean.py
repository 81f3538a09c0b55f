"""The lean path: stepping a :class:`Pipeline` with no TensorDict between the env and the policy."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_devicekit import upstream
from torchrl_devicekit.devices import HOST, is_host
from torchrl_devicekit.dtypes import Array, Arrays, to_array
from torchrl_devicekit.env.direct import DirectPolicy
from torchrl_devicekit.env.pipeline import Pipeline
from torchrl_devicekit.env.recorder import Recorder
from torchrl_devicekit.flat import Flat, as_path, flatten, nest
from torchrl_devicekit.gym.env import require_input
from torchrl_devicekit.transfer import Mirror
from torchrl_devicekit.upstream import Policy

_NOT_CARRIED = frozenset({"next", "reward", "_reset"})
_FIRST_CAPACITY = 256


class LeanPath:
    """Steps a pipeline for a policy on ``device``, giving the data that ``TransformedEnv`` would."""

    def __init__(self, pipeline: Pipeline, device: torch.device, mirror: Mirror) -> None:
        self.pipeline, self.device = pipeline, device
        self.batch_size = torch.Size(pipeline.env.batch)
        self._mirror = None if is_host(device) else mirror

    def accepts(self, tensordict: TensorDictBase) -> bool:
        """Whether this is an ordinary input. Partial steps, lazy stacks and mistakes are left to TorchRL."""
        return (
            type(tensordict) is TensorDict
            and tensordict.batch_size == self.batch_size
            and tensordict.device in (None, self.device)
            and not tensordict.is_locked
            and "_step" not in upstream.entries(tensordict)
        )

    def reset(self) -> TensorDict:
        """As ``EnvBase.reset()``."""
        return nest(self._send(self.pipeline.reset()), self.batch_size, self.device)

    def step(self, tensordict: TensorDict) -> TensorDict:
        """As ``EnvBase.step``."""
        upstream.entries(tensordict)["next"] = self.outcome(tensordict)
        return tensordict

    def outcome(self, tensordict: TensorDict) -> TensorDict:
        """Take a step, and return the entries of ``"next"``."""
        return self._as_next(tensordict, self._send(self._advance(flatten(tensordict), {})))

    def step_and_maybe_reset(self, tensordict: TensorDict) -> tuple[TensorDict, TensorDict]:
        """As ``EnvBase.step_and_maybe_reset``."""
        row = flatten(tensordict)
        stepped = self._advance(row, {})
        root = self._send(stepped)
        upstream.entries(tensordict)["next"] = self._as_next(tensordict, root)
        del root["reward"]
        done = stepped["done"]
        following = (
            self._follow(row, self.pipeline.restart(stepped), done) if np.count_nonzero(done) else _carry(row, root)
        )
        return tensordict, nest(following, self.batch_size, self.device)

    def run(
        self, policy: Policy, start: TensorDictBase, steps: int, *, stop_at_done: bool, continues: bool
    ) -> tuple[TensorDictBase, TensorDictBase | None]:
        """As :func:`general.run`, but entries of the steps may still be on the host."""
        recorder = Recorder(self.batch_size, min(steps, _FIRST_CAPACITY) if stop_at_done else steps)
        given = flatten(start if type(start) is TensorDict else start.to_tensordict())
        direct = DirectPolicy.of(policy, self.batch_size, self.device)
        act = self._actor(policy) if direct is None else direct
        # What the policy is known not to touch stays on the host as arrays, and crosses with the result.
        unseen = [] if direct is None else [key for key in self.pipeline.outputs if as_path(key)[0] not in direct.names]
        held = self._fetch({key: given.pop(key) for key in unseen}) if all(key in given for key in unseen) else {}
        shown = [key for key in self.pipeline.outputs if key not in held]
        for remaining in reversed(range(steps)):
            row = act(given)
            stepped = self._advance(row, held)
            recorder.add(row, held, stepped)
            done = stepped["done"] if np.count_nonzero(stepped["done"]) else None
            if (done is not None and stop_at_done) or not (remaining or continues):
                return recorder.finish(), None
            root = stepped if done is None else self.pipeline.restart(stepped)
            held = {key: root[key] for key in held}
            root = {key: root[key] for key in (shown if remaining else self.pipeline.outputs)}
            carries = direct is None or not remaining or not direct.renewed >= row.keys() - shown
            given = self._follow(row, root, done) if carries else self._send(root)
        return recorder.finish(), nest(given, self.batch_size, self.device)

    def _actor(self, policy: Policy) -> Callable[[Flat], Flat]:
        def act(given: Flat) -> Flat:
            tensordict = nest(given, self.batch_size, self.device)
            result = policy(tensordict)
            if result is not tensordict and result is not None:
                tensordict.update(result)
            return flatten(tensordict)

        return act

    def _advance(self, row: Flat, held: Arrays) -> Arrays:
        read = {
            key: row[key] if key in row else require_input(row, key) for key in self.pipeline.inputs if key not in held
        }
        return self.pipeline.step({**held, **self._fetch(read)})

    def _fetch(self, tensors: Flat) -> Arrays:
        if self._mirror is not None:
            tensors = {key: tensor.detach() if tensor.requires_grad else tensor for key, tensor in tensors.items()}
            tensors = self._mirror.fetch(tensors, HOST)
        return {key: to_array(tensor) for key, tensor in tensors.items()}

    def _send(self, arrays: Arrays) -> Flat:
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        return tensors if self._mirror is None else self._mirror.send(tensors, self.device)

    def _follow(self, row: Flat, root: Arrays, done: Array | None) -> Flat:
        """The input of the step after ``row``, with new episodes in the envs that ``done`` marks."""
        if done is None or done.all():
            return _carry(row, self._send(root))
        sent = self._send({**root, "_reset": done.reshape(-1)})
        ended = sent.pop("_reset")
        following = _carry(row, sent)
        # TorchRL clears what the policy left behind in the envs that start anew.
        for key in following.keys() - sent.keys():
            value = following[key]
            if isinstance(value, torch.Tensor) and value.device == ended.device:
                following[key] = value.masked_fill(ended.view(-1, *[1] * (value.ndim - 1)), 0)
        return following

    def _as_next(self, tensordict: TensorDict, outputs: Flat) -> TensorDict:
        entries = upstream.entries(tensordict)
        result = nest(outputs, self.batch_size, self.device)
        if "next" in entries:  # A recurrent policy has written its state there.
            result.update(entries["next"].exclude(*outputs))
        return result


def _carry(row: Flat, root: Flat) -> Flat:
    """``step_mdp``: the env's new entries over whatever else the last input held."""
    kept = {key: value for key, value in row.items() if (key if type(key) is str else key[0]) not in _NOT_CARRIED}
    kept.update(root)
    return kept
