"""Finding a device, and what it can hold."""

import subprocess
import sys

import pytest
import torch

import torchrl_devicekit as dk
from torchrl_devicekit import testing

VARIABLE = "TORCHRL_DEVICEKIT_DEVICE"


def test_the_accelerator_is_found_without_being_used(simulation, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    assert dk.detect_device() == simulation.device
    assert not simulation.used


def test_without_an_accelerator_it_is_the_cpu(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    for backend in (torch.cuda, torch.backends.mps, torch.xpu):
        monkeypatch.setattr(backend, "is_available", lambda: False)
    assert dk.detect_device() == torch.device("cpu")


def test_the_variable_overrides_the_choice_but_not_an_argument(accelerator, monkeypatch):
    monkeypatch.setenv(VARIABLE, "cpu")
    assert dk.detect_device() == dk.make_env("Pendulum-v1").device == torch.device("cpu")
    assert dk.make_env("Pendulum-v1", device=accelerator.type).device == accelerator


@pytest.mark.parametrize("use", [dk.DeviceCast, lambda name: dk.make_env("Pendulum-v1", device=name)])
def test_an_absent_device_is_an_error_that_says_what_is_there(simulation, use):
    for name in ({"mps": "cuda", "cuda": "mps"}[simulation.kind], f"{simulation.kind}:3", "gpu"):
        if not testing.is_present(name.partition(":")[0].replace("gpu", "xpu")):
            with pytest.raises(dk.DeviceKitError, match=f"'{name}'.*this machine has.*{simulation.kind}"):
                use(name)


def test_an_absent_device_in_the_variable_names_the_variable(monkeypatch):
    monkeypatch.setenv(VARIABLE, "xpu:9")
    with pytest.raises(dk.DeviceKitError, match=f"{VARIABLE}=xpu:9"):
        dk.detect_device()


@pytest.mark.parametrize("name", ["float64", "complex128", "float32", "float16", "int64", "uint8", "uint16", "bool"])
def test_supported_dtypes_are_those_that_can_be_allocated(accelerator, name):
    dtype = getattr(torch, name)
    try:
        torch.empty(1, dtype=dtype, device=accelerator)
        allocated = True
    except TypeError:
        allocated = False
    assert (dtype in dk.supported_dtypes(accelerator)) == allocated


def test_importing_patches_nothing_and_starts_no_accelerator():
    script = """
import torch, torchrl.data, torchrl.envs
owners = [torch, torch.Tensor, torchrl.envs.EnvBase, torchrl.envs.TransformedEnv, torchrl.envs.Transform]
before = [dict(vars(owner)) for owner in owners]
import torchrl_devicekit as dk
dk.make_env, dk.safe_spec, dk.detect_device()
assert all(vars(owner)[name] is value for owner, old in zip(owners, before) for name, value in old.items())
assert not torch.cuda.is_initialized()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_an_mps_device_that_is_reported_but_cannot_allocate_is_not_chosen(monkeypatch):
    def empty(*args, **kwargs):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 0 bytes)")

    monkeypatch.delenv(VARIABLE, raising=False)
    for backend in (torch.cuda, torch.backends.mps, torch.xpu):
        monkeypatch.setattr(backend, "is_available", lambda found=backend is torch.backends.mps: found)
    monkeypatch.setattr(torch, "empty", empty)
    with pytest.warns(UserWarning, match="Using the CPU.*cannot allocate.*out of memory"):
        assert dk.detect_device() == torch.device("cpu")
    with pytest.raises(dk.DeviceKitError, match=r"'mps' is not available.*cannot allocate") as caught:
        dk.DeviceCast("mps")
    assert caught.value.code == "absent-device"
