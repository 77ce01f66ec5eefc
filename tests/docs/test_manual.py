"""The manual's examples work, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import actbench
from tests.docs.examples import NEEDS_EXTRAS, ROOT, Reader, blocks, checkout  # noqa: F401
from tests.training.test_checkpoints import pack_of, trained

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "results/README.md"]
WITH_EXAMPLES = [page for page in PAGES if blocks(page.read_text(encoding="utf-8"))]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation", "checkout")
@pytest.mark.parametrize("page", [page for page in WITH_EXAMPLES if page.stem not in NEEDS_EXTRAS], ids=name_of)
def test_the_examples_work(page, small):
    if page.stem == "study-folder":
        trained(pack_of(small), Path("runs/stopped/checkpoints/run").resolve(), stop_at=20)
    reader = Reader(page)
    reader.follow()
    if page.stem == "tutorial":
        assert {"design", "check", "inspect", "probe", "plan", "run", "test"} <= set(reader.ran)
        assert "test" in set(actbench.load("runs/soft").comparisons.split)


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
