import errno
import os
import resource
import signal
from collections import Counter, OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch.utils.serialization import config
from torchrl.data import LazyTensorStorage, ReplayBuffer

from torchrl_devicekit import DeviceKitError, checkpoint

FORMAT = {"kind": "mine", "version": 2}


@pytest.fixture
def path(tmp_path):
    checkpoint.save(tmp_path / "run.pt", {"weights": torch.full((1000,), 7.0)}, **FORMAT)
    return tmp_path / "run.pt"


def test_device_tensors_are_stored_on_the_host(accelerator, path):
    weights = torch.arange(6.0, device=accelerator)
    checkpoint.save(path, {"nested": [{"odd": weights[1::2]}]}, **FORMAT)
    assert torch.equal(torch.load(path, weights_only=True)["nested"][0]["odd"], torch.tensor([1.0, 3, 5]))


def test_an_interrupted_save_leaves_the_file_as_it_was(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    content = path.read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.save(path, {}, **FORMAT)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [content]


def start_save(path, stop):
    """Save in a child process, which gets the signal ``stop`` as its draft is complete."""
    if not (child := os.fork()):
        os.fsync = lambda descriptor: os.kill(os.getpid(), stop)
        try:
            checkpoint.save(path, {"frames": 2}, **FORMAT)
        finally:
            os._exit(0)
    os.waitpid(child, os.WUNTRACED)
    return child


@pytest.mark.parametrize("name", ["run.pt", "earlier.pt"])
def test_the_next_save_removes_the_draft_of_a_killed_one(path, name):
    start_save(path.with_name(name), signal.SIGKILL)
    assert len(os.listdir(path.parent)) == 2
    path.with_name(".run.pt.mine").touch()
    checkpoint.save(path, {}, **FORMAT)
    assert sorted(os.listdir(path.parent)) == [".run.pt.mine", "run.pt"]


def test_a_draft_that_another_process_is_writing_stays(path):
    child = start_save(path, signal.SIGSTOP)
    try:
        start_save(path, signal.SIGKILL)
        checkpoint.save(path, {"frames": 1}, **FORMAT)
        assert len(os.listdir(path.parent)) == 2
    finally:
        os.kill(child, signal.SIGCONT)
        os.waitpid(child, 0)
    assert checkpoint.load(path, **FORMAT)["frames"] == 2 and os.listdir(path.parent) == ["run.pt"]


@pytest.mark.parametrize("setting", [{"save.compute_crc32": False}, {"load.mmap": True}])
def test_torch_s_own_settings_neither_damage_a_file_nor_hide_damage(path, setting):
    with config.patch(setting):
        checkpoint.save(path, {"weights": torch.full((3,), 7.0)}, **FORMAT)
        assert checkpoint.load(path, **FORMAT)["weights"].sum() == 21
        path.write_bytes(path.read_bytes().replace(b"\xe0@\x00\x00\xe0@", b"\xe1@\x00\x00\xe0@", 1))
        with pytest.raises(DeviceKitError, match="checksum"):
            checkpoint.load(path, **FORMAT)


def test_a_file_that_was_written_without_checksums_opens(path):
    with config.patch("save.compute_crc32", False):
        torch.save({"kind": "mine", "format_version": 1, "weights": torch.ones(3)}, path)
    assert checkpoint.load(path, **FORMAT)["weights"].sum() == 3


@pytest.mark.parametrize(
    "state, header, message",
    [
        ({"all": [1, {"mean": np.zeros(2)}]}, {}, r"state\['all'\]\[1\]\['mean'\], a numpy.ndarray"),
        ({"kind": 1}, {}, "'kind'"),
        ({"counts": defaultdict(int)}, {}, "counts.*defaultdict"),
        ({"schedule": lambda step: step}, {}, "schedule.*cannot be saved"),
        ({"seed": 2**4000}, {}, "seed.*cannot be saved"),
        ({"lazy": torch.nn.LazyLinear(1).state_dict()}, {}, "lazy.*weight.*expected tensors"),
        ([1], {}, "is a list"),
        *(({}, {"version": version}, "version is") for version in (0, "1.0", 1.0, True)),
        ({}, {"kind": None}, "kind is"),
    ],
)
def test_what_would_not_load_is_not_saved(path, state, header, message):
    with pytest.raises(DeviceKitError, match=message):
        checkpoint.save(path, state, **{**FORMAT, **header})
    assert checkpoint.load(path, **FORMAT)["weights"].sum() == 7000
    assert list(path.parent.iterdir()) == [path]


def test_every_container_comes_back_equal(path):
    values = [Counter(a=2, b=0), OrderedDict(b=1, a=2), {(1, 2): None}, {1, 2}, (1, [2.5]), torch.Size([2]), 1j]
    values += [b"ab", bytearray(b"ab"), torch.float16, torch.device("cpu")]
    network = torch.nn.BatchNorm1d(1).state_dict()
    checkpoint.save(path, {"values": values, "network": network, "sparse": torch.eye(2).to_sparse()}, **FORMAT)
    found = checkpoint.load(path, **FORMAT)
    assert [(type(value), value) for value in found["values"]] == [(type(value), value) for value in values]
    assert found["network"]._metadata == network._metadata
    assert torch.equal(found["sparse"].to_dense(), torch.eye(2))


def test_a_host_tensor_is_not_copied_and_so_is_written_once(path):
    weights = torch.ones(3)
    checkpoint.save(path, {"encoder": weights, "decoder": weights}, **FORMAT)
    found = checkpoint.load(path, **FORMAT)
    assert found["encoder"].data_ptr() == found["decoder"].data_ptr()


def test_a_buffer_that_was_on_a_device_loads_on_another(accelerator, path):
    saved, fresh = (ReplayBuffer(storage=LazyTensorStorage(5, device=device)) for device in (accelerator, "cpu"))
    saved.extend(TensorDict({("next", "reward"): torch.arange(3)}, [3]))
    checkpoint.save(path, {"buffer": saved.state_dict()}, **FORMAT)
    fresh.add(TensorDict())
    fresh.load_state_dict(checkpoint.load(path, **FORMAT)["buffer"])
    assert fresh[:]["next", "reward"].tolist() == [0, 1, 2]


def test_a_resumed_scheduler_decays_once_at_its_milestone(path):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], gamma=0.5)
    checkpoint.save(path, {"scheduler": scheduler.state_dict()}, **FORMAT)
    scheduler.load_state_dict(checkpoint.load(path, **FORMAT)["scheduler"])
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


