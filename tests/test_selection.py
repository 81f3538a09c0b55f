"""The marks that thin out the suite keep the cases that they promise to keep."""

from itertools import combinations, product

import pytest

from tests import selection
from torchrl_devicekit.testing import plugin

pytest_plugins = ["pytester"]

VALUES = ("abcde", "xy", "123")
TESTS = f"""
    import pytest

    @pytest.mark.pairwise
    @pytest.mark.parametrize("first", list({VALUES[0]!r}))
    @pytest.mark.parametrize("second", list({VALUES[1]!r}))
    @pytest.mark.parametrize("third", list({VALUES[2]!r}))
    def test_product(accelerator, first, second, third): pass

    @pytest.mark.one_device
    def test_alike(accelerator): pass

    def test_unmarked(accelerator): pass

    def test_on_the_cpu(): pass
"""


@pytest.fixture
def select(pytester, monkeypatch):
    def run(*flags, present=None):
        monkeypatch.setattr(selection, "is_present", lambda kind: kind == present)
        monkeypatch.setattr(plugin, "_real_device", str)
        _, calls = pytester.inline_genitems(pytester.makepyfile(TESTS), "-p", "tests.selection", *flags)
        found = {}
        for item in calls.getcall("pytest_collection_finish").session.items:
            values = item.callspec.params if hasattr(item, "callspec") else {}
            case = tuple(values.get(name) for name in ("first", "second", "third"))
            found.setdefault((item.originalname, values.get("accelerator")), set()).add(case)
        return found

    return run


def list_pairs(cases):
    return {pair for case in cases for pair in combinations(case, 2)}


@pytest.mark.parametrize(("present", "first", "second"), [(None, "mps", "cuda"), ("mps", "cuda", "mps")])
def test_every_two_values_meet_on_one_device_and_each_value_runs_on_the_other(select, present, first, second):
    found = select(present=present)
    assert list_pairs(found["test_product", first]) == list_pairs(product(*VALUES))
    assert set().union(*found["test_product", second]) == set("".join(VALUES))
    assert len(found["test_product", first]) < 20 and len(found["test_product", second]) == 5
    assert ("test_alike", first) in found and ("test_alike", second) not in found
    assert ("test_unmarked", second) in found


@pytest.mark.parametrize("flag", ["--exhaustive", "--accelerator=cuda"])
def test_an_exhaustive_run_and_a_real_device_have_every_case(select, flag):
    found = select(flag)
    assert found["test_product", "cuda"] == set(product(*VALUES))
    assert ("test_alike", "cuda") in found


def test_the_hardware_script_gets_every_test_of_the_real_device_in_pairs_and_no_other(select):
    found = select("--accelerator=cuda", "--accelerator-only")
    assert set(found) == {(name, "cuda") for name in ("test_product", "test_alike", "test_unmarked")}
    assert list_pairs(found["test_product", "cuda"]) == list_pairs(product(*VALUES))
    assert len(found["test_product", "cuda"]) < 20
