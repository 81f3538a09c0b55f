"""A stock replay buffer is saved as its rows in use, and goes on as the unbroken one does."""

from functools import partial

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl import data
from torchrl.checkpoint import GlobalRNGState
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer, TensorDictReplayBuffer
from torchrl.envs import CatFrames, MultiStepTransform, ObservationNorm

import torchrl_devicekit as dk

FORMAT = {"kind": "mine", "version": 1}


def make_rows(start, count, envs=None):
    """Steps that observe their number, in episodes of five."""
    steps = torch.arange(start, start + count)
    rows = TensorDict({"observation": steps[:, None].float(), ("next", "done"): steps[:, None] % 5 == 4}, [count])
    rows["agents"] = TensorDict(action=steps[:, None].expand(count, 2).clone(), batch_size=[count, 2])
    return rows if envs is None else torch.stack([rows] * envs)


def prioritized(kind, *arguments, **options):
    try:
        return kind(*arguments, **options)
    except RuntimeError:
        pytest.skip("TorchRL's extension does not load beside this torch.")


def move(first, second, folder):
    dk.checkpoint.save(folder / "run.pt", {"buffer": first, "generators": GlobalRNGState()}, **FORMAT)
    return lambda: dk.checkpoint.load(
        folder / "run.pt", into={"buffer": second, "generators": GlobalRNGState()}, **FORMAT
    )


SAMPLERS = {
    "random": data.RandomSampler,
    "without replacement": data.SamplerWithoutReplacement,
    "slice": partial(data.SliceSampler, slice_len=2, cache_values=True),
    "prioritized": partial(prioritized, data.PrioritizedSampler, 24, 0.7, 0.5),
    "prioritized slice": partial(prioritized, data.PrioritizedSliceSampler, 24, 0.7, 0.5, slice_len=2),
}


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    "storage, envs, count",
    [(LazyTensorStorage, None, count) for count in (0, 8, 24, 32)]
    + [(LazyTensorStorage, 2, 8), (LazyTensorStorage, 2, 16), (LazyMemmapStorage, None, 32)],
)
def test_it_goes_on_as_the_unbroken_one(sampler, storage, envs, count, tmp_path):
    def fill(buffer, start, stop):
        for first in range(start, stop, 4):
            buffer.extend(make_rows(first, 4, envs))
            sample = buffer.sample(4)
            if "prioritized" in sampler:
                buffer.update_priority(sample["index"], sample["observation"].flatten() + 1)

    def go_on(buffer):
        samples = [buffer.sample(40 if sampler == "slice" else 4) for _ in range(3 * bool(count))]
        fill(buffer, count, count + 8)
        return [*samples, buffer.sample(8), buffer[:]], buffer.write_count

    first, second = (
        TensorDictReplayBuffer(storage=storage(24, ndim=2 if envs else 1), sampler=SAMPLERS[sampler]())
        for _ in range(2)
    )
    fill(first, 0, count)
    if count != 8:
        fill(second, 100, 112)
    load = move(first, second, tmp_path)
    expected = go_on(first)
    load()
    found = go_on(second)
    assert found[1] == expected[1] and found[0][-1]["agents"].shape == expected[0][-1]["agents"].shape
    torch.testing.assert_close(*([each.to_dict() for each in side[0]] for side in (found, expected)), rtol=0, atol=0)


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("sampler", [data.RandomSampler, partial(prioritized, data.PrioritizedSampler, 300_000, 1, 1)])
def test_the_file_has_only_the_rows_in_use(storage, sampler, tmp_path):
    (buffer := ReplayBuffer(storage=storage(300_000), sampler=sampler())).extend(make_rows(0, 100))
    dk.checkpoint.save(tmp_path / "run.pt", {"buffer": buffer}, **FORMAT)
    assert (tmp_path / "run.pt").stat().st_size < 20_000


@pytest.mark.parametrize(
    "rows", [torch.arange(3.0), {"a": torch.arange(3), "b": (torch.ones(3, 2), torch.zeros(3))}], ids=["tensor", "tree"]
)
def test_plain_tensors_come_back_on_the_storage_s_device(rows, accelerator, tmp_path):
    first, second = (ReplayBuffer(storage=LazyTensorStorage(9, device=device)) for device in ("cpu", accelerator))
    first.extend(rows)
    move(first, second, tmp_path)()
    torch.testing.assert_close(second[:], rows, check_device=False)
    assert (second[:]["a"] if isinstance(rows, dict) else second[:]).device == accelerator


def test_text_comes_back(tmp_path):
    first, second = (ReplayBuffer(storage=LazyTensorStorage(9)) for _ in range(2))
    first.extend(make_rows(0, 2).set("mission", NonTensorStack("go", "stay")))
    move(first, second, tmp_path)()
    assert second[:]["mission"] == ["go", "stay"]


