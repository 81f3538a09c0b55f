"""``EpisodeLog``: what it takes to play one env's running episode again. It lives in the process that has the env."""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np

from torchrl_devicekit.errors import DeviceKitError
from torchrl_devicekit.state.simulators.lasting_state import LastingState, SavedState
from torchrl_devicekit.state.values.plain_data import Encoded, Encoder, NotPlainError, dumps, loads

#: The log of each env and wrapper that has one, by the id of that layer. A log keeps its layers alive.
_LOGS: weakref.WeakValueDictionary[int, EpisodeLog] = weakref.WeakValueDictionary()


def note_assignment(layer: object, name: str, value: object) -> None:
    """Tell the log of ``layer``, if it has one, that ``set_attr`` has set one of the layer's attributes."""
    if (log := _LOGS.get(id(layer))) is not None:
        log.note_setting(name, value)


class EpisodeLog:
    """Passes resets and steps on to an env of any library, and keeps those of the running episode.

    A subclass says how the env is reset, and which part of a result is the observation.

    Args:
        layers: The env and its wrappers.
        step: Steps the env.
        assign: Sets an attribute, as ``set_attr`` does.
        reward_keys: Where the rewards stand in what ``step`` returns.
    """

    def __init__(
        self, layers: Sequence[Any], step: Callable[[Any], Any], assign: Callable[..., object], reward_keys: list[Any]
    ) -> None:
        self._step_env, self._assign, self._take_reward = step, assign, operator.itemgetter(*reward_keys)
        for layer in layers:
            _LOGS[id(layer)] = self
            if isinstance(layer, gymnasium.Env):
                layer.np_random  # noqa: B018  (An env without a seed makes its generator at this first use.)
        self._lasting = LastingState(layers)
        #: The lasting state before the episode's reset, and that reset's seed and options.
        self._start: tuple[SavedState, int | None, object] | None = None
        self._actions: list[Any] = []
        self._rewards: list[Any] = []
        #: Whether the env may have new generators. It makes them in its first episode, or when it is given a seed.
        self._must_search = True
        self._result: Any = None
        #: What ``set_attr`` has set before this episode, and what in it, by the number of steps that had been taken.
        self._settings: dict[str, Encoded] = {}
        self._changes: dict[int, dict[str, Encoded]] = {}

    def reset(self, seed: int | None, options: Any) -> Any:
        """Reset the env, and forget the episode before."""
        if self._must_search:
            self._lasting.search()
        self._must_search = self._start is None or seed is not None
        start = self._lasting.read(), seed, _copy(options)
        self._start, self._actions, self._rewards = None, [], []
        self._settings, self._changes = self._merge_settings(), {}
        self._result, self._start = self._reset_env(seed, options), start
        return self._result

    def step(self, action: Any) -> Any:
        """Step the env. The log has a copy of the action, since an env may change its own."""
        self._actions.append(_copy(action))
        self._result = result = self._step_env(action)
        reward = self._take_reward(result)
        self._rewards.append(reward if isinstance(reward, float) else _copy(reward))
        return result

    def note_setting(self, name: str, value: object) -> None:
        """Keep a copy of an attribute's new value. If that is no plain data, the attribute is the user's to restore."""
        try:
            encoded = Encoder().encode(value)
        except NotPlainError:
            for settings in (self._settings, *self._changes.values()):
                settings.pop(name, None)
        else:
            self._changes.setdefault(len(self._actions), {})[name] = encoded

    def save(self) -> str:
        """Return the episode as JSON, or else the reason why it cannot be replayed."""
        self._lasting.search()
        saved: dict[str, object] = {"lasting": self._lasting.read(), "last_settings": self._merge_settings()}
        if self._start is None:
            return dumps(saved | {"reason": "no episode had begun since the recording did"})
        try:
            episode = {"start": self._start, "actions": self._actions, "observation": self._dump_observation()}
            settings = {"settings": self._settings, "changes": self._changes}
            return dumps(saved | episode | settings | {"rewards": self._rewards})
        except DeviceKitError as error:
            return dumps(saved | {"reason": f"its reset options or its data were not saved: {error}"})

    def replay(self, text: str) -> str | None:
        """Play what :meth:`save` returned. Return ``None`` if that gives the saved data, or else why not."""
        saved = loads(text)
        self._settings, self._changes = {}, {}
        try:
            reason = saved.get("reason") or self._play(saved)
        except Exception as error:
            reason = f"its replay raised {error!r:.200}"
        try:
            if reason is not None:
                self._apply(saved["last_settings"])
            self._lasting.write(saved["lasting"])
        except Exception as error:
            return reason or f"restoring its generators raised {error!r:.200}"
        return reason

    def _play(self, saved: dict[str, Any]) -> str | None:
        lasting, seed, options = saved["start"]
        self._apply(saved["settings"])
        if not self._lasting.has_places_for(lasting):
            self._reset_env(seed, options)
        self._lasting.write(lasting)
        self.reset(seed, options)
        self._start = saved["start"]
        self._apply(saved["changes"].get(0, {}))
        for count, action in enumerate(saved["actions"], 1):
            self.step(action)
            self._apply(saved["changes"].get(count, {}))
        # Release 2350b54 saved no rewards.
        for count, (reward, expected) in enumerate(zip(self._rewards, saved.get("rewards", ()), strict=False), 1):
            if dumps(reward) != dumps(expected):
                return f"step {count} of its replay did not give the saved reward"
        if self._dump_observation() != saved["observation"]:
            return f"a replay of its {len(self._actions)} steps did not end in the saved observation"
        return None

    def _apply(self, settings: dict[str, Encoded]) -> None:
        for name, encoded in settings.items():
            self._assign(name, value := Encoder().decode(encoded))
            self.note_setting(name, value)

    def _merge_settings(self) -> dict[str, Encoded]:
        return functools.reduce(operator.or_, self._changes.values(), self._settings)

    def _dump_observation(self) -> str:
        return dumps(self._take_observation(self._result))

    def _reset_env(self, seed: int | None, options: Any) -> Any:
        raise NotImplementedError

    def _take_observation(self, result: Any) -> object:
        raise NotImplementedError


#: What is to be done with one env's log, in the process that has it.
LogTask = Callable[[EpisodeLog], Any]


def _copy(value: Any) -> Any:
    """``deepcopy``, which would take a twentieth of a MuJoCo step, with short cuts for the usual actions."""
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) is list:
        return [item.copy() if type(item) is np.ndarray else _copy(item) for item in value]
    return value if isinstance(value, (int, np.number)) else copy.deepcopy(value)
