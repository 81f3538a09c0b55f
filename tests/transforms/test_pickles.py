"""Pickled transforms and specs: those that the releases wrote open and run, and new ones hold no caches."""

import functools
import importlib.machinery
import io
import lzma
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torchrl.envs import TransformedEnv

import torchrl_devicekit as dk
from tests.transforms import released
from torchrl_devicekit.compat.old_names import OLD_MODULES, Placeholder

RELEASES = ("cf5d5db", "0dbcdeb", "2350b54")


@functools.cache
def samples(release):
    pytest.importorskip("numpy._core")  # The samples were pickled by NumPy 2, which NumPy 1.26.0 cannot read.
    return pickle.loads(lzma.decompress((Path(__file__).parents[1] / f"data/pickles_{release}.xz").read_bytes()))


def load(release, name):
    return released.load(samples(release)[name][0], name)


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RELEASES for name in samples(release)])
def test_a_released_pickle_gives_the_values_that_its_release_gave(release, name, request):
    if "mps" in name:
        request.getfixturevalue("mps")
    if "pettingzoo" in name:
        pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")
    value = load(release, name)
    if name.startswith(("StepCounter", "taken", "wrapper")):
        value = value.clone()  # A stock transform still belongs to the env in its pickle.
    found, expected = released.run(value, name), samples(release)[name][1]
    assert found.keys() == expected.keys()
    for key, values in expected.items():
        assert found[key] == pytest.approx(values, rel=1e-5, abs=1e-6), key


@pytest.mark.parametrize("release", RELEASES)
def test_released_transforms_take_the_fast_path_in_a_new_env(release):
    normalizer, cast = load(release, "NormalizeObservation cpu"), load(release, "DoubleToFloat cpu")
    count = normalizer.moments["observation"].count
    env = dk.make_env("Pendulum-v1", device="cpu", transforms=[normalizer, cast])
    env.rollout(3)
    assert env.lean is not None and normalizer.moments["observation"].count == count + 4 > 4


@pytest.mark.parametrize("release", RELEASES[:2])
def test_a_released_compose_keeps_specs_but_no_base_env_and_can_be_pickled_again(release):
    compose = pickle.loads(pickle.dumps(load(release, "Compose cpu")))
    parent = compose[0].parent  # The stock RewardSum has cached it.
    assert parent.observation_spec["observation"].shape == (3,)
    with pytest.raises(dk.DeviceKitError, match="pickled by an earlier release"):
        parent.reset()
    assert released.run(compose, "Compose cpu").keys() == samples(release)["Compose cpu"][1].keys()


def test_no_class_that_has_only_moved_loads_as_a_placeholder():
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            assert found is not Placeholder, (module, name)
            return found

    for name in ("taken", "wrapper", "StepCounter batch", "StepCounter vector", "StepCounter stock"):
        Unpickler(io.BytesIO(samples("2350b54")[name][0])).load()


def test_a_released_pickle_may_be_the_first_thing_to_import_the_package():
    data = samples("cf5d5db")["statistics serial"][0]
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).mean().tolist())"
    output = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, check=True).stdout
    assert str(pickle.loads(data).mean().tolist()) in output.decode()


def test_no_module_of_today_is_hidden_by_an_old_name():
    for name in OLD_MODULES:
        *folders, last = name.split(".")
        assert not importlib.machinery.PathFinder.find_spec(last, [str(Path(dk.__file__).parent.joinpath(*folders))])


def test_a_new_pickle_holds_no_env_and_no_cache(mps):
    env = dk.make_env("Pendulum-v1", transforms=[dk.NormalizeReward()], normalize_obs=True)
    env.rollout(3)
    data = pickle.dumps([*env.transform, env.transform.clone()])
    for word in (b"TransformedEnv", b"gymnasium", b"_derived", b"UploadCache", b"devicekit.testing"):
        assert word not in data
    loaded = pickle.loads(data)[-1]
    assert torch.equal(loaded[1].std(), env.transform[1].std())
    assert TransformedEnv(dk.GymnasiumEnv("Pendulum-v1"), loaded).rollout(2).device == mps.device


def test_a_transform_that_is_pickled_with_its_env_still_belongs_to_it():
    env = dk.make_env("Pendulum-v1", device="cpu", transforms=[normalizer := dk.NormalizeObservation()])
    normalizer, env = pickle.loads(pickle.dumps((normalizer, env)))
    assert normalizer is env.transform[0] and normalizer.container is env
