"""``from_pixels`` gives the frames of TorchRL's GymEnv."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from torchrl.envs import GymEnv, ToTensorImage

import torchrl_devicekit as dk
from tests import zoo


class Drawn(zoo.ZooEnv):
    """Each pixel of a frame is the time."""

    metadata = {"render_modes": ["rgb_array", "depth_array", "ansi"], "render_fps": 1}  # noqa: RUF012

    def __init__(self, obs=None, render_mode="rgb_array"):
        super().__init__(obs)
        self.render_mode, self.drawn = render_mode, 0

    def render(self):
        self.drawn += 1
        frames = {"rgb_array": np.full((4, 5, 3), self.t, np.uint8), "depth_array": np.full((4, 5), self.t - 0.5)}
        return frames.get(self.render_mode, "text")


@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize("only", [{}, {"pixels_only": False}], ids=str)
def test_frames_and_keys_are_the_stock_ones(only, num_envs):
    env = dk.make_env("CartPole-v1", device="cpu", from_pixels=True, seed=0, num_envs=num_envs, **only)
    data = env.rollout(3).reshape(-1, 3)
    for seed, row in enumerate(data):
        stock = GymEnv("CartPole-v1", from_pixels=True, **only)
        assert set(env.observation_spec.keys()) == set(stock.observation_spec.keys())
        assert torch.equal(row[0]["pixels"], stock.reset(seed=seed)["pixels"])
        for step in row:
            expected = stock.step(step.select("action"))["next"]
            for key in stock.observation_keys:
                torch.testing.assert_close(step["next", key], expected[key], rtol=0, atol=0)


def test_frames_reach_the_device_as_bytes(accelerator):
    pixels = dk.make_env(EnvSpec("Drawn-v0", Drawn), device=accelerator, from_pixels=True).rollout(3)["pixels"]
    assert pixels.dtype == torch.uint8 and pixels.device == accelerator
    assert pixels.cpu()[:, 0, 0, 0].tolist() == [0, 1, 2]


def test_a_skipped_frame_is_not_drawn_and_a_dict_keeps_its_keys():
    inner = Drawn(gymnasium.spaces.Dict(pos=zoo.box()))
    env = dk.GymnasiumEnv(inner, from_pixels=True, pixels_only=False, frame_skip=3)
    start, before = env.reset(), inner.drawn
    assert set(env.observation_keys) == {"pos", "pixels"}
    assert (env.rand_step(start)["next", "pixels"] == 3).all() and inner.drawn == before + 1


def test_an_env_that_observes_frames_is_not_rendered():
    frames = zoo.box(np.uint8, 0, 255, (6, 6, 3))
    expected = torch.from_numpy(zoo.ZooEnv(frames).reset(seed=0)[0])
    assert torch.equal(dk.GymnasiumEnv(zoo.ZooEnv(frames), from_pixels=True, seed=0).reset()["pixels"], expected)
    named = zoo.ZooEnv(gymnasium.spaces.Dict(pixels=frames, pos=zoo.box()))
    assert dk.GymnasiumEnv(named, from_pixels=True).gym_env is named


def test_another_render_mode_may_be_chosen():
    env = dk.GymnasiumEnv(EnvSpec("Drawn-v0", Drawn), from_pixels=True, render_mode="depth_array")
    assert (env.reset()["pixels"] == -0.5).all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_renders_its_own_env(duplicate):
    twin = duplicate(dk.GymnasiumEnv(Drawn, from_pixels=True))
    assert (twin.rand_step(twin.reset())["next", "pixels"] == 1).all()


def takes_it(from_pixels=False):
    env = Drawn(render_mode=None)
    env.given = from_pixels
    return env


@pytest.mark.parametrize("constructor", [takes_it, lambda **kwargs: takes_it(**kwargs)], ids=["named", "forwarded"])
@pytest.mark.parametrize("value", [True, "depth"])
def test_a_constructor_that_takes_the_keyword_is_only_given_it(constructor, value):
    env = dk.GymnasiumEnv(EnvSpec("Own-v0", constructor), from_pixels=value, pixels_only=True)
    assert env.given == value and env.observation_keys == ["observation"]


def test_from_pixels_false_changes_nothing():
    env = dk.GymnasiumEnv("CartPole-v1", from_pixels=False, pixels_only=True)
    assert env.observation_keys == ["observation"] and env.render_mode is None


@pytest.mark.parametrize(
    ("make", "value", "message"),
    [
        (zoo.ZooEnv, True, "render_mode is None.*rgb_array"),
        (lambda: Drawn(render_mode="ansi"), True, "'ansi' and gives 'text'"),
        (lambda: gymnasium.vector.SyncVectorEnv([Drawn]), True, "VectorEnv.*num_envs"),
        ("CartPole-v1", "no", "from_pixels is 'no'"),
    ],
)
def test_what_cannot_give_frames_is_refused(make, value, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.GymnasiumEnv(make, from_pixels=value)


@pytest.mark.parametrize("options", [{"from_pixels": True}, {}], ids=str)
def test_to_tensor_image_makes_floats_of_them_on_the_device(options, accelerator):
    key = "pixels" if options else "observation"
    bytes_, floats = (
        dk.make_env(zoo.ZooEnv(zoo.box(np.uint8, 0, 255, (6, 5, 3))), device=accelerator, seed=0, **options)
        for _ in range(2)
    )
    found = floats.append_transform(ToTensorImage(in_keys=[key])).rollout(3)[key]
    assert found.device == accelerator
    torch.testing.assert_close(found.cpu(), bytes_.rollout(3)[key].cpu().movedim(-1, -3) / 255)
