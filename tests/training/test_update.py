"""``dk.Update`` gives what the usual four lines give, for TorchRL's losses. On the CPU that is bit for bit."""

import copy
import gc
import random
import threading
from contextlib import nullcontext

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributions import Categorical
from torchrl.data import OneHot
from torchrl.modules import MLP, GRUModule, LSTMModule, MultiAgentMLP, ProbabilisticActor, QValueActor, QValueModule
from torchrl.objectives import ClipPPOLoss, DQNLoss, HardUpdate, SoftUpdate, ValueEstimators

import torchrl_devicekit as dk
from tests.training import losses
from tests.training.losses import ACT, OBS, compare, sgd, weights

pytestmark = pytest.mark.filterwarnings("error:The update", "ignore:No target network updater")


def train(name, device):
    def scenario(kind):
        loss = losses.build(name, device)
        update = kind(loss, sgd(loss), max_grad_norm=1.0)
        targets = SoftUpdate(loss, tau=0.1) if name in losses.WITH_TARGETS else None
        seen = []
        for step in range(5):
            seen += [update(batch := losses.minibatch(name, device, step)), batch]
            if targets:
                targets.step()
        return update, weights(loss), [data.cpu().to_dict() for data in seen], torch.rand(3, device=device).cpu()

    return scenario


def dqn(*layers):
    network = nn.Sequential(*layers or [MLP(OBS, ACT, num_cells=[8])])
    return DQNLoss(QValueActor(network, spec=OneHot(ACT)), action_space="one-hot")


def sample(step, size=32):
    return losses.minibatch("dqn", "cpu", step, size)


@pytest.mark.parametrize("name", losses.LOSSES)
def test_torchrl_s_losses_on_the_cpu(name):
    assert compare(train(name, "cpu")).mode == "traced"


@pytest.mark.pairwise
@pytest.mark.parametrize("name", ["ppo, tensor bounds", "ppo, categorical", "sac", "td3", "dqn", "crossq"])
def test_torchrl_s_losses_on_a_device(name, accelerator):
    update = compare(train(name, accelerator), tolerance=2e-5)
    assert update.mode == ("cuda-graph" if accelerator.type == "cuda" else "traced"), update.reason


def first_layer(loss):
    return next(module for module in loss.value_network.modules() if isinstance(module, nn.Linear))


def last_bias(loss):
    return list(loss.parameters())[-1]


def halve_weights(loss, optimizer):
    loss.load_state_dict({key: v / 2 if "weight" in key else v for key, v in loss.state_dict().items()})


def set_dropout(loss, optimizer):
    for module in loss.value_network.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.6


def move_weight(loss, optimizer):
    last_bias(loss).data = last_bias(loss).data + 1


def add_group(loss, optimizer):
    if len(optimizer.param_groups) == 1:
        optimizer.add_param_group({"params": [next(loss.parameters())]})


#: Each changes a DQN loss or its optimizer between two calls, and leaves the update recorded.
CHANGES = {
    "learning rate": lambda loss, optimizer: optimizer.param_groups[0].update(lr=0.2),
    "optimizer loaded": lambda loss, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "parameter added": add_group,
    "parameter frozen": lambda loss, optimizer: last_bias(loss).requires_grad_(not last_bias(loss).requires_grad),
    "weights loaded": halve_weights,
    "weight moved": move_weight,
    "gradient left": lambda loss, optimizer: loss(sample(99))["loss"].backward(),
    "attribute": lambda loss, optimizer: setattr(loss, "loss_function", "l1"),
    "buffer in place": lambda loss, optimizer: loss.value_estimator.gamma.fill_(0.5),
    "buffer rebound": lambda loss, optimizer: setattr(loss.value_estimator, "gamma", torch.tensor(0.1)),
    "value estimator": lambda loss, optimizer: loss.make_value_estimator(ValueEstimators.TD0, gamma=0.3),
    "key": lambda loss, optimizer: loss.set_keys(priority="surprise"),
    "network's mode": lambda loss, optimizer: loss.value_network.train(not loss.value_network.training),
    "network's attribute": set_dropout,
}
NETWORKS = [
    lambda: [MLP(OBS, ACT, num_cells=[8], dropout=0.2)],
    lambda: [nn.Linear(OBS, 8), nn.LayerNorm(8), nn.ELU(inplace=True), nn.Dropout(0.1), nn.Linear(8, ACT)],
    lambda: [nn.BatchNorm1d(OBS), nn.LazyLinear(8), nn.Dropout(0.1), nn.GELU(), nn.Linear(8, ACT)],
    lambda: [nn.Unflatten(-1, (1, OBS)), nn.Conv1d(1, 2, 3), nn.Dropout(0.1), nn.Flatten(-2), nn.Linear(6, ACT)],
]
OPTIMIZERS = [torch.optim.Adam, torch.optim.RMSprop, torch.optim.AdamW, torch.optim.SGD]


