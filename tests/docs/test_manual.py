"""The manual's examples work, its links lead somewhere, and it stays short."""

import re
from pathlib import Path

import pytest

import actbench
from tests.docs.examples import NEEDS_EXTRAS, ROOT, Reader, blocks, checkout  # noqa: F401
from tests.training.test_checkpoints import pack_of, trained

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "results/README.md"]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/reference/*.md"))]
WITH_EXAMPLES = [page for page in MANUAL if blocks(page.read_text(encoding="utf-8"))]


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
    if page.stem == "activations":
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


def test_the_readme_links_to_every_page():
    linked = {ROOT / file for file in re.findall(r"\]\(([^)#\s]+)", PAGES[0].read_text(encoding="utf-8"))}
    assert set(PAGES[1:]) <= linked


def test_the_pages_that_the_code_names_exist():
    files = [file for folder in ("actbench", "configs", "scripts", "tests") for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_has_at_most_24_000_words():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL) <= 24_000
