"""What an error carries besides its message."""

import copy
import pickle

import pytest

from torchrl_devicekit.errors import DeviceKitError, WorkerError


@pytest.mark.parametrize("cls", [DeviceKitError, WorkerError])
@pytest.mark.parametrize("duplicate", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
def test_the_code_and_the_key_survive_a_copy(cls, duplicate):
    error = duplicate(cls("Too large.", code="overflow", key=("a", "b")))
    assert (type(error), str(error), error.code, error.key) == (cls, "Too large.", "overflow", ("a", "b"))


def test_both_are_optional():
    error = DeviceKitError("No.")
    assert (error.args, error.code, error.key) == (("No.",), None, None)
