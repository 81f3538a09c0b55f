"""What ``check_env`` takes, what it returns, and what it leaves behind."""

import json
import random

import gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import StepCounter

from tests.check import faults
from tests.check.faults import Apply, Walk, carried, stack, summary
from tests.zoo import ZOO, ZooEnv
from torchrl_devicekit import DeviceKitError, check_env, testing
from torchrl_devicekit.processes.fork_server import register_start_method


def network():
    return nn.Sequential(nn.Linear(3, 2), nn.Tanh())


def actor():
    return TensorDictModule(network(), ["observation"], ["action"])


def global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
        (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        (torch.backends.mps.is_available(), torch.Tensor.to, torch.tensor, testing.active()),
    )


def meddling(then):
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("mps")
    torch.set_grad_enabled(False)
    return then()


@pytest.mark.parametrize("env", [Walk, lambda: meddling(ZooEnv), lambda: meddling(lambda: 1 / 0)])
def test_global_state_is_left_as_found(env):
    before = global_state()
    check_env(env, steps=6)
    assert global_state() == before


def test_the_report_does_not_depend_on_the_callers_seed():
    reports = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        reports.append(check_env(faults.ScalesItsAction, steps=6))
    assert reports[0] == reports[1]


def test_the_report_says_which_device_it_used():
    report = check_env(ZooEnv, device="cpu", steps=6)
    assert (report.device, report.simulated) == ("cpu", False)
    assert str(report).splitlines()[-1].startswith("OK on real cpu: 0 errors, 0 warnings")
    assert check_env(ZooEnv, steps=6).simulated != testing.is_present("mps")


def test_a_finding_reads_in_full_and_survives_json():
    report = check_env(lambda: carried(faults.LateMask()), steps=20)
    (finding,) = report.findings
    text = " ".join(str(report).split())
    assert "error [wrong-device] 'mask' in LateMask (at step 16)" in text
    assert all(part in text for part in (finding.found, finding.expected, finding.fix, "faults.py:", "FAILED"))
    assert not report
    assert json.loads(json.dumps(report.to_dict()))["findings"] == [vars(finding)]


@pytest.mark.parametrize("device", ["mps", "cuda"])
def test_it_runs_inside_a_simulation_of_either_kind(simulation, device):
    if device == simulation.kind or testing.is_present(device):
        assert check_env(carried(device=device), device=device, steps=6).findings == []
    else:
        with pytest.raises(DeviceKitError, match=simulation.kind):
            check_env(ZooEnv, device=device, steps=6)
    assert testing.active() is simulation


def test_a_torchrl_env_that_is_built_already_is_not_moved_or_stepped():
    env = stack(Walk(), StepCounter())
    assert check_env(env, steps=6).findings == []
    assert (env.device.type, env.base_env.t.item()) == ("cpu", 0)


def test_a_gymnasium_env_is_left_without_listeners():
    env = ZooEnv()
    assert check_env(env, steps=6).findings == []
    assert not {"step", "reset"} & set(vars(env))


def test_an_episode_that_does_not_end_is_noted():
    (note,) = check_env("Pendulum-v1", steps=2).notes
    assert note.startswith("No episode ended in 10 steps")


def test_a_fault_in_a_worker_is_found_at_its_line():
    context = register_start_method()  # Quicker than spawning.
    report = check_env(lambda: gymnasium.vector.AsyncVectorEnv([ZOO["reused_buffer_f32"]], context=context), steps=6)
    assert [(finding.code, finding.key) for finding in report.findings] == [("reused-buffer", "observation")]
    assert "zoo.py:" in report.findings[0].location


class Unprintable(Exception):
    def __str__(self):
        return self.missing


@pytest.mark.parametrize("error", [ValueError("planted"), SystemExit(3), AssertionError(), Unprintable()])
@pytest.mark.parametrize("when", ["building", "stepping"])
def test_any_exception_is_a_finding(error, when):
    def fail(*_):
        raise error

    (finding,) = check_env((lambda: fail()) if when == "building" else lambda: carried(Apply(fail)), steps=6).findings
    assert finding.code == "crash"
    assert finding.found.startswith(type(error).__name__)
    assert finding.location == f"{__file__}:{fail.__code__.co_firstlineno + 1}"


def test_an_interrupt_is_not_a_finding_and_torch_is_restored():
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check_env(lambda: carried(Apply(interrupt)))
    assert testing.active() is None


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        ("Pendulm-v1", {}, "Pendulum"),
        (3, {}, "expected"),
        (lambda: None, {}, "returned None"),
        (lambda size: None, {}, "needs the arguments"),
        (ZooEnv, {"steps": 0}, "steps"),
        (ZooEnv, {"device": "tpu"}, "cannot be checked"),
        (ZooEnv, {"policy": "ppo"}, "policy is 'ppo'"),
        (ZooEnv, {"policy": lambda: "ppo"}, "returned 'ppo'"),
        (ZooEnv, {"policy": lambda: None}, "returned None"),
    ],
)
def test_a_bad_call_raises(env, options, words):
    with pytest.raises(DeviceKitError, match=words):
        check_env(env, **options)


@pytest.mark.parametrize(
    "policy",
    [
        lambda: actor().to("mps"),
        lambda: network().to("mps"),
        lambda observation: observation[:2].tanh(),
        lambda tensordict: tensordict.set("action", tensordict["observation"][:2].tanh()),
        lambda td: td.set("action", td["observation"][:2].tanh()),
    ],
)
def test_a_sound_policy_has_no_findings(policy):
    report = check_env(ZooEnv, policy=policy, steps=6)
    assert report.findings == [], str(report)


def test_a_module_that_could_not_be_placed_is_checked_as_a_copy():
    policy = actor()
    report = check_env(ZooEnv, policy=policy, steps=6)
    assert [finding.code for finding in report.findings] == ["policy-device"]
    assert report.ok == report.simulated
    assert all(parameter.is_cpu for parameter in policy.parameters())


def test_a_policys_unregistered_tensor_is_named_and_the_env_is_still_checked():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.full((2,), 0.5)

        def forward(self, observation):
            return observation[:2] * self.scale

    assert summary(check_env(ZOO["nan_obs"], policy=Scaled, steps=6)) == {
        ("error", "policy-device", "scale", None),
        ("error", "non-finite", "observation", None),
    }


def test_a_float_policy_that_is_given_bytes_is_reported():
    report = check_env(lambda: ZooEnv(faults.box(np.uint8, 0, 255)), policy=lambda: actor().to("mps"), steps=6)
    assert [finding.code for finding in report.findings] == ["policy-dtype"]


def test_a_policy_whose_action_stops_the_env_is_blamed_at_its_own_line():
    def policy():
        return nn.Linear(3, 5).to("mps")

    report = check_env(lambda: carried(Apply(lambda self, x: x * 9 if self.calls > 3 else x)), policy=policy, steps=6)
    assert [finding.code for finding in report.findings] == ["illegal-action", "out-of-bounds"]
    assert report.findings[0].location == f"{__file__}:{policy.__code__.co_firstlineno}"


@pytest.mark.parametrize("method", ["reset", "step"])
def test_an_env_of_the_old_gym_api_gets_one_finding_at_that_method(method):
    def old(self, *args, **kwargs):
        return getattr(ZooEnv, method)(self, *args, **kwargs)[:-1]

    (finding,) = check_env(type("Old", (ZooEnv,), {method: old}), steps=6).findings
    assert (finding.code, finding.location) == ("refused", f"{__file__}:{old.__code__.co_firstlineno}")
    assert "info)" in finding.expected
