"""The private names of torch, TensorDict and TorchRL that the package reads. Those not here fail any step."""

import inspect
import re

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential, TensorDictModule
from torchrl import envs
from torchrl.data import Choice, Unbounded
from torchrl.envs import Compose, Transform, TransformedEnv
from torchrl.modules import SafeModule

from torchrl_devicekit import GymnasiumEnv
from torchrl_devicekit.compat import call_stack, tensordict_compat, torch_compat, torchrl_compat


def test_a_default_device_shows_on_the_function_mode_stack():
    assert not torch_compat.default_device_may_be_set()
    with torch.device("meta"):
        assert torch_compat.default_device_may_be_set()
    torch.set_default_device("meta")
    try:
        assert torch_compat.default_device_may_be_set()
    finally:
        torch.set_default_device(None)


def test_the_version_grows_with_a_change_through_a_view():
    tensor = torch.zeros(2)
    before = torch_compat.get_version(tensor)
    tensor[1:].add_(1)
    assert torch_compat.get_version(tensor) > before
    with torch.inference_mode():
        assert torch_compat.get_version(torch.zeros(2)) is None


@pytest.mark.parametrize("arguments", [("meta",), (torch.float16,), ("meta", torch.float16)])
def test_to_s_arguments_are_parsed_as_a_tensor_parses_them(arguments):
    device, dtype = torch_compat.parse_to(*arguments)
    moved = torch.zeros(1).to(*arguments)
    assert (device or torch.device("cpu"), dtype or torch.float32) == (moved.device, moved.dtype)


def test_operations_are_counted_without_a_hook_on_all_modules():
    with torch_compat.count_flops() as counter:
        assert not torch_compat.has_global_hooks()
        torch.nn.Linear(3, 5)(torch.ones(7, 3))
    assert counter.get_total_flops() == 2 * 3 * 5 * 7


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_the_work_of_fused_kernels_is_counted():
    def count(call, *inputs, **options):
        with torch.no_grad(), torch_compat.count_flops() as counter:
            call(*inputs, **options)
        return counter.get_total_flops() // 2

    x = torch.ones(3, 5, 8)  # Three sequences of five tokens.
    attention, projections, hidden = 3 * 2 * 5 * 5 * 8, 15 * 4 * 8 * 8, 15 * 2 * 8 * 16
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    assert count(torch.nn.LSTM(8, 6), x) == 15 * 4 * 6 * (8 + 6)
    assert count(torch.nn.functional.scaled_dot_product_attention, x[None], x[None], x[None]) == attention
    assert count(layer.self_attn, x, x, x) == attention + projections
    assert count(layer, x) == attention + projections + hidden
    unmasked = torch.zeros(3, 5, dtype=torch.bool)  # With a mask, the encoder makes a nested tensor.
    assert count(torch.nn.TransformerEncoder(layer, 2).eval(), x, src_key_padding_mask=unmasked) == 2 * count(layer, x)


def test_an_unchecked_tensordict_is_like_a_checked_one():
    value, device = torch.zeros(2), torch.device("cpu")
    made = tensordict_compat.make_unchecked({"a": value}, torch.Size([2]), device, ["time"])
    assert (made["a"] is value, made.batch_size, made.device, made.names) == (True, (2,), device, ["time"])
    assert made.set("b", torch.ones(2)).clone()[1]["b"] == 1


def test_entries_are_live():
    tensordict = TensorDict()
    tensordict_compat.get_entries(tensordict)["a"] = torch.ones(())
    assert tensordict["a"] == 1


def test_a_declared_device_is_reported():
    tensordict = TensorDict(a=torch.ones(()))
    tensordict_compat.declare_device(tensordict, torch.device("cpu"))
    assert tensordict.device == torch.device("cpu")


def test_the_choices_of_a_choice():
    assert torchrl_compat.get_choices(Choice([Unbounded(2), Unbounded(2)])) == [Unbounded(2)] * 2


def test_the_holder_is_the_compose_and_then_the_env():
    inner = Transform()
    assert torchrl_compat.get_holder(inner) is None
    env = TransformedEnv(GymnasiumEnv("Pendulum-v1"), Compose(inner))
    assert torchrl_compat.get_holder(inner) is env.transform
    assert torchrl_compat.get_holder(env.transform) is env


