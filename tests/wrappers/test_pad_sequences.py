"""``PadSequences`` pads and masks, and the normaliser knows its padding."""

import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from gymnasium.utils.env_checker import check_env, data_equivalence
from tensordict.nn import TensorDictSequential
from torchrl.envs import GymWrapper

import torchrl_devicekit as dk
from tests.runs import general
from tests.wrappers.test_float32 import Strict
from torchrl_devicekit.wrappers import Float32, PadSequences

pytestmark = pytest.mark.filterwarnings("ignore:.*WARN")
VALUES = ("entities", "values")


class Crowd(gymnasium.Env):
    """At step ``t`` it sees ``t`` entities, at ``10 + t``, ``11 + t`` and so on."""

    observation_space, action_space = Dict(entities=Sequence(Box(5, 99, (2,), np.float64))), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return {"entities": ()}, {}

    def step(self, action):
        self.time += 1
        return {"entities": tuple(np.full(2, 10.0 + self.time + i) for i in range(self.time))}, 0.0, False, False, {}


def padded():
    return PadSequences(Crowd(), 3)


def test_sequences_are_padded_and_masked(mps):
    seen = dk.make_env(padded()).rollout(3)["next", "entities"].cpu()
    assert seen["mask"].tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert seen["values"][..., 0].tolist() == [[11, 0, 0], [12, 13, 0], [13, 14, 15]]


ITEMS = {
    "box": Box(1, 2, (2,), np.float64),
    "categories": Tuple([Discrete(3, start=4), MultiDiscrete([2, 3], start=[-1, 2]), MultiBinary((2, 2))]),
    "nested": Dict(place=Box(-1, 1, ()), parts=Sequence(Discrete(2))),
}


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("item", ITEMS)
def test_a_padded_observation_given_as_the_action_is_the_env_s_own_sample_again(item, stack):
    space = Dict(count=Discrete(2), things=Sequence(ITEMS[item], stack=stack))
    env = pickle.loads(pickle.dumps(PadSequences(Strict(space, space), 40)))
    if not (stack and item == "nested"):  # Gymnasium's own space does not hold those samples.
        check_env(Float32(env), skip_render_check=True)
    for seed in range(5):
        observation, sample = env.reset(seed=seed)[0], env.unwrapped.seen
        assert observation in env.observation_space
        assert data_equivalence(env._convert_action(observation), sample, exact=True)


def test_a_vector_env_takes_a_batch_of_padded_actions():
    space = Sequence(Discrete(3, start=4))
    vector = gymnasium.vector.SyncVectorEnv([lambda: PadSequences(Strict(space, space), 40)] * 2)
    assert vector.reset(seed=0)[0] in vector.observation_space
    vector.step(action := vector.action_space.sample())
    assert list(vector.envs[1].unwrapped.last) == action["values"][1][action["mask"][1] == 1].tolist()


def test_each_sequence_can_have_its_own_length():
    space = Dict(first=Sequence(Discrete(2)), team=Tuple([Sequence(Sequence(Discrete(2)))]))
    lengths = {"first": 2, ("team", 0): 3, ("team", "0", "values"): 4}
    found = PadSequences(Strict(Discrete(2), space), lengths).observation_space
    assert (found["first"]["mask"].shape, found["team"][0]["values"]["mask"].shape) == ((2,), (3, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dk.make_env(padded()).rollout(4), "'entities' has 4 items, expected at most 3"),
        (lambda: dk.make_env(Crowd()), "'entities'.*PadSequences"),
        (lambda: PadSequences(Crowd(), 0), "max_length is 0"),
        (lambda: PadSequences(Crowd(), {"entities": 1.5}), r"max_length\['entities'\] is 1.5"),
        (lambda: PadSequences(Crowd(), {"entity": 3}), r"expected \['entities'\]"),
        (lambda: PadSequences(Strict(Discrete(2), Sequence(Text(3))), 3), "Text, which cannot be padded"),
    ],
)
def test_what_cannot_be_padded_is_an_error(call, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        call()


@pytest.mark.parametrize(("value", "message"), [(None, "holds None"), ([np.zeros(3)], r"has shape \(3,\)")])
def test_a_value_that_is_no_sample_is_an_error(value, message):
    env = Strict(Discrete(2), Crowd.observation_space)
    env.observation = {"entities": value}
    with pytest.raises(dk.DeviceKitError, match=f"entities.*{message}"):
        PadSequences(env, 3).reset()


SEEN = np.array([11, 12, 13, 13, 14, 15], np.float64)
SOURCES = {
    "one": lambda **options: dk.make_env(Float32(padded()), **options),
    "stepped by TorchRL": lambda **options: general(dk.make_env(padded(), **options)),
    "batch": lambda **options: dk.make_env(padded, num_envs=2, **options),
    "parallel": lambda **options: dk.make_env(padded, num_envs=1, parallel=True, **options),
    "vector": lambda **options: dk.make_env(gymnasium.vector.SyncVectorEnv([padded] * 2), **options),
    "stock batch": lambda **options: dk.make_env(lambda: GymWrapper(padded()), num_envs=2, **options),
}


@pytest.mark.parametrize("source", SOURCES)
def test_the_normalizer_does_not_count_padding_and_leaves_it_zero(mps, source):
    seen = SOURCES[source](transforms=[normalizer := dk.NormalizeObservation()]).rollout(3)["next", "entities"].cpu()
    assert not seen["values"][seen["mask"] == 0].any()
    assert normalizer.mean(VALUES).tolist() == pytest.approx([SEEN.mean()] * 2)
    last = seen["values"][..., -1, :, 0].reshape(-1, 3)[0]
    np.testing.assert_allclose(last, (SEEN[3:] - SEEN.mean()) / SEEN.std(), atol=1e-6)


def test_the_normalizer_knows_the_padding_of_stacked_frames():
    env = gymnasium.wrappers.FrameStackObservation(padded(), 2)
    seen = dk.make_env(env, transforms=[normalizer := dk.NormalizeObservation()]).rollout(3)["next", "entities"]
    assert seen["mask"][-1].tolist() == [[1, 1, 0], [1, 1, 1]] and not seen["values"][seen["mask"] == 0].any()
    assert normalizer.mean(VALUES).tolist() == pytest.approx([np.mean([*SEEN, *SEEN[:3]])] * 2)


def test_padding_stays_zero_in_stored_data_after_loading_and_in_an_export(mps):
    dk.make_env(padded(), transforms=[normalizer := dk.NormalizeObservation()]).rollout(3)
    (loaded := dk.NormalizeObservation()).load_state_dict(normalizer.state_dict())
    raw = dk.make_env(padded(), device="cpu").rollout(3)
    expected = torch.where(raw[VALUES] > 0, (raw[VALUES] - SEEN.mean()) / SEEN.std(), 0)
    exported = TensorDictSequential(normalizer.to_observation_norm())
    for frozen, device in ((normalizer.clone().eval(), "mps"), (loaded.eval(), "cpu"), (exported, "cpu")):
        data = frozen(raw.clone().to(device)).cpu()
        torch.testing.assert_close(data[VALUES], expected)
        assert not data["next"][VALUES][0, 1:].any()


def test_a_user_s_own_values_and_mask_are_normalised_as_any_other_entries():
    own = Dict(entities=Dict(padded().observation_space["entities"].spaces))
    env = gymnasium.wrappers.TransformObservation(padded(), lambda seen: seen, own)
    dk.make_env(env, transforms=[normalizer := dk.NormalizeObservation()]).rollout(3)
    assert normalizer.mean(VALUES)[:, 0].tolist() == pytest.approx([36 / 4, 27 / 4, 15 / 4])
