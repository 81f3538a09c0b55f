import contextlib
import importlib
from functools import partialmethod
from unittest import mock

import torch
from matplotlib.figure import Figure

import torchrl_devicekit as dk


def run(name, capsys, *arguments):
    """The lines that a tutorial prints."""
    importlib.import_module(f"tutorials.{name}").main([str(argument) for argument in arguments])
    return capsys.readouterr().out.splitlines()


def shrink(monkeypatch, tutorial, **sizes):
    """Give a tutorial's options that have no flag other defaults."""
    monkeypatch.setattr(tutorial.Options, "__init__", partialmethod(tutorial.Options.__init__, **sizes))


def watch_updates(monkeypatch, look):
    """Call ``look(update, minibatch)`` before each update."""
    call = dk.Update.__call__
    monkeypatch.setattr(dk.Update, "__call__", lambda *arguments: (look(*arguments), call(*arguments))[1])


@contextlib.contextmanager
def skip_the_end():
    """Leave out a tutorial's plot and its evaluation, whose return is then 1."""
    with (
        mock.patch.object(Figure, "savefig"),
        mock.patch.object(dk, "evaluate", return_value={"return": torch.ones(1)}),
    ):
        yield


def load(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def on_device(device):
    """A context in which ``device`` exists, simulated if need be."""
    simulated = device != "cpu" and not dk.testing.is_present(device)
    return dk.testing.simulate(device) if simulated else contextlib.nullcontext()


def assert_equal(found, expected):
    """Compare two nested states, bit for bit."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_equal(found[key], expected[key])
    elif isinstance(expected, (list, tuple)):
        for pair in zip(found, expected, strict=True):
            assert_equal(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    else:
        assert found == expected
