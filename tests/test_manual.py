"""The manual's code runs, and what it names exists."""

import re
from pathlib import Path

import pytest

import shardwise
from harness import run
from manual import DOCS

ROOT = DOCS.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]


def run_page(rank, world, page):
    names = {"__name__": "manual"}
    for block in re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S):
        exec(compile(block, page, "exec"), names)
    return shardwise.describe(names["model"])


@pytest.mark.parametrize("page", ["README.md", "docs/sharding.md", "docs/divergent.md", "docs/memory.md"])
def test_the_code_runs_on_two_ranks(page):
    assert all("over 2 of 2 ranks" in table for table in run(run_page, page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_the_reference_every_public_name():
    readme, reference = (ROOT / "README.md").read_text(), (DOCS / "reference.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"docs/{page.name}" not in readme] == []
    assert [name for name in shardwise.__all__ if f"`{name}`" not in reference] == []


def test_the_errors_page_quotes_messages_that_the_source_has():
    source = "".join(path.read_text() for path in Path(shardwise.__file__).parent.rglob("*.py"))
    source = re.sub(r'"\s+f?"', "", source)  # messages that go on in the next line
    ours = (DOCS / "errors.md").read_text().partition("## From torch")[0]
    quotes = [quote for cell in re.findall(r"^\| (`.*?) \|", ours, re.M) for quote in re.findall("`(.*?)`", cell)]
    assert len(quotes) > 20
    assert [quote for quote in quotes if re.sub(r" \(.*|^rank 2 ", "", quote) not in source] == []
