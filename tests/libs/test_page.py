"""The samples of the page on env families run."""

import pytest

from tests import test_docs


def test_its_samples_run_in_order(mps, tmp_path, monkeypatch):
    pytest.importorskip("mpe2")
    test_docs.test_a_page_s_samples_run_in_order(mps.device, "docs/families.md", tmp_path, monkeypatch)
