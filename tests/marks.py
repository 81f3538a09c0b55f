"""Marks for tests that only some of the supported releases can run."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