def test_a_storage_that_was_given_its_tensor_keeps_it(tmp_path):
    given = torch.zeros(4)
    first, second = (ReplayBuffer(storage=data.TensorStorage(each)) for each in (torch.arange(4.0), given))
    move(first, second, tmp_path)()
    assert given.tolist() == [0, 1, 2, 3] and len(second) == 4


def test_its_generator_and_its_transforms_come_back(tmp_path):
    def build(seed):
        buffer = ReplayBuffer(storage=LazyTensorStorage(20), generator=torch.Generator().manual_seed(seed))
        buffer.append_transform(ObservationNorm(loc=float(seed), scale=2.0, in_keys=["observation"]))
        return buffer

    first, second = build(1), build(2)
    first.extend(make_rows(0, 20))
    move(first, second, tmp_path)()
    assert (second.sample(8) == first.sample(8)).all()


def test_a_transform_whose_buffers_have_no_shape_is_no_obstacle(tmp_path):
    frames = partial(CatFrames, 2, dim=-1, in_keys=["observation"])
    first, second = (ReplayBuffer(storage=LazyTensorStorage(20), transform=frames()) for _ in range(2))
    first.extend(make_rows(0, 3))
    move(first, second, tmp_path)()
    assert (second.storage[:] == first.storage[:]).all()


def test_the_steps_that_a_multi_step_transform_holds_back_are_not_lost(tmp_path):
    first, second = (ReplayBuffer(storage=LazyTensorStorage(20), transform=MultiStepTransform(3, 0.9)) for _ in "ab")
    steps = dk.make_env("Pendulum-v1", device="cpu").rollout(12)
    first.extend(steps[:6].clone())
    move(first, second, tmp_path)()
    first.extend(steps[6:].clone()), second.extend(steps[6:].clone())
    assert len(second) == len(first) > 6 and (second[:] == first[:]).all()


def test_samples_that_were_drawn_ahead_are_dropped(tmp_path):
    first, second = (ReplayBuffer(storage=LazyTensorStorage(9), batch_size=2, prefetch=2) for _ in range(2))
    first.extend(torch.ones(3)), second.extend(torch.zeros(3)), second.sample()
    move(first, second, tmp_path)()
    assert second.sample().tolist() == [1, 1]


def test_a_buffer_with_a_state_of_its_own_or_a_list_storage_keeps_to_that(tmp_path):
    class Mine(ReplayBuffer):
        def state_dict(self):
            return {"rows": "mine"}

        def load_state_dict(self, state):
            self.loaded = state

    move(mine := Mine(storage=LazyTensorStorage(9)), mine, tmp_path)()
    assert mine.loaded == {"rows": "mine"}
    first, second = (ReplayBuffer(storage=data.ListStorage(9)) for _ in range(2))
    first.extend(torch.arange(3))
    move(first, second, tmp_path)()
    assert second[:].tolist() == [0, 1, 2]


def test_a_saved_state_dict_comes_back_on_the_storage_s_device(accelerator, tmp_path):
    first, second = (ReplayBuffer(storage=LazyTensorStorage(9, device=device)) for device in ("cpu", accelerator))
    first.extend(make_rows(0, 3))
    move(first.state_dict(), second, tmp_path)()
    assert second[:]["observation"].device == accelerator and (second[:].cpu() == first[:]).all()


@pytest.mark.parametrize("count, size", [(3, 4), (3, 20), (8, 20), (10, 20), (3, 3), (8, 4)])
def test_another_size_is_refused_once_either_storage_is_full(count, size, tmp_path):
    first, second = (ReplayBuffer(storage=LazyTensorStorage(each)) for each in (8, size))
    first.extend(torch.arange(count))
    if count < min(8, size):
        move(first, second, tmp_path)()
        second.add(torch.tensor(count))
        assert second[:].tolist() == list(range(count + 1))
    else:
        with pytest.raises(dk.DeviceKitError, match=f"storage for 8, but this storage is for {size}"):
            move(first, second, tmp_path)()
        assert len(second) == 0


@pytest.mark.parametrize(
    "options, message",
    [
        (dict, "has the keys {'extra'}"),
        (lambda: {"transform": ObservationNorm(0.0, 1.0, in_keys=["extra"])}, "saved transforms"),
        (lambda: {"sampler": prioritized(data.PrioritizedSampler, 9, 1, 1)}, "_sum_tree"),
    ],
)
def test_another_kind_of_buffer_is_refused_and_keeps_its_rows(options, message, tmp_path):
    first, second = ReplayBuffer(storage=LazyTensorStorage(9)), ReplayBuffer(storage=LazyTensorStorage(9), **options())
    first.extend(make_rows(0, 3).update({} if options is dict else {"extra": torch.zeros(3)}))
    second.extend(own := make_rows(5, 2).set("extra", torch.ones(2)))
    with pytest.raises(dk.DeviceKitError, match=message):
        move(first, second, tmp_path)()
    assert (second.storage[:] == own).all()
