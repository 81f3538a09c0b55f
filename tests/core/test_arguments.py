"""A bad argument gets the package's error before anything is built."""

import numpy as np
import pytest

import torchrl_devicekit as dk


def never_called():
    raise AssertionError("an env was built")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"transforms": 5}, "transforms is 5, expected a Transform"),
        ({"transforms": [5]}, "Got 5 as a transform"),
        ({"normalize_obs": "no"}, "normalize_obs is 'no', expected True or False"),
        ({"normalize_obs": 0.5}, "normalize_obs is 0.5"),
        ({"num_envs": 2, "parallel": "no"}, "parallel is 'no'"),
        ({"num_envs": 10**6}, "num_envs is 1,000,000, expected at most 100,000"),
        ({"num_envs": 5000, "parallel": True}, "num_envs is 5,000, expected at most 1,024"),
    ],
)
def test_make_env(arguments, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.make_env(never_called, **arguments)


@pytest.mark.parametrize("build", [dk.make_env, dk.GymnasiumEnv])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"info_keys": 3}, "info_keys is 3, expected a list of names"),
        ({"info_keys": [["cost"]]}, r"info_keys holds \['cost'\]"),
        ({"categorical_action_encoding": "no"}, "categorical_action_encoding is 'no'"),
        ({"num_envs": 10**6}, "at most 100,000"),
    ],
)
def test_gymnasium_options(build, arguments, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        build("Pendulum-v1", **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames_per_batch": 10**10}, "frames_per_batch is 10,000,000,000, expected at most 1,000,000,000"),
        ({"workers": 10**4}, "workers is 10,000, expected at most 1,024"),
    ],
)
def test_make_collector(arguments, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.make_collector(never_called, None, **{"frames_per_batch": 8, **arguments})


@pytest.mark.parametrize(("flag", "meant"), [(1, True), (np.True_, True), (0, False), (None, False)])
def test_a_flag_may_be_a_number_or_none(flag, meant):
    env = dk.make_env("Pendulum-v1", device="cpu", normalize_obs=flag)
    assert isinstance(env.transform[0], dk.NormalizeObservation) == meant
