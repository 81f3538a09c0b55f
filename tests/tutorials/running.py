import importlib

import torch


def run(name, capsys, *arguments):
    """The lines that a tutorial prints."""
    importlib.import_module(f"tutorials.{name}").main([str(argument) for argument in arguments])
    return capsys.readouterr().out.splitlines()


def load(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)
