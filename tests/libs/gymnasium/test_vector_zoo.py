"""Every env of the zoo, in every kind of vector env, gives a plain loop's data or an error that names the key."""

import itertools
from functools import partial

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import torchrl_devicekit as dk
from tests import plain, zoo
from tests.runs import roll

# Forked, which takes milliseconds.
KINDS = {
    "sync": SyncVectorEnv,
    "shared": partial(AsyncVectorEnv, context="fork"),
    "piped": partial(AsyncVectorEnv, context="fork", shared_memory=False),
}
SETTINGS = list(itertools.product(AutoresetMode, [True, False]))
# Gymnasium's own vector envs fail on these, or cast their values before anyone can look.
BEYOND_GYMNASIUM = {"python_int_obs", "reward_f64_array", "says_uint8_gives_float", "scalar_box", "torch_outputs"}
NAMES = [name for name in zoo.ZOO if not name.startswith("vec_") and name not in BEYOND_GYMNASIUM]


def combinations():
    """Each env takes each mode here, and one setting in a fork, which is dearer. Those with a risk take all."""
    copies = itertools.cycle([True, False])
    forks = itertools.cycle(itertools.product(SETTINGS, ["shared", "piped"]))
    for name in NAMES:
        cases = [*(((mode, next(copies)), "sync") for mode in AutoresetMode), next(forks)]
        if name.startswith("reused_buffer"):
            cases = list(itertools.product(SETTINGS, KINDS if name == "reused_buffer_f32" else ["sync"]))
        for (mode, copy), kind in cases:
            if (name, kind) != ("text_obs", "shared") and (kind, mode) != ("piped", AutoresetMode.NEXT_STEP):
                yield pytest.param(name, kind, mode, copy, id=f"{name}-{kind}-{mode.name}-{copy}")


@pytest.mark.parametrize(("name", "kind", "mode", "copy"), list(combinations()))
def test_a_plain_loop_s_data_or_a_clear_error(name, kind, mode, copy):
    make, keys = zoo.ZOO[name], zoo.INFO_KEYS.get(name, ())
    vector = KINDS[kind]([make] * 2, autoreset_mode=mode, copy=copy)
    overwritten = name.startswith("reused_buffer") and kind != "sync" and mode == AutoresetMode.SAME_STEP
    try:
        if overwritten or name in zoo.REFUSED:
            with pytest.raises(dk.DeviceKitError, match=repr(zoo.REFUSED.get(name, "observation"))):
                roll(dk.make_env(vector, device="cpu", seed=1))
        else:
            data = roll(dk.make_env(vector, device="cpu", seed=1, info_keys=keys), steps=9)
            plain.assert_replays([make(), make()], data, 1, info_keys=keys)
    finally:
        vector.close()


class ReusedInfo(zoo.ZooEnv):
    """Its observation never changes, and its info is one dict."""

    def __init__(self):
        super().__init__(source=zoo.box(low=0, high=0))
        self.reported = {}

    def info(self, obs, done):
        self.reported["over"] = np.bool_(done)
        return self.reported


def test_an_overwritten_info_is_an_error_only_if_it_is_carried():
    vector = KINDS["shared"]([ReusedInfo] * 2, autoreset_mode="SameStep")
    plain.assert_replays([ReusedInfo(), ReusedInfo()], roll(dk.make_env(vector, device="cpu", seed=0)), 0)
    vector.close()

    class Counted(ReusedInfo):
        def info(self, obs, done):
            return super().info(obs, self.t > 0)

    vector = KINDS["shared"]([Counted] * 2, autoreset_mode="SameStep")
    with pytest.raises(dk.DeviceKitError, match="reuses the memory of 'over'"):
        roll(dk.make_env(vector, device="cpu", info_keys=["over"]))
    vector.close()