@pytest.mark.parametrize("seed", range(len(CHANGES)))
def test_any_change_to_any_network_counts_at_the_next_call(seed):
    def scenario(kind):
        draw = random.Random(seed)
        network = nn.Sequential(*draw.choice(NETWORKS)())
        network(torch.zeros(2, OBS))
        loss = dqn(network)
        optimizer = draw.choice(OPTIMIZERS)(list(loss.parameters())[1:], 0.01)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        targets = draw.choice([SoftUpdate(loss, tau=0.1), HardUpdate(loss, value_network_update_interval=3)])
        update, seen = kind(loss, optimizer, max_grad_norm=draw.choice([None, 0.1])), []
        changes = {4: list(CHANGES.values())[seed], 8: draw.choice(list(CHANGES.values()))}
        for step in range(12):
            if step in changes:
                changes[step](loss, optimizer)
            seen += [update(batch := sample(step)).to_dict(), batch.to_dict()]
            schedule.step()
            targets.step()
        return update, weights(loss), seen

    assert compare(scenario).mode == "traced"


@pytest.mark.parametrize("seed", range(4))
def test_any_loss_follows_changes_to_its_numbers_and_switches(seed):
    def scenario(kind):
        draw = random.Random(seed)
        name = draw.choice(["ppo", "ppo, not functional", "ppo, one-hot", "a2c", "td3", "discrete sac"])
        loss = losses.build(name, "cpu")
        update = kind(loss, sgd(loss))
        for step in range(8):
            if step == 4:
                for buffer in draw.sample(list(loss.buffers(recurse=False)), 2):
                    buffer.mul_(0.5)
            if step == 5:
                loss.reduction = "sum"
            update(losses.minibatch(name, "cpu", step))
        return update, weights(loss)

    assert compare(scenario).mode == "traced"


def test_the_distribution_s_arguments_and_the_update_s_own_may_change():
    def scenario(kind):
        loss = losses.build("ppo, not functional", "cpu")
        update = kind(loss, optimizer := sgd(loss), max_grad_norm=1.0)
        for step in range(9):
            if step == 3:
                loss.actor_network[-1].distribution_kwargs.update(low=-2.0, high=2.0)
            if step == 6 and kind is dk.Update:
                update.terms, update.max_grad_norm = ["loss_critic"], 0.1
            elif step == 6:
                update = kind(loss, optimizer, ["loss_critic"], 0.1)
            update(losses.minibatch("ppo", "cpu", step))
        return update, weights(loss)

    assert compare(scenario).reason == "the loss is recorded"


def double_output(module, inputs, output):
    return 2 * output if isinstance(module, nn.Linear) else None


def double_gradient(parameter):
    parameter.grad.mul_(2)


HOOKS = {
    "module": lambda loss: first_layer(loss).register_forward_hook(double_output),
    "tensor": lambda loss: last_bias(loss).register_hook(lambda gradient: 2 * gradient),
    "gradient": lambda loss: last_bias(loss).register_post_accumulate_grad_hook(double_gradient),
    "global": lambda loss: nn.modules.module.register_module_forward_hook(double_output),
}


@pytest.mark.parametrize("record", ["auto", True])
@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_counts_from_when_it_is_added_until_it_is_removed(hook, record):
    def scenario(kind):
        update = kind(loss := dqn(), sgd(loss), record=record)
        for context in (lambda _: nullcontext(), HOOKS[hook], lambda _: nullcontext()):
            with context(loss):
                for step in range(4):
                    update(sample(step))
            modes.append(getattr(update, "mode", None))
        return update, weights(loss)

    modes = []
    compare(scenario)
    assert modes[3:] == ["traced", "plain" if record == "auto" else "traced", "traced"]


