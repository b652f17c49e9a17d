"""The documentation's code runs, its links lead somewhere, and its reference is current."""

import re
import runpy

import pytest

from processes import ROOT, run_code

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_the_code_runs(page, tmp_path):
    run_code(code_of(page), cwd=tmp_path)


def test_the_reproducer_shows_the_fault_only_without_the_patch():
    code, fine = code_of(ROOT / "docs" / "host-patch.md"), "0 of 50 runs were wrong\n"
    assert run_code(code, MALLOC_PERTURB_="165").stdout == fine
    assert run_code(code, MALLOC_PERTURB_="165", MXOPS_HOST_PATCH="0").stdout != fine


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_reference_is_current():
    tool = runpy.run_path(str(ROOT / "tools" / "reference.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run python tools/reference.py"
