"""Each code has a planted fault, which gets that finding and no other, and a row in the docs."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict
from torch import nn
from torchrl.envs import (
    DeviceCastTransform,
    DoubleToFloat,
    DTypeCastTransform,
    ObservationNorm,
    StepCounter,
    TransformedEnv,
    VecNormV2,
)

from tests.check import faults
from tests.check.faults import Apply, Walk, carried, doubles, line, stack, summary, wrapped
from tests.zoo import ZOO, Obs, ZooEnv, box
from torchrl_devicekit import check_env
from torchrl_devicekit.check import CODES
from torchrl_devicekit.testing import is_present

OBS = "observation"
SIMULATED_ONLY = pytest.mark.skipif(is_present("mps"), reason="Hardware does not report this, or not in this way.")
NOT_ON_HARDWARE = ("unsafe-copy", "thread-race", "unsupported-operation")


def applying(function):
    return lambda: carried(Apply(function))


def truncating():
    cast = DTypeCastTransform(torch.int8, torch.float32, in_keys=[], in_keys_inv=["action"])
    return stack(wrapped(ZooEnv(None, box(np.int8, -100, 100))), cast)


def nested():
    norm = ObservationNorm(torch.rand(3), 1 + torch.rand(3), in_keys=[OBS])
    return TransformedEnv(stack(wrapped(ZooEnv()), norm), StepCounter(), auto_unwrap=False)


def off_centre():
    return carried(env=lambda: ZooEnv(box(low=99, high=101)), transforms=[VecNormV2(in_keys=[OBS])])


def mistyped():
    return stack(wrapped(ZooEnv()), DoubleToFloat(in_keys=[], in_keys_inv=["actoin"]))


def plant(env, key=None, transform=None, severity="error", **options):
    return env, options, severity, key, transform


PLANTED = {
    "float64": plant(applying(lambda _, x: x.double().float()), OBS, "Apply"),
    "unsupported-dtype": plant(lambda: wrapped(ZOO["uint16_obs"]()), OBS),
    "policy-dtype": plant(lambda: wrapped(ZooEnv(None, box(np.int8))), "action"),
    "wrong-device": plant(lambda: carried(faults.LateMask()), "mask", "LateMask"),
    "numpy-on-device": plant(applying(lambda _, x: torch.as_tensor(np.tanh(x.numpy()))), OBS, "Apply"),
    "moved-env": plant(lambda: stack(doubles(), DoubleToFloat(), DeviceCastTransform("mps", "cpu")), "action"),
    "unshareable": plant(applying(faults.send_to_a_logger), None, "Apply"),
    "unsafe-copy": plant(applying(faults.spoil_an_upload)),
    "policy-device": plant(ZooEnv, "0.weight", policy=lambda: nn.Sequential(nn.Linear(3, 2), nn.Tanh())),
    "missing-operator": plant(applying(faults.take_the_mode), OBS, "Apply"),
    "unsupported-operation": plant(applying(lambda _, x: x + x.new_zeros((1,) * 17).flatten())),
    "thread-race": plant(applying(faults.race)),
    "dtype-mismatch": plant(applying(lambda _, x: x.half()), OBS, "Apply"),
    "shape-mismatch": plant(lambda: Obs(lambda _, x: x[:2]), OBS),
    "key-mismatch": plant(lambda: Obs(lambda _, x: {"a": x["a"]}, Dict(a=box(), b=box())), "b"),
    "out-of-bounds": plant(applying(lambda _, x: x * 100), OBS, "Apply"),
    "non-finite": plant(applying(lambda self, x: x / 0 if self.calls == 9 else x), OBS, "Apply"),
    "overflow": plant(ZOO["huge_obs_1e39"], OBS),
    "precision-loss": plant(ZOO["timestamp_obs"], OBS),
    "reused-buffer": plant(lambda: Walk(emit=lambda _, x: x), OBS),
    "action-mutated": plant(lambda: carried(faults.HalveInPlace()), "action", "HalveInPlace"),
    "illegal-action": plant(Walk, "action", policy=lambda observation: observation * 0 + 2),
    "wrong-data": plant(truncating, "action", "DTypeCastTransform"),
    "unknown-key": plant(mistyped, "actoin", "DoubleToFloat"),
    "bad-normaliser": plant(off_centre, OBS, "VecNormV2", "warning", steps=45),
    "state-lost": plant(nested, None, "ObservationNorm", "warning"),
    "refused": plant(ZOO["dict_obs_reserved_keys"], "reward"),
    "crash": plant(faults.Breaks),
}


def test_codes_planted_faults_and_rows_of_the_docs_agree():
    docs = (Path(__file__).parents[2] / "docs" / "check.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \|", docs.split("## Codes")[1].split("\n## ")[0], re.MULTILINE)
    assert list(CODES) == list(PLANTED) == rows


def test_no_rule_uses_a_code_that_is_not_listed():
    sources = "".join(path.read_text() for path in Path(check_env.__code__.co_filename).parents[1].rglob("*.py"))
    used = set(re.findall(r'(?:add|SpaceMismatch)\(\s*(?:report, crash, )?"([\w-]+)"', sources))
    assert "crash" in used and used <= set(CODES)


@pytest.mark.parametrize("code", [pytest.param(c, marks=[SIMULATED_ONLY] * (c in NOT_ON_HARDWARE)) for c in PLANTED])
def test_a_planted_fault_gets_its_code_and_no_other(code):
    env, options, severity, key, transform = PLANTED[code]
    report = check_env(env, **{"steps": 20, **options})
    assert summary(report) == {(severity, code, key, transform)}, str(report)
    assert report.ok == (severity == "warning")
    assert all(finding.found and finding.expected and finding.fix and finding.location for finding in report.findings)


@pytest.mark.parametrize(
    ("env", "source"),
    [
        (PLANTED["wrong-device"][0], "# The late fault."),
        pytest.param(PLANTED["unsafe-copy"][0], "# The spoiled upload.", marks=SIMULATED_ONLY),
        (PLANTED["action-mutated"][0], "def _inv_apply_transform"),
        (PLANTED["reused-buffer"][0], "def _step"),
        (faults.Breaks, "raise ZeroDivisionError"),
    ],
)
def test_a_finding_points_at_the_users_line(env, source):
    (finding,) = check_env(env, steps=20).findings
    assert finding.location == line(source)


def test_a_late_fault_needs_enough_steps_and_says_when_it_showed():
    env = PLANTED["wrong-device"][0]
    (finding,) = check_env(env, steps=20).findings
    assert finding.when == "at step 16"
    assert check_env(env, steps=1).ok


def test_all_faults_of_an_env_are_reported_though_the_first_stops_make_env():
    report = check_env(faults.Everything, steps=12)
    assert summary(report) == {
        ("error", "overflow", "huge", None),
        ("error", "reused-buffer", "state", None),
        ("error", "out-of-bounds", "late", None),
        ("error", "non-finite", "reward", None),
        ("warning", "policy-dtype", "action", None),
    }
    assert report.findings[-1].severity == "warning"


def test_faults_in_the_base_env_and_in_two_transforms_are_all_reported():
    def env():
        return carried(Apply(lambda _, x: x * 100), faults.HalveInPlace(), env=ZOO["nan_obs"])

    assert summary(check_env(env, steps=12)) == {
        ("error", "non-finite", OBS, None),
        ("error", "out-of-bounds", OBS, "Apply"),
        ("error", "action-mutated", "action", "HalveInPlace"),
    }


def test_an_action_changed_in_place_is_an_error_unless_make_env_stands_between():
    assert summary(check_env(faults.ScalesItsAction, steps=8)) == {("error", "action-mutated", "action", None)}
    guarded = check_env(lambda: carried(env=faults.ScalesItsAction), steps=8)
    assert summary(guarded) == {("warning", "action-mutated", "action", None)}


def test_float64_is_an_error_on_mps_and_a_warning_on_cuda():
    def env():
        return Walk(dtype=torch.float64)

    assert summary(check_env(env, steps=8)) == {("error", "float64", OBS, None)}
    assert summary(check_env(env, device="cuda", steps=8)) == {("warning", "float64", OBS, None)}


def test_a_missing_operator_is_named_with_its_line_and_fix():
    (finding,) = check_env(PLANTED["missing-operator"][0], steps=4).findings
    assert finding.location == line("# The missing operator.")
    assert "aten::mode" in finding.found and ".cpu()" in finding.fix and "PYTORCH_ENABLE_MPS_FALLBACK=1" in finding.fix
    assert check_env(lambda: carried(Apply(faults.take_the_mode), device="cuda"), device="cuda", steps=4).findings == []


@SIMULATED_ONLY
def test_an_operator_that_falls_back_is_a_warning(monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    (finding,) = check_env(PLANTED["missing-operator"][0], steps=4).findings
    assert (finding.code, finding.severity) == ("missing-operator", "warning")
    assert finding.location == line("# The missing operator.") and "aten::mode" in finding.found