def test_torchrl_s_eval_on_attaching_is_told_from_the_user_s():
    calls = []

    class Probe(Transform):
        def train(self, mode=True):
            calls.append(call_stack.is_being_attached())
            return self

    env = TransformedEnv(GymnasiumEnv("Pendulum-v1"), Compose(Probe()))
    env.append_transform(Probe()).insert_transform(0, Probe())
    assert len(calls) >= 3 and all(calls)
    calls.clear()
    env.eval()
    env.train(False)
    env.transform.eval()
    assert calls == [False] * 9


def test_a_plain_module_becomes_a_policy():
    env, network = GymnasiumEnv("Pendulum-v1"), torch.nn.Linear(3, 1)
    acted = torchrl_compat.as_policy(network, env, trusted=False)(env.reset())
    assert torch.equal(acted["action"], network(acted["observation"]))


def test_advance_runs_the_hooks_that_a_stock_rollout_runs():
    class Marker(Transform):
        def _post_step_mdp_hooks(self, stored, following):
            return stored.set("marked", torch.ones(())), following

    env = TransformedEnv(GymnasiumEnv("Pendulum-v1"), Marker())
    stored, following = torchrl_compat.run_step_mdp(env, env.rand_step(env.reset()))
    assert "marked" in stored and "marked" in env.rollout(2)
    assert torch.equal(following["observation"], stored["next", "observation"])


def test_caches_go_by_the_names_that_we_skip():
    env = TransformedEnv(GymnasiumEnv("Pendulum-v1"), transform := Transform())
    parent, spec, locked = transform.parent, env.action_spec, TensorDict(a=torch.ones(())).lock_()
    env.base_env.done_keys, spec.is_in(spec.rand()), locked.flatten_keys()
    assert [name for name, value in vars(transform).items() if value is parent] == [torchrl_compat.ENV_CACHES[0]]
    assert vars(env.base_env)[torchrl_compat.ENV_CACHES[1]] and vars(locked)[torchrl_compat.DATA_CACHES[0]]
    assert {name for name, value in vars(spec).items() if isinstance(value, dict)} <= set(torchrl_compat.DATA_CACHES)


def test_the_names_under_which_stock_transforms_remember():
    stacked, pooled = envs.CatFrames(2, -1, in_keys=[("a", "b")]), envs.TimeMaxPool([("a", "b")])
    for transform in (stacked, pooled):
        assert torchrl_compat.get_frame_buffer_names(transform) == {next(transform.named_buffers())[0]: ("a", "b")}
    for transform in (envs.RandomTruncationTransform(1, 2), envs.TrajCounter()):
        assert {*torchrl_compat.list_memory_attributes(transform)} <= vars(transform).keys()
    (name,) = torchrl_compat.list_memory_attributes(envs.AutoResetTransform())
    assert name in inspect.getsource(envs.AutoResetTransform)


def test_the_input_spec_can_outlast_the_other_caches():
    env = TransformedEnv(GymnasiumEnv("Pendulum-v1"), Transform())
    actions, observations = env.full_action_spec, env.observation_spec
    torchrl_compat.empty_cache_but_input_spec(env)
    assert env.full_action_spec is actions and env.observation_spec is not observations


def test_what_vmap_leaves_behind_is_known():
    kept = []
    torch.vmap(lambda x: kept.append(x) or x)(whole := torch.ones(2))
    assert torch_compat.is_vmapped(kept[0]) and not torch_compat.is_vmapped(whole)


def test_a_module_s_tables_and_compiled_forms():
    module = torch.nn.Sequential(torch.nn.BatchNorm1d(1))
    module.register_forward_pre_hook(print), module.register_forward_hook(repr)
    assert [list(table.values()) for table in torch_compat.get_forward_hooks(module)] == [[print], [repr]]
    assert [len(vars(module[0])[name]) for name in torch_compat.REGISTERED_DICTS] == [2, 3, 0]
    assert not torch_compat.is_scripted_or_compiled(module)
    assert torch_compat.is_scripted_or_compiled(torch.compile(module, backend="eager"))
    module.compile(backend="eager")
    assert torch_compat.is_scripted_or_compiled(module)


