"""Gymnasium's own envs and the zoo's: the sound ones get no finding, and the faulty ones exactly theirs."""

import gymnasium
import pytest
from gymnasium.envs.registration import find_highest_version

from tests.zoo import ZOO
from torchrl_devicekit import check_env

# The latest version of each. Earlier ones have the same kinds of space.
GYMNASIUMS_IDS = sorted(
    name
    for name, spec in gymnasium.registry.items()
    if str(spec.entry_point).startswith("gymnasium.")
    and spec.version == find_highest_version(spec.namespace, spec.name)
)

FAULTY = {
    "f16_obs_action": {("warning", "policy-dtype", "action"), ("warning", "policy-dtype", "observation")},
    "int8_action_3200": {("warning", "policy-dtype", "action")},
    "uint8_action": {("warning", "policy-dtype", "action")},
    "timestamp_obs": {("error", "precision-loss", "observation")},
    "huge_obs_1e39": {("error", "overflow", "observation")},
    "nan_obs": {("error", "non-finite", "observation")},
    "dict_obs_reserved_keys": {("error", "refused", "reward")},
    "says_f32_gives_f64": {("warning", "dtype-mismatch", "observation")},
    "says_f64_gives_f32": {("warning", "dtype-mismatch", "observation")},
    "says_uint8_gives_float": {("error", "dtype-mismatch", "observation")},
    "python_int_obs": {("warning", "shape-mismatch", "observation")},
    "reused_buffer_f32": {("error", "reused-buffer", "observation")},
    "reused_buffer_f64": {("error", "reused-buffer", "observation")},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", GYMNASIUMS_IDS)
def test_a_registered_env_is_sound(name):
    try:
        gymnasium.make(name).close()
    except (ImportError, gymnasium.error.DependencyNotInstalled) as error:
        pytest.skip(f"Gymnasium cannot make it: {error}")
    report = check_env(name, steps=4)
    assert report.findings == [], str(report)


@pytest.mark.parametrize("name", ZOO)
def test_a_zoo_env_gets_its_findings_and_no_others(name):
    report, expected = check_env(ZOO[name], steps=6), FAULTY.get(name, set())
    assert {(f.severity, f.code, f.key) for f in report.findings} == expected, str(report)
    assert report.ok == all(severity == "warning" for severity, _, _ in expected)
