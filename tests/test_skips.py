"""A missing library is a skip with its reason, unless the run insists on all of them."""

from pathlib import Path

import pytest

pytest_plugins = ["pytester"]


@pytest.mark.parametrize(
    ("flags", "outcomes", "reason"),
    [
        ([], {"skipped": 3}, "no wheel"),
        (["--require-libraries"], {"skipped": 1, "failed": 1, "errors": 1}, "was given"),
    ],
)
def test_a_missing_library(pytester, flags, outcomes, reason):
    pytester.makeconftest(Path(__file__).with_name("conftest.py").read_text().replace("gc.freeze()", "pass"))
    pytester.makepyfile(
        test_module="import pytest; pytest.importorskip('no_such_library')",
        test_functions="""
            import pytest
            def test_library(): pytest.importorskip("no_such_library")
            def test_other(): pytest.skip("for another reason")
        """,
    )
    result = pytester.runpytest("-rs", "--continue-on-collection-errors", *flags)
    result.assert_outcomes(**outcomes)
    result.stdout.fnmatch_lines([f"*no_such_library*{reason}*"])
