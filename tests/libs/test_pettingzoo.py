"""PettingZoo envs give a plain loop's data, under the stock wrapper's keys."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs import RewardSum, check_env_specs

import torchrl_devicekit as dk
from tests.libs.games import Doors, Paid, Party, assert_replays, pettingzoo, stock
from tests.runs import assert_on, assert_same, collect, counting_policy, roll

pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
make_env = partial(dk.make_env, device="cpu", categorical_action_encoding=True)
COMING_AND_GOING = {"a_0": (0, 7), "a_1": (0, 3), "a_2": (2, 5), "b": (0, 6)}


def mpe(name, **options):
    return pytest.importorskip(f"mpe2.{name}").parallel_env(max_cycles=5, **options)


def classic(name):
    return pytest.importorskip(f"pettingzoo.classic.{name}").env()


def tag():
    return mpe("simple_tag_v4", continuous_actions=True)


def batches(env, policy=None, steps=18):
    collector = dk.make_collector(env, policy, frames_per_batch=steps // 2 * env.batch_size.numel())
    return torch.cat([batch.clone() for _, batch in zip(range(2), collector, strict=False)], -1)


@pytest.mark.one_device
@pytest.mark.parametrize("run", [roll, collect, batches])
@pytest.mark.parametrize(
    ("game", "num_envs"), [(tag, None), (partial(Paid, COMING_AND_GOING, cut=["b"], jitter=3), 3)], ids=["mpe", "party"]
)
def test_a_parallel_env_gives_a_plain_loop_s_data(accelerator, game, num_envs, run):
    env = make_env(game, device=accelerator, num_envs=num_envs, seed=4)
    data = run(env)
    assert_on(data, accelerator)
    assert data["next", "done"].any()
    for index, rows in enumerate(data.unbind(0) if num_envs else [data]):
        assert_replays(game(), rows, env.group_map, 4 + index)
    check_env_specs(env)


@pytest.mark.parametrize("categorical", [False, True])
@pytest.mark.parametrize(
    "game",
    [
        Paid,
        partial(Paid, cut=["a_0"]),
        Doors,
        partial(Doors, "info"),
        partial(mpe, "simple_speaker_listener_v4"),
        partial(classic, "tictactoe_v3"),
        partial(classic, "rps_v2"),
    ],
    ids=["leaving", "truncated", "mask", "info_mask", "mpe", "tictactoe", "rps"],
)
def test_keys_shapes_and_episode_ends_are_the_stock_wrapper_s(game, categorical):
    theirs = stock(game(), categorical_actions=categorical)
    expected = theirs.rollout(40, tensordict=theirs.reset(seed=1), auto_reset=False)
    actions = iter(expected.select(*theirs.action_keys))
    env = make_env(game(), seed=1, categorical_action_encoding=categorical)
    found = env.rollout(40, lambda tensordict: tensordict.update(next(actions)))
    assert env.group_map == theirs.group_map
    assert_same(found, expected.apply(lambda value: value.float() if value.is_floating_point() else value))


@pytest.mark.parametrize("stays", [None, {"a_0": (0, 7), "a_1": (0, 1), "b": (0, 5)}])
@pytest.mark.parametrize("wrap", [False, True])
def test_frame_skip_goes_on_for_the_agents_that_remain(wrap, stays):
    env = dk.make_env(stock(Paid(stays)), device="cpu", frame_skip=2) if wrap else make_env(Paid(stays), frame_skip=2)
    data = env.rollout(12, tensordict=env.reset(seed=0), auto_reset=False, break_when_any_done=False)
    assert_replays(Paid(stays), data, env.group_map, 0, frame_skip=2)


@pytest.mark.one_device
@pytest.mark.parametrize("num_envs", [None, 2])
@pytest.mark.parametrize("wrap", [False, True])
def test_the_normaliser_counts_no_padding(accelerator, wrap, num_envs):
    make = (lambda: stock(Party(jitter=2))) if wrap else partial(Party, jitter=2)
    env = dk.make_env(make, device=accelerator, num_envs=num_envs, normalize_obs=True, seed=0)
    data = roll(env, steps=150).cpu()[..., 50:]
    present = data["a", "observation"][..., 1, 0][data["a", "mask"][..., 1]]
    assert len(present) < data.numel() / 2
    assert abs(present.mean()) < 0.5
    assert 0.5 < present.std() < 1.5


def test_it_steps_without_an_adapter():
    assert make_env(Party, num_envs=2, normalize_obs=True).lean is not None


def test_frame_skip_stops_where_an_agent_joins():
    env = make_env(Paid(COMING_AND_GOING), frame_skip=3, seed=0)
    data = roll(env)
    assert data["next", "a", "info", "cost"][:3, 0].tolist() == [1, 2.5, 3.5]
    assert_replays(Paid(COMING_AND_GOING), data, env.group_map, 0, frame_skip=3)


@pytest.mark.one_device
@pytest.mark.parametrize("num_envs", [None, 2])
def test_max_steps_and_transforms_on_both_sides(accelerator, num_envs):
    env = make_env(Party, device=accelerator, num_envs=num_envs, max_steps=4)
    data = batches(env.append_transform(RewardSum(reset_keys=["_reset"])), steps=8).cpu().reshape(-1)
    assert data["next", "truncated"].flatten().tolist() == [False, False, False, True] * 2 * (num_envs or 1)
    assert data["next", "a", "episode_reward"][3::4].flatten().tolist() == [4, 3] * 2 * (num_envs or 1)
    assert data["next", "a", "done"][3::4].all()


def test_an_episode_that_ends_in_two_ways_at_once_is_truncated():
    last = make_env(Party({"a_0": (0, 2), "a_1": (0, 2)}, cut=["a_1"])).rollout(5)[-1]["next"]
    assert [last[flag].item() for flag in ("done", "terminated", "truncated")] == [True, False, True]


def test_a_turn_based_env_goes_on_after_an_agent_has_left():
    def game():
        return pettingzoo.utils.parallel_to_aec(Paid({"a_0": (0, 4), "a_1": (0, 2), "a_2": (0, 3)}))

    data, raw = make_env(game(), seed=0).rollout(50), game()
    raw.reset(seed=0)
    steps, earned = iter(data), dict.fromkeys(raw.agents, 0.0)
    for agent in raw.agent_iter():
        observation, reward, terminated, truncated, _ = raw.last()
        earned[agent] += reward
        if terminated or truncated:
            raw.step(None)
            continue
        step = next(steps)
        assert [name for name in earned if step[name, "mask"].item()] == [agent]
        assert step[agent, "observation"].item() == np.float32(observation).item()
        raw.step(step[agent, "action"].item())
    assert len(data) == 9
    assert data["next", "terminated"][-1].item()
    assert {agent: data["next", agent, "reward"].sum().item() for agent in earned} == earned


def test_agents_that_cannot_stack_are_groups_of_their_own():
    class Unequal(Party):
        def action_space(self, agent):
            return spaces.Discrete(int(agent[-1]) + 2) if agent < "b" else spaces.Box(0, int(agent[-1]) + 1, (1,))

    env = make_env(Unequal(dict.fromkeys(["a_0", "a_1", "b_0", "b_1"], (0, 5))))
    assert env.group_map == {"a_0": ["a_0"], "a_1": ["a_1"], "b": ["b_0", "b_1"]}
    assert env.full_action_spec["b", "action"].space.high.tolist() == [[1], [2]]
    check_env_specs(env)


@pytest.mark.parametrize("categorical", [False, True])
def test_each_agent_gets_an_action_of_its_space(categorical):
    space = spaces.Dict(move=spaces.Box(-2, 2, (2,), np.int8), say=spaces.MultiDiscrete([2, 3]))

    class Rich(Party):
        def action_space(self, agent):
            return space

    raw = Rich({0: (0, 9), 1: (0, 2)})
    make_env(raw, categorical_action_encoding=categorical).rollout(4)
    assert list(raw.actions) == [0]
    assert raw.actions[0] in space


def test_info_holds_the_first_reset_s_numbers_and_what_info_keys_names():
    class Chatty(Party):
        def info(self, agent):
            return {**super().info(agent), "name": agent, "other": object()} | ({"late": 7} if self.time > 1 else {})

    info = make_env(Chatty(), info_keys={"late": -1, "name": ""}).rollout(3)["next", "a", "info"]
    assert set(info.keys()) == {"cost", "late", "name"}
    assert info["cost"][:, 0].tolist() == [0.5, 1, 1.5]
    assert info["late"][:, 0].tolist() == [-1, 7, 7]
    assert info.get("name").tolist()[0] == ["a_0", "a_1"]


def test_a_partial_step_leaves_the_other_envs_alone():
    env = make_env(Party, num_envs=2, seed=0)
    start = env.rand_action(env.reset()).set("_step", torch.tensor([True, False]))
    after = env.step(start.clone())["next", "a"]
    assert env.get_attr("time") == (1, 0)
    assert after["reward"].flatten().tolist() == [1, 1, 0, 0]
    assert torch.equal(after["observation"][1], start["a", "observation"][1])


def test_processes_give_the_serial_data_and_take_a_curriculum():
    runs = []
    for parallel in (False, 2):
        env = make_env(partial(Paid, jitter=3), num_envs=3, parallel=parallel, seed=0)
        try:
            env.call("set_level", 3)
            assert env.get_attr("level") == (3, 3, 3)
            env.set_attr("level", [1, 2, 4])
            with pytest.raises(dk.DeviceKitError, match="Paid has no attribute 'levle'"):
                env.get_attr("levle")
            runs.append(roll(env, counting_policy(env)))
        finally:
            env.close()
    assert runs[0]["next", "a", "reward"][:, 0, 0, 0].floor().tolist() == [1, 2, 4]
    assert_same(*runs)


@pytest.mark.one_device
def test_a_worker_collects_each_env_with_its_own_seed(accelerator):
    build = partial(make_env, Paid, device=accelerator, num_envs=2, seed=3)
    collector = dk.make_collector(build, None, frames_per_batch=24, workers=1)
    try:
        data = next(iter(collector))
    finally:
        collector.shutdown()
    assert_on(data, accelerator)
    for index, rows in enumerate(data.reshape(2, -1)):
        assert_replays(Paid(), rows, {"a": ["a_0", "a_1"]}, 3 + index)


@pytest.mark.parametrize("num_envs", [None, 2])
def test_a_batch_s_crossings_do_not_grow_with_it(mps, num_envs):
    env = make_env(Doors, device="mps", num_envs=num_envs, max_steps=5, normalize_obs=True)
    counts = []
    for frames in (40, 80):
        collector = iter(dk.make_collector(env, None, frames_per_batch=frames))
        next(collector)
        mps.reset_counts()
        assert (next(collector)["next", "a", "reward"].cpu() >= 0).all()
        counts.append((mps.counts.uploads, mps.counts.downloads))
    assert counts[0] == counts[1]


def test_set_attr_reaches_the_env_inside_its_wrappers():
    raw = tag()
    env = make_env(raw)
    env.set_attr("max_cycles", 2)
    assert len(env.rollout(9)) == raw.unwrapped.max_cycles == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_its_own_way(duplicate):
    env = make_env(Paid, num_envs=2, seed=0)
    assert_same(roll(duplicate(env)), roll(env))


def broken(**methods):
    return type("Broken", (Party,), methods)()


@pytest.mark.parametrize(
    ("game", "options", "message"),
    [
        (Party, {"num_envs": 2}, "a callable that returns a new env"),
        (lambda: lambda env=Party(): env, {"num_envs": 2}, "same env twice"),  # noqa: B008
        (lambda: Party, {"parallel": True}, "needs num_envs"),
        (Party, {"from_pixels": True}, "from_pixels applies to Gymnasium envs"),
        (Party, {"max_cycles": 5}, "max_cycles.*spelling"),
        (lambda: Party({"next_0": (0, 2)}), {}, "'next' collides"),
        (lambda: pettingzoo.utils.parallel_to_aec(Party()), {"frame_skip": 2}, "another agent's"),
        (lambda: broken(observe=lambda self, agent: [1, 2]), {}, r"\('a', 'observation'\) has shape \(2,\)"),
        (lambda: broken(reset=lambda self, seed: {}), {}, r"expected \(observations, infos\)"),
        (lambda: broken(step=lambda self, actions: ({},) * 5), {}, "no observation"),
        (lambda: broken(__init__=lambda self: None), {}, "no possible_agents"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_carried_is_named(game, options, message):
    with pytest.raises(dk.DeviceKitError, match=message):
        make_env(game(), **options).rollout(2)


def test_a_wrapped_turn_based_env_cannot_skip_frames_either():
    with pytest.raises(dk.DeviceKitError, match="another agent's"):
        dk.make_env(stock(classic("tictactoe_v3")), device="cpu", frame_skip=2)


def test_a_mask_that_comes_only_with_an_agent_s_turn_is_obeyed():
    class OnTurn(Doors):
        def info(self, agent):
            return super().info(agent) if self.time or agent == "a_0" else {}

    for game in (
        pettingzoo.utils.parallel_to_aec(OnTurn("info", stays={"a_0": (0, 9), "b_0": (0, 9)})),
        OnTurn("info", stays={"a_0": (0, 9), "b_0": (1, 9)}),
    ):
        env = make_env(game, seed=0)
        later, data = list(env.group_map)[1], env.rollout(80, break_when_any_done=False)
        legal = data[later, "action_mask"].gather(-1, data[later, "action"].unsqueeze(-1))
        assert legal.all() and not data[later, "action_mask"].all()


def test_frame_skip_leaves_nothing_of_a_skipped_frame_in_masks_or_in_the_episode_s_end():
    last = make_env(Doors(stays={"a_0": (0, 3), "a_1": (0, 2)}, cut=["a_1"]), frame_skip=3).rollout(2)[-1]["next"]
    assert last["a", "action_mask"].all() and last["a", "truncated"].flatten().tolist() == [False, True]
    assert [last[flag].item() for flag in ("done", "terminated", "truncated")] == [True, True, False]


@pytest.mark.parametrize("named", [False, True])
def test_a_mask_holds_for_a_part_of_a_dict_of_actions(named):
    class Steered(Doors):
        def action_space(self, agent):
            return spaces.Dict(door=spaces.Discrete(3), speed=spaces.Box(-1, 1, (1,)))

        def observation_space(self, agent):
            space = super().observation_space(agent)
            return spaces.Dict({**space, "action_mask": spaces.Dict(door=space["action_mask"])}) if named else space

        def legal(self):
            return {"door": super().legal()} if named else super().legal()

        def bonus(self, action):
            return super().bonus(action["door"])

    assert batches(make_env(Steered, num_envs=2), steps=20)["next", "a", "reward"].min() == 0


def test_a_misspelt_info_key_is_compared_with_the_entries_that_are_carried_unasked():
    env = dk.make_env(Party(), device="cpu", info_keys={"costs": 0.0})
    with pytest.warns(UserWarning, match="Did you mean 'cost'"):
        env.rollout(101, break_when_any_done=False)