@pytest.mark.parametrize("name", ["run.pt", "new.pt"])
def test_it_writes_through_a_link(path, name):
    (link := path.with_name("latest.pt")).symlink_to(name)
    checkpoint.save(link, {"frames": 1}, **FORMAT)
    assert link.is_symlink()
    assert checkpoint.load(path.with_name(name), **FORMAT)["frames"] == 1


@pytest.mark.parametrize("name", ["run.safetensors", "x" * 250], ids=["suffix", "long"])
def test_any_name_will_do(tmp_path, name):
    checkpoint.save(tmp_path / name, {"frames": 1}, **FORMAT)
    assert checkpoint.load(tmp_path / name, **FORMAT)["frames"] == 1


def test_load_takes_any_number_as_the_latest_version(path):
    for version in (np.int64(2), float("inf")):
        assert checkpoint.load(path, kind="mine", version=version)["format_version"] == 2
    with pytest.raises(DeviceKitError, match="version is '2'"):
        checkpoint.load(path, kind="mine", version="2")


def test_a_tensor_without_data_comes_back_as_one(path):
    checkpoint.save(path, {"template": torch.ones(2, device="meta")}, **FORMAT)
    assert checkpoint.load(path, **FORMAT)["template"].is_meta


def test_a_private_file_stays_private(path):
    path.chmod(0o600)
    checkpoint.save(path, {}, **FORMAT)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_what_is_no_file_is_not_replaced(tmp_path, make):
    make(tmp_path / "run.pt")
    with pytest.raises(DeviceKitError, match="not a regular file"):
        checkpoint.save(tmp_path / "run.pt", {}, **FORMAT)


def test_a_disk_that_takes_no_more_is_a_clear_error(path):
    content, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(DeviceKitError, match=f"{os.strerror(errno.EFBIG)}.*disk space"):
            checkpoint.save(path, {"weights": torch.ones(2**21)}, **FORMAT)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in path.parent.iterdir()] == [content]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("frames,return"), "not a checkpoint"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"\xe0@", b"\xe1@", 1)), "checksum"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "not a checkpoint"),
        (lambda path: torch.save(torch.ones(2), path), "another program"),
        (lambda path: checkpoint.save(path, {}, kind="theirs", version=1), "a theirs checkpoint"),
        (lambda path: checkpoint.save(path, {}, kind="mine", version=3), "version 3, expected at most 2"),
    ],
)
def test_a_bad_file_is_an_error_and_stays_as_it_is(path, spoil, message):
    spoil(path)
    content = path.read_bytes()
    with pytest.raises(DeviceKitError, match=message):
        checkpoint.load(path, **FORMAT)
    assert path.read_bytes() == content


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(DeviceKitError, match="no file"):
        checkpoint.load(tmp_path / "run.pt", **FORMAT)
