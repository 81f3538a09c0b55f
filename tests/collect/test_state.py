import io

import pytest
import torch
from tensordict import TensorDict

import torchrl_devicekit as dk
from tests.collect import parts
from tests.collect.parts import short_env


@pytest.mark.parametrize("options", [{}, {"max_frames_per_traj": 3}], ids=["plain", "wrapped"])
def test_the_state_moves_to_the_cpu_with_its_normaliser(accelerator, options):
    def build(device):
        env = short_env(device, normalize_obs=True)
        return env, dk.make_collector(env, parts.deterministic(env), frames_per_batch=10, total_frames=30, **options)

    env, collector = build(accelerator)
    next(iter(collector))
    torch.save(collector.state_dict(), file := io.BytesIO())
    other_env, other = build("cpu")
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    torch.testing.assert_close(other_env.state_dict(), env.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(other.policy.state_dict(), collector.policy.state_dict(), check_device=False)
    assert len(list(other)) == 2


@pytest.mark.parametrize("act_on", ["cpu", "device"])
def test_a_batch_never_changes_and_changing_it_changes_nothing(accelerator, act_on):
    def run(spoil):
        torch.manual_seed(0)
        env, kept = short_env(num_envs=2, max_steps=6), []
        for batch in dk.make_collector(env, parts.gru(env), frames_per_batch=6, total_frames=24, act_on=act_on):
            kept.append(batch.clone() if spoil else batch)
            if spoil:
                batch.zero_()
        return torch.cat(kept, -1)

    parts.assert_same(run(spoil=False), run(spoil=True))


def test_hooks_run_and_closing_twice_is_fine():
    calls = []
    hooks = {"pre_collect_hook": lambda: calls.append("before"), "post_collect_hook": lambda b: calls.append(len(b))}
    collector = dk.make_collector(lambda: short_env("cpu"), None, frames_per_batch=4, total_frames=8, **hooks)
    assert len(list(collector)) == len(collector) == 2
    assert calls == ["before", 4] * 2
    collector.shutdown()
    collector.close()
    with pytest.raises(dk.DeviceKitError, match="shut down"):
        collector.rollout()


@pytest.mark.parametrize("form", [lambda module: module, TensorDict.from_module], ids=["module", "tensordict"])
@pytest.mark.parametrize("home", ["device", "cpu"])
def test_weights_that_are_handed_over_act_from_the_next_batch(accelerator, form, home):
    env = short_env()
    policy, newer = (parts.deterministic(env).to(accelerator if home == "device" else "cpu") for _ in range(2))
    collector = dk.make_collector(env, policy, frames_per_batch=8, device=accelerator)
    batches = iter(collector)
    next(batches)
    collector.update_policy_weights_()
    collector.update_policy_weights_(form(newer))
    batch = next(batches).cpu()
    torch.testing.assert_close(batch["action"], newer.cpu().module(batch["observation"]))
