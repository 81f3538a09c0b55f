"""An exception is told apart by its code, or by upstream's words. A user's words count for nothing."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch

import torchrl_devicekit as dk
from tests.check.faults import Apply, carried, summary
from tests.zoo import ZOO, ZooEnv
from torchrl_devicekit.check.observe.crash import Crash


@pytest.mark.parametrize(
    "error",
    [
        ValueError("both sensors must be on the same device"),
        RuntimeError("both sensors must be on the same device"),
        TypeError("MPS, our motion planner, wants float64"),
        RuntimeError("rendering is only available on CPU"),
        AssertionError("ffmpeg is not compiled with CUDA enabled"),
        NotImplementedError("The operator 'turn' is not currently implemented for the MPS device"),
        type("Coded", (Exception,), {"code": "float64", "key": "observation"})("mine"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "mps"])
def test_a_users_own_error_is_not_taken_for_a_device_fault(error, device):
    class Failing(ZooEnv):
        def step(self, action):
            raise error.with_traceback(None)

    assert summary(dk.check_env(Failing, device=device, steps=4)) == {("error", "crash", None, None)}


def test_a_device_fault_that_the_user_wraps_is_still_one():
    def explain(transform, observation):
        try:
            return observation + torch.ones(3)
        except RuntimeError as error:
            raise ValueError("Could not add the offset.") from error

    assert [finding.code for finding in dk.check_env(lambda: carried(Apply(explain))).findings] == ["wrong-device"]


def test_the_packages_error_counts_by_its_code_and_key_whatever_it_says():
    def refuse(*_):
        raise dk.DeviceKitError("Not on the same device", code="overflow", key="speed")

    assert summary(dk.check_env(lambda: carried(Apply(refuse)))) == {("error", "overflow", "speed", "Apply")}


@pytest.mark.parametrize(
    ("action", "code", "key"),
    [
        (lambda: dk.make_env(ZOO["huge_obs_1e39"], device="cpu").rollout(9), "overflow", "observation"),
        (lambda: dk.make_env(ZOO["says_uint8_gives_float"], device="cpu").rollout(9), "bad-value", "observation"),
        (lambda: dk.make_env(ZOO["dict_obs_reserved_keys"], device="cpu"), "bad-key", "reward"),
        (lambda: dk.make_env(ZooEnv, device="cpu").rollout(2, lambda x: x[:2] * np.nan), "bad-action", "action"),
        (lambda: dk.make_env(ZooEnv, device="cpu", max_steps=0), "refused", None),
    ],
)
def test_the_packages_errors_carry_a_code_and_a_key(action, code, key):
    with pytest.raises(dk.DeviceKitError) as caught:
        action()
    assert (caught.value.code, caught.value.key) == (code, key)


@pytest.mark.parametrize(
    ("kind", "text", "code"),
    [
        (TypeError, "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't", "float64"),
        (TypeError, "can't convert mps:0 device type tensor to numpy.", "numpy-on-device"),
        (RuntimeError, "Placeholder storage has not been allocated on MPS device!", "wrong-device"),
        (RuntimeError, "Expected all tensors to be on the same device", "wrong-device"),
        (
            NotImplementedError,
            "The operator 'aten::mode' is not currently implemented for the MPS device",
            "missing-operator",
        ),
        (RuntimeError, "Adaptive pool MPS: input sizes must be divisible by output sizes.", "unsupported-operation"),
        (RuntimeError, "MPS device does not support linear for non-float inputs", "operand-dtype"),
        (ValueError, "invalid literal for int() with base 10: 'same device'", None),
    ],
)
def test_hardwares_errors_have_no_code_and_get_one_from_their_words(kind, text, code):
    with pytest.raises(kind) as caught:
        exec("raise error", {"__name__": "torch.nn", "error": kind(text)})
    assert Crash(caught.value, torch.device("mps")).code == code


def test_imports_point_from_the_runner_to_the_rules_to_what_they_read_and_write():
    allowed = {"runner": {"rules", "observe", "report"}, "rules": {"observe", "report"}, "observe": set()}
    allowed["report"] = {"observe"}
    for room, others in allowed.items():
        folder = Path(dk.__file__).parent / "check"
        sources = [path.read_text() for path in (*folder.glob(f"{room}/*.py"), *folder.glob(f"{room}.py"))]
        modules = [node.module for s in sources for node in ast.walk(ast.parse(s)) if isinstance(node, ast.ImportFrom)]
        used = {name.split(".")[2] for name in modules if name.startswith("torchrl_devicekit.check.")}
        assert used and used <= {room, *others}
