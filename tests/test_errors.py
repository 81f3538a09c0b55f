"""What an error carries besides its message."""

import copy
import pickle
import re
from pathlib import Path
from typing import get_args

import pytest

from torchrl_devicekit.errors import Code, DeviceKitError, WorkerError


@pytest.mark.parametrize("cls", [DeviceKitError, WorkerError])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_the_code_and_the_key_survive_a_copy(cls, duplicate):
    error = duplicate(cls("Too large.", code="overflow", key=("a", "b")))
    assert (type(error), str(error), error.code, error.key) == (cls, "Too large.", "overflow", ("a", "b"))


def test_both_are_optional():
    error = DeviceKitError("No.")
    assert (error.args, error.code, error.key) == (("No.",), "refused", None)
    assert WorkerError("Died.").code == "worker-failed"


def test_the_docs_list_every_code():
    table = (Path(__file__).parents[1] / "docs" / "errors.md").read_text().partition("| `code` | Meaning |")[2]
    listed = [code for row in table.splitlines()[2:] for code in re.findall(r"`(.+?)`", row.split("|")[1])]
    assert sorted(listed) == sorted(get_args(Code))
