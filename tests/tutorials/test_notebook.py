"""The notebook, in a real Jupyter kernel: there the workers get a function that no file holds."""

import re
from pathlib import Path

import pytest

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

NOTEBOOK = Path(__file__).parents[2] / "tutorials" / "first_steps.ipynb"


def test_it_goes_from_the_float64_error_to_a_trained_policy_and_its_curve(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))  # Not the user's own kernels and settings.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbclient.execute(nbformat.read(NOTEBOOK, as_version=4), cwd=tmp_path, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert "Cannot convert a MPS Tensor to float64" in printed and "torch.float32 on mps:0" in printed
    assert re.search("update: (traced|cuda-graph)", printed)
    trained, random = map(float, re.findall(r"(?:trained policy|random actions): (.*)", printed))
    assert random < 50 and trained > 100
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 1
