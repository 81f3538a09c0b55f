"""The manual's samples run, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", ["docs/envs.md", "docs/errors.md", "docs/spaces.md", "docs/collectors.md", "docs/engine.md", "README.md"]
)
def test_a_page_s_samples_run_in_order(accelerator, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert samples
    exec(compile("\n".join(samples), page, "exec"), {})


@pytest.mark.one_device
@pytest.mark.parametrize(
    "page",
    [
        "docs/normalisation.md",
        "docs/data.md",
        "docs/wrappers.md",
        "docs/porting.md",
        "docs/resuming.md",
        "docs/update.md",
    ],
)
def test_a_training_page_s_samples_run_in_order(accelerator, page, tmp_path, monkeypatch):
    test_a_page_s_samples_run_in_order(accelerator, page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_s_links_exist(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
