import os

import numpy as np
import pytest
import torch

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


@pytest.mark.parametrize("state, message", [({"mean": np.zeros(2)}, "numpy"), ({"kind": 1}, "'kind'")])
def test_what_would_not_load_is_not_saved(path, state, message):
    with pytest.raises(DeviceKitError, match=message):
        checkpoint.save(path, state, **FORMAT)
    assert checkpoint.load(path, **FORMAT)["weights"].sum() == 7000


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
