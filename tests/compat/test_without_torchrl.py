"""What needs no TorchRL keeps working when one of its private names moves, because it never imports it."""

import subprocess
import sys

PROGRAM = """
import sys
sys.modules["torchrl"] = None  # Any import of TorchRL now fails.
import torchrl_devicekit as dk

with dk.testing.simulate("mps") as simulation:
    import torch
    torch.ones(2, device=dk.detect_device()).cpu()
    print(dk.detect_device().type, simulation.counts.downloads)
    dk.checkpoint.save(sys.argv[1], {"word": "load"}, kind="test", version=1)
    print(dk.checkpoint.load(sys.argv[1], kind="test", version=1)["word"])
"""


def test_detect_device_simulate_and_checkpoint_do_not_import_torchrl(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path / "run.pt"], capture_output=True, text=True, check=False
    )
    assert result.stdout.split() == ["mps", "1", "load"], result.stderr
