"""``EpisodeLog``: what it takes to play one env's running episode again. It lives in the process that has the env."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.libs.common import plain_json
from torchrl_devicekit.libs.common.lasting_state import LastingState, Snapshot
from torchrl_devicekit.libs.common.layers import list_inner_objects
from torchrl_devicekit.libs.common.schema import Values

if TYPE_CHECKING:
    from torchrl_devicekit.libs.common.protocol import ArrayEnv, Options


class EpisodeLog:
    """Passes resets and steps on to ``env``, one of any library, and keeps those of the running episode.

    A subclass says how the env is reset, and which part of a result is the observation. ``step`` steps the env.
    """

    def __init__(self, env: Any, step: Callable[[Any], Any]) -> None:
        self.env, self._step_env, layers = env, step, list_inner_objects(env)
        for layer in layers:
            if isinstance(layer, gymnasium.Env):
                layer.np_random  # noqa: B018  (An env without a seed makes its generator at this first use.)
        self._lasting = LastingState(layers)
        #: The lasting state before the episode's reset, and that reset's seed and options.
        self._start: tuple[Snapshot, int | None, Options] | None = None
        self._actions: list[Any] = []
        self._result: Any = None

    def reset(self, seed: int | None, options: Options) -> Any:
        """Reset the env, and forget the episode before."""
        start = self._lasting.read(), seed, _copy(options)
        self._start, self._actions = None, []
        self._result, self._start = self._reset_env(seed, options), start
        return self._result

    def step(self, action: Any) -> Any:
        """Step the env. The log has a copy of the action, since an env may change its own."""
        self._actions.append(_copy(action))
        self._result = result = self._step_env(action)
        return result

    def save(self) -> str:
        """Return the episode as JSON, or else the reason why it cannot be replayed."""
        saved: dict[str, object] = {"lasting": self._lasting.read()}
        if self._start is None:
            return plain_json.dumps(saved | {"reason": "no episode had begun since the recording did"})
        try:
            episode = {"start": self._start, "actions": self._actions, "observation": self._dump_observation()}
            return plain_json.dumps(saved | episode)
        except DeviceKitError as error:
            return plain_json.dumps(saved | {"reason": f"its reset options or its data were not saved: {error}"})

    def replay(self, text: str) -> str | None:
        """Play what :meth:`save` returned. Return ``None`` if that ends in the saved observation, or else why not."""
        saved = plain_json.loads(text)
        try:
            try:
                return saved.get("reason") or self._play(saved["start"], saved["actions"], saved["observation"])
            finally:
                self._lasting.write(saved["lasting"])
        except Exception as error:
            return f"its replay raised {error!r:.200}"

    def _play(self, start: tuple[Snapshot, int | None, Options], actions: list[Any], observation: str) -> str | None:
        self._lasting.write(start[0])
        self.reset(*start[1:])
        self._start = start
        for action in actions:
            self.step(action)
        if self._dump_observation() == observation:
            return None
        return (
            f"a replay of its {len(actions)} steps did not end in the saved observation. It depends on more than its "
            "own generators and the actions, such as a global generator, the time or a setting that was changed"
        )

    def _dump_observation(self) -> str:
        return plain_json.dumps(self._take_observation(self._result))

    def _reset_env(self, seed: int | None, options: Options) -> Any:
        raise NotImplementedError

    def _take_observation(self, result: Any) -> object:
        raise NotImplementedError


#: What is to be done with one env's log, in the process that has it.
LogTask = Callable[[EpisodeLog], Any]


class LoggedArrayEnv(EpisodeLog):
    """An :class:`ArrayEnv` that takes the place of ``inner`` in a batch."""

    def __init__(self, inner: ArrayEnv) -> None:
        super().__init__(inner.env, inner.step)
        self._inner, self.schema = inner, inner.schema

    def _reset_env(self, seed: int | None, options: Options) -> Values:
        return self._inner.reset(seed, options)

    def _take_observation(self, result: Values) -> object:
        # Entries of info are left out: one may hold the time.
        observed = [codec for codec in self.schema.outputs if codec.key not in self.schema.info_keys]
        return [codec.encode(result[codec.key]) for codec in observed]


def _copy(value: Any) -> Any:
    """``deepcopy``, which would take a twentieth of a MuJoCo step, with short cuts for the usual actions."""
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) is list:
        return [item.copy() if type(item) is np.ndarray else _copy(item) for item in value]
    return value if isinstance(value, (int, np.number)) else copy.deepcopy(value)