def share_flags(batch):
    return batch.set(("next", "terminated"), batch["next", "done"])


#: How the minibatch may differ from those that were recorded, and the mode in which such ones run.
BATCHES = {
    "shorter": (lambda batch: batch[:7], "traced"),
    "other strides": (lambda batch: batch.set("observation", batch["observation"].T.contiguous().T), "traced"),
    "gaps": (lambda batch: batch[1::2], "traced"),
    "two dimensions": (lambda batch: batch.reshape(4, 8).refine_names(None, "time"), "traced"),
    "one tensor twice": (share_flags, "traced"),
    "weights": (lambda batch: batch.set("priority_weight", torch.linspace(0, 1, 32)), "traced"),
    "a string": (lambda batch: batch.set_non_tensor("task", "reach"), "traced"),
    "an object": (lambda batch: batch.set_non_tensor("task", object()), "plain"),
    "old priorities": (lambda batch: batch.set("td_error", torch.zeros(32, 1)), "plain"),
    "a lazy stack": (lambda batch: lazy_stack(batch.unbind(0)), "plain"),
    "a gradient": (lambda batch: batch.set("observation", batch["observation"].requires_grad_()), "plain"),
}


@pytest.mark.parametrize("name", BATCHES)
def test_two_kinds_of_minibatch_take_turns(name):
    def scenario(kind):
        update = kind(loss := dqn(), sgd(loss))
        batches = [BATCHES[name][0](sample(step)) if step % 2 else sample(step) for step in range(8)]
        return update, [update(batch)["loss"] for batch in batches], [b["td_error"] for b in batches], weights(loss)

    assert compare(scenario).mode == BATCHES[name][1]


@pytest.mark.parametrize("memory", [LSTMModule, GRUModule])
def test_a_recurrent_module_follows_the_episodes_starts(memory):
    def scenario(kind):
        cell = memory(OBS, 4, in_key="observation", out_key="features")
        values = TensorDictModule(nn.Linear(4, ACT), ["features"], ["action_value"])
        network = TensorDictSequential(cell, values, QValueModule("one-hot"))
        update = kind(loss := DQNLoss(network, action_space="one-hot"), sgd(loss))
        for step in range(6):
            batch = sample(step, 8).reshape(2, 4)
            batch["is_init"], batch["next", "is_init"] = torch.zeros(2, 2, 4, 1, dtype=torch.bool)
            batch["is_init"][0, max(step - 3, 0)] = True
            update(batch)
        return update, weights(loss)

    compare(scenario, tolerance=1e-6)


@pytest.mark.parametrize("functional", [True, False])
def test_a_multi_agent_network_is_recorded_and_may_be_given_other_weights(functional):
    def build(outputs):
        return MultiAgentMLP(3, outputs, 2, centralized=False, share_params=functional, num_cells=[4])

    def scenario(kind):
        logits = TensorDictModule(build(2), ["observation"], ["logits"])
        actor = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical, return_log_prob=True)
        critic = TensorDictModule(build(1), ["observation"], ["state_value"])
        update, seen = kind(loss := ClipPPOLoss(actor, critic, functional=functional), sgd(loss)), []
        for step in range(8):
            if step == 4:
                TensorDict.from_module(build(1)).to_module(critic.module)
            batch = TensorDict(observation=torch.randn(4, 2, 3), action=torch.randint(2, (4, 2)), batch_size=[4])
            batch["advantage"], batch["value_target"] = torch.randn(2, 4, 2, 1)
            seen.append(update(batch.set("action_log_prob", -torch.rand(4, 2))).to_dict())
        return update, seen

    assert compare(scenario).reason == "the loss is recorded"


def test_one_minibatch_may_be_used_again_with_what_the_loss_wrote_to_it():
    def scenario(kind):
        loss, batch = losses.build("sac", "cpu"), losses.minibatch("sac", "cpu", 0)
        update = kind(loss, sgd(loss))
        return update, [update(batch).to_dict() for _ in range(4)], batch.to_dict()

    assert compare(scenario).reason == "the loss is recorded"


