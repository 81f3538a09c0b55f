import sys
import textwrap

import pytest

from torchrl_devicekit.cli import main


@pytest.fixture
def devicekit(capfd, monkeypatch, tmp_path):
    """Runs the command in this process and in an empty folder, and returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*argv):
        try:
            code = main(argv)
        except SystemExit as ending:
            code = ending.code
        return code, *capfd.readouterr()

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a user's module, and forgets it after the test."""
    paths = []

    def write(name, source):
        paths.append(tmp_path / name)
        paths[-1].parent.mkdir(exist_ok=True)
        paths[-1].write_text(textwrap.dedent(source).lstrip())

    yield write
    for path in paths:
        sys.modules.pop(path.stem, None)
