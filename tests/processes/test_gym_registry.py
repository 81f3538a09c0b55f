"""Gymnasium ids that a program registers as it runs reach its children."""

import sys
import threading

import gymnasium
import pytest
from gymnasium.envs.registration import EnvSpec

from tests.processes.test_children import run_in_children

MODULE = """
from gymnasium.envs.classic_control import PendulumEnv

class Late(PendulumEnv):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}
"""


@pytest.fixture
def register(monkeypatch):
    return lambda name, *given, **options: monkeypatch.setitem(
        gymnasium.registry, name, EnvSpec(name, *given, **options)
    )


def test_a_child_has_each_id_as_it_is_now_and_imports_only_what_it_makes(register, tmp_path, monkeypatch):
    (tmp_path / "late_envs.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    late = __import__("late_envs").Late
    register("Late-v0", late, max_episode_steps=3, kwargs={"g": 1.0})
    register("Pendulum-v1", gymnasium.spec("Pendulum-v1").entry_point, kwargs={"g": 2.0})
    register("Unsendable-v0", late, kwargs={"lock": threading.Lock()})

    def look():
        changed, imported_early = gymnasium.make("Pendulum-v1"), "late_envs" in sys.modules
        env = gymnasium.make("Late-v0", render_mode="rgb_array_list")
        return (
            changed.unwrapped.g,
            imported_early,
            env.unwrapped.g,
            env.spec.max_episode_steps,
            env.unwrapped.render_mode,
        )

    assert run_in_children(look) == [(2.0, False, 1.0, 3, "rgb_array")]