@pytest.mark.parametrize("register", [name for name in dir(torch.nn.Module) if re.match("register_f.*_hook", name)])
def test_every_kind_of_hook_is_seen(register):
    module = torch.nn.Identity()
    assert torch_compat.only_calls_forward(module)
    getattr(module, register)(lambda *arguments: None)
    assert not torch_compat.only_calls_forward(module)
    assert any(vars(module)[name] for name in torch_compat.HOOK_DICTS)


def test_the_hook_of_safe_is_told_from_others():
    module = SafeModule(torch.nn.Identity(), ["a"], ["a"], spec=Unbounded(1), safe=True)
    assert torchrl_compat.only_projects(module)
    module.register_forward_hook(lambda *arguments: None)
    assert not torchrl_compat.only_projects(module)


def test_a_transform_has_no_hook_that_we_do_not_know():
    composed = {name for name in vars(Compose) if re.match("_(step|call|inv|reset|post|pre)", name)}
    hooks = {"_step", "_call", "_inv_call", "_reset", "_reset_env_preprocess", "_post_step_mdp_hooks"}
    assert composed - {"_reset_on_native_autoreset", "_inv_drops_key"} == hooks
    assert not any(torchrl_compat.get_hooks(Transform()))
    for name in hooks:
        transform = Transform()
        before = torchrl_compat.list_hook_settings(transform)
        setattr(transform, name, print)
        assert print in torchrl_compat.get_hooks(transform)
        assert torchrl_compat.has_own_hooks(transform) and torchrl_compat.list_hook_settings(transform) != before


def test_new_keys_show_among_a_transform_s_attributes():
    transform = Transform()
    before = torchrl_compat.list_hook_settings(transform), torch_compat.list_attribute_values(transform)
    transform.in_keys = ["a"]
    assert (
        torchrl_compat.list_hook_settings(transform) != before[0]
        and torch_compat.list_attribute_values(transform) != before[1]
    )
    assert torchrl_compat.only_maps_values(transform)


def test_envs_that_step_their_own_way():
    env = TransformedEnv(base := GymnasiumEnv("Pendulum-v1"))
    assert not torchrl_compat.steps_its_own_way(env, base)
    assert "_torchrl_native_autoreset" in inspect.getsource(TransformedEnv)
    base.run_type_checks = True
    assert torchrl_compat.steps_its_own_way(env, base)


def test_a_head_s_options_are_seen():
    def head(**options):
        return ProbabilisticTensorDictModule(["param"], ["action"], **options)

    assert tensordict_compat.draws_plainly(head())
    assert not any(
        tensordict_compat.draws_plainly(head(**given))
        for given in ({"generator": 0}, {"generator": "k"}, {"num_samples": 2})
    )
    assert tensordict_compat.samples_anew(
        ProbabilisticTensorDictSequential(TensorDictModule(abs, ["a"], ["param"]), head())
    )
    assert not tensordict_compat.samples_anew(
        ProbabilisticTensorDictSequential(TensorDictModule(abs, ["a"], ["action"]), head())
    )


def test_a_transformed_env_registers_its_transform_and_steps_by_the_names_that_we_know():
    env, calls = TransformedEnv(GymnasiumEnv("Pendulum-v1"), transform := Transform()), []
    assert dict(env.named_children())[torchrl_compat.TRANSFORM_SLOT] is transform
    for name in torchrl_compat.STEP_AND_RESET:
        method = getattr(env, name)
        setattr(env, name, lambda *args, name=name, method=method, **kw: calls.append(name) or method(*args, **kw))
    env.rollout(1)
    assert calls == ["_reset", "_step"]


def test_a_transform_swaps_between_two_envs():
    first = TransformedEnv(GymnasiumEnv("Pendulum-v1"), transform := Transform())
    parent, places = transform.parent, {transform: torchrl_compat.get_place(transform)}
    transform.reset_parent()
    second = TransformedEnv(GymnasiumEnv("CartPole-v1"), transform)
    torchrl_compat.swap_places(places)
    assert transform.container is first and transform.parent is parent
    torchrl_compat.swap_places(places)
    assert transform.container is second and transform.parent.base_env is second.base_env


def test_given_keys_are_told_from_absent_ones():
    assert torchrl_compat.get_given_keys(Transform(["a"], ["b"], ["c"], ["d"])) == [["a"], ["b"], ["c"], ["d"]]
    assert torchrl_compat.get_given_keys(Transform()) == [None] * 4