def test_td3_updates_its_actor_every_other_step():
    def scenario(kind):
        loss = losses.build("td3", "cpu")
        critics, actor = (
            kind(loss, torch.optim.Adam(parameters.values(True, True), 1e-3), terms=[term])
            for parameters, term in [
                (loss.qvalue_network_params, "loss_qvalue"),
                (loss.actor_network_params, "loss_actor"),
            ]
        )
        for step in range(8):
            torch.manual_seed(step // 2)
            critics(losses.minibatch("td3", "cpu", step))
            if step % 2:
                actor(losses.minibatch("td3", "cpu", step))
        return actor, weights(loss)

    assert compare(scenario).reason == "the loss is recorded"


def test_an_update_that_is_built_late_goes_on_bit_for_bit():
    def scenario(kind):
        update = kind(loss := dqn(nn.BatchNorm1d(OBS), nn.Dropout(0.5), nn.Linear(OBS, ACT)), optimizer := sgd(loss))
        for step in range(9):
            if step == 5:
                update = kind(loss, optimizer)
            update(sample(step))
        return update, weights(loss)

    assert compare(scenario).mode == "traced"


def test_autocast_runs_plainly_and_no_grad_fails_as_the_four_lines_do():
    def scenario(kind):
        update = kind(loss := dqn(), sgd(loss))
        for step in range(5):
            with torch.autocast("cpu", enabled=step == 4):
                update(sample(step))
        with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
            update(sample(0))
        return update, weights(loss)

    assert "autocast" in compare(scenario).reason


def test_a_replay_runs_none_of_the_loss_s_python(monkeypatch):
    update = dk.Update(loss := dqn(), sgd(loss))
    for step in range(3):
        update(sample(step))
    monkeypatch.setattr(DQNLoss, "forward", None)
    assert update(sample(3))["loss"] > 0


def test_an_attribute_that_changes_at_every_call_ends_the_recording_for_a_while(monkeypatch):
    def scenario(kind):
        update = kind(loss := dqn(dropout := nn.Dropout(), nn.Linear(OBS, ACT)), sgd(loss))
        for step in range(18):
            dropout.p = 1 / (2 + step) if step < 11 else dropout.p
            update(sample(step))
            modes.append(getattr(update, "mode", None))
        return update, weights(loss)

    modes = []
    monkeypatch.setattr("torchrl_devicekit.training.update.PAUSE", 5)
    compare(scenario)
    assert modes[18 + 10] == "plain" and modes[-1] == "traced"


def test_memory_grows_neither_with_calls_nor_with_shapes():
    def count_tensors_after(sizes):
        for size in sizes:
            update(sample(0, size))
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    update = dk.Update(loss := dqn(nn.Linear(OBS, ACT)), sgd(loss))
    assert count_tensors_after([4] * 4) == count_tensors_after([4] * 20)
    assert count_tensors_after(range(5, 15)) >= count_tensors_after(range(15, 45))


def test_another_thread_may_run_modules_and_draw_numbers_while_it_records():
    def act():
        while not stop.wait(0.0005):
            drawn.append(policy(torch.rand(4, dtype=torch.float64)).tolist())

    stop, drawn, policy = threading.Event(), [], nn.Identity()
    update = dk.Update(loss := dqn(nn.Linear(OBS, ACT), nn.Dropout()), sgd(loss))
    (thread := threading.Thread(target=act)).start()
    try:
        for step in range(5):
            update(sample(step))
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert update.reason == "the loss is recorded"
    assert len({number for numbers in drawn for number in numbers}) == 4 * len(drawn) > 0


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"terms": ["loss_actr"]}, r"returned \['loss'\], expected \['loss_actr'\]"),
        ({"terms": "loss"}, "expected a list of keys"),
        ({"terms": []}, "expected a list of keys"),
        ({"max_grad_norm": 0}, "expected a positive number"),
        ({"record": "yes"}, "expected 'auto', True or False"),
        ({"optimizer": torch.optim.SGD}, "expected a torch optimizer"),
        ({"loss": None}, "expected a module"),
        ({"loss": lambda batch: batch["observation"].sum()}, "returned a Tensor, expected a TensorDict"),
        ({"loss": lambda batch: TensorDict(cost=1.0)}, "expected a key that begins with 'loss'"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    loss = dqn()
    with pytest.raises(dk.DeviceKitError, match=message):
        dk.Update(**{"loss": loss, "optimizer": sgd(loss), **arguments})(sample(0))
