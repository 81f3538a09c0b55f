"""The names, arguments and flags that programs may rely on. A release may add to them, and may change none."""

import inspect
import re
from functools import partial
from pathlib import Path

import pytest
from torchrl.envs import EnvBase, RewardSum, Transform, TransformedEnv

import torchrl_devicekit as dk
from torchrl_devicekit import checkpoint, testing, wrappers
from tutorials import ppo_mps

ROOT = Path(__file__).parents[1]
SIGNATURES = {
    "DeviceCast": "(device, orig_device=None, *, in_keys=None, out_keys=None, in_keys_inv=None, out_keys_inv=None)",
    "DoubleToFloat": "(in_keys=None, out_keys=None, in_keys_inv=None, out_keys_inv=None, *, portable=False)",
    "FloatAction": "(in_keys_inv=None)",
    "GymnasiumEnv": (
        "(env_or_id, *, num_envs=None, parallel=False, info_keys=(), seed=None, frame_skip=1, "
        "categorical_action_encoding=False, reward_dtype=torch.float32, from_pixels=None, pixels_only=None, "
        "**make_kwargs)"
    ),
    "NormalizeObservation": "(in_keys=None, out_keys=None, clip=None)",
    "NormalizeReward": "(gamma=0.99, clip=10.0, epsilon=1e-08, *, in_keys=None, out_keys=None)",
    "Update": "(loss, optimizer, terms=None, max_grad_norm=None, record='auto')",
    "check_env": "(env, *, device='mps', policy=None, steps=200)",
    "detect_device": "()",
    "evaluate": "(env, policy, episodes=10, seed=0, statistics=None, max_steps=None)",
    "make_collector": (
        "(env=None, policy=None, *, frames_per_batch, total_frames=-1, act_on='auto', workers=0, backend='local', "
        "sync=True, resumable=False, create_env_fn=None, **collector_kwargs)"
    ),
    "make_env": (
        "(env, *, device='auto', transforms=(), num_envs=None, parallel=False, max_steps=None, "
        "normalize_obs=False, info_keys=(), seed=None, frame_skip=1, categorical_action_encoding=False, "
        "from_pixels=None, pixels_only=None, **make_kwargs)"
    ),
    "safe_spec": "(spec, device)",
    "spec_from_space": "(space, *, device=None, categorical_action_encoding=False)",
    "supported_dtypes": "(device)",
    "to_device": "(data, device)",
    "testing.simulate": "(kind, *, profile=False)",
    "testing.active": "()",
    "testing.is_present": "(kind)",
    "wrappers.Float32": "(env)",
    "wrappers.PadSequences": "(env, max_length)",
    "checkpoint.save": "(path, state, *, kind, version)",
    "checkpoint.load": "(path, *, kind, version, into=None)",
}


def bare(function):
    # TorchRL's metaclass hides an env's arguments.
    signature = inspect.signature(partial(function.__init__, None) if function is dk.GymnasiumEnv else function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(parameters))


def test_names():
    classes = {"DeviceEnv", "DeviceKitError", "Report"}
    assert set(dk.__all__) == {*(name for name in SIGNATURES if "." not in name), *classes}
    assert issubclass(dk.GymnasiumEnv, EnvBase)
    for transform in (dk.DeviceCast, dk.DoubleToFloat, dk.FloatAction, dk.NormalizeObservation):
        assert issubclass(transform, Transform)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    module, _, attribute = name.rpartition(".")
    assert (
        bare(getattr({"": dk, "testing": testing, "checkpoint": checkpoint, "wrappers": wrappers}[module], attribute))
        == SIGNATURES[name]
    )


def reference():
    """For each section of the page, each name with its signature, if that is given."""
    sections = re.split(r"^## `(.*)`$", (ROOT / "docs/reference.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
    rows = [dict(re.findall(r"^\| `(\w+)(.*?)` \|", text, re.MULTILINE)) for text in sections[2::2]]
    return dict(zip(sections[1::2], rows, strict=True))


def test_the_reference_has_every_name_with_its_signature():
    owners = {module.__name__: module for module in (dk, checkpoint, testing, wrappers)}
    for section, names in reference().items():
        owner = owners.get(section) or getattr(dk, section)
        assert names.keys() == set(getattr(owner, "__all__", names))
        for name, signature in names.items():
            member = getattr(owner, name)
            assert not signature or re.sub(r"\(self(, )?", "(", bare(member)) == signature
    assert reference().keys() >= owners.keys()


def test_the_env_s_attributes(accelerator):
    before, after = RewardSum(), RewardSum(["reward"], ["return"])
    env = dk.make_env("Pendulum-v1", transforms=[before], seed=3).append_transform(after)
    assert type(env) is dk.DeviceEnv and isinstance(env, TransformedEnv)
    assert isinstance(env.cast, dk.DeviceCast) and env.cast.device == accelerator
    host, device = env.sides()
    assert host[0] is before and device == [after]
    assert env.gym_env.spec.id == "Pendulum-v1"
    assert env.last_seed == 3
    env.set_seed(5)
    assert env.last_seed == 5
    assert env.lean is not None
    assert env.append_transform(lambda tensordict: tensordict).lean is None


@pytest.mark.parametrize("act_on", ["cpu", "device"])
def test_the_collector_s_attributes(accelerator, act_on):
    collector = dk.make_collector(dk.make_env("Pendulum-v1"), None, frames_per_batch=8, act_on=act_on)
    assert (collector.act_on, collector.act_on_reason) == (act_on, "as asked")


def test_the_ppo_tutorial_s_flags():
    flags = "--device cpu --total-frames 5 --seed 3 --out a --workers 2 --backend ray --resume b.pt"
    assert ppo_mps.parse(flags.split()) == ppo_mps.Options("cpu", 5, 3, Path("a"), 2, "ray", Path("b.pt"))


@pytest.mark.parametrize("package", ["torchrl", "tensordict", "gymnasium"])
def test_ci_runs_the_oldest_release_that_is_admitted(package):
    admitted = re.search(rf'"{package}>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    tested = re.search(rf"{package}==([\d.]+)", (ROOT / ".ci/oldest.txt").read_text())[1]
    assert tested in (admitted, f"{admitted}.0")
