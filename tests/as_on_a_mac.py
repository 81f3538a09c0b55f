"""A pytest plugin that finds tests which would fail where MPS is real: ``scripts/test -p tests.as_on_a_mac``.

The process gets an MPS device that works, counts as present, and so cannot be simulated. A simulation that ``active()``
does not show stands behind it, and steps aside while a test simulates CUDA. It is no test of hardware.
"""

import contextlib
import subprocess

import pytest

from torchrl_devicekit.testing.device import lifecycle, state

_simulating, _start = lifecycle.simulating, subprocess.Popen.__init__
_hardware = contextlib.ExitStack()
#: They trace on the CPU alone, which a Mac can do and a running simulation cannot.
_TRACING = (
    "test_a_compiled_loss_learns_what_the_plain_one_does",
    "test_a_compiled_network_runs_it_as_it_is",
    "test_envs_that_step_their_own_way",
    "test_tracing_the_normaliser_itself_is_an_error_that_names_the_remedy",
)


def _switch_on():
    lifecycle._PROBES["mps"] = lambda: False
    _hardware.enter_context(_simulating("mps", profile=False, log=None))
    lifecycle._PROBES["mps"] = lambda: True


def _active():
    return state.current if state.current is not None and state.current.kind == "cuda" else None


@contextlib.contextmanager
def _simulating_beside_it(kind, **options):
    with contextlib.ExitStack() as stack:
        if _active() is None:
            _hardware.close()
            stack.callback(_switch_on)
        yield stack.enter_context(_simulating(kind, **options))


def _start_a_command(self, args, *others, **options):
    if not isinstance(args, str) and "--simulate mps" in " ".join(map(str, args)):
        pytest.fail("A Mac cannot simulate MPS, so this command would fail there.")
    _start(self, args, *others, **options)


@pytest.fixture(autouse=True)
def _aside_for_tracing(request):
    with contextlib.ExitStack() as stack:
        if getattr(request.node, "originalname", None) in _TRACING:
            _hardware.close()
            stack.callback(_switch_on)
        yield


def pytest_configure():
    lifecycle.simulating, state.active, subprocess.Popen.__init__ = _simulating_beside_it, _active, _start_a_command
    _switch_on()


def pytest_unconfigure():
    _hardware.close()
