"""The examples in the env's manual pages and docstrings run, and what they assert holds."""

import doctest
import importlib
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
MODULES = [
    *("devices", "dtypes", "factory", "gym.env", "specs.convert", "specs.spaces", "transforms.device_cast"),
    *("transforms.double_to_float", "transforms.float_action", "transforms.normalize_observation"),
]


@pytest.mark.parametrize("page", ["envs.md", "errors.md", "spaces.md"])
def test_a_page_s_samples_run_in_order(accelerator, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert samples
    exec(compile("\n".join(samples), page, "exec"), {})


@pytest.mark.parametrize("name", MODULES)
def test_a_docstring_s_example_prints_what_it_shows(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"torchrl_devicekit.{name}"))
    assert attempted and not failed
