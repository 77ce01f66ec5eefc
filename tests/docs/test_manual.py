"""The manual's examples work, and its links lead somewhere."""

import contextlib
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import pytest

import actbench
from actbench.config import loading
from actbench.plugins import load_plugins
from tests.docs.examples import ROOT, Reader, blocks, made_small
from tests.training.test_checkpoints import pack_of, trained

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "results/README.md"]


def name_of(page):
    return str(page.relative_to(ROOT))


@contextlib.contextmanager
def shrinking():
    """A config is validated as it is written, and only then made small."""
    as_written = loading.validate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "validate", lambda *arguments: made_small(as_written(*arguments)))
        yield


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The configs and results of a checkout, beside the files of a reader's own that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", "configs")
    Path("results").symlink_to(ROOT / "results")
    Path("speeches").mkdir()
    for name in sorted(topics)[:40]:
        Path(f"speeches/{name}.txt").write_text(topics[name][:3000], encoding="utf-8")
    rng = np.random.default_rng(0)
    table = {"mass": rng.normal(size=600), "year": rng.integers(2007, 2010, 600), "species": ["a", "b", "c"] * 200}
    for name in ("measurements.csv", "penguins.csv"):
        pd.DataFrame(table).to_csv(name, index=False)
    scores = {"activation": ["relu", "mine"] * 3, "seed": [0, 0, 1, 1, 2, 2], "score": rng.uniform(size=6)}
    pd.DataFrame(scores).to_csv("scores.csv", index=False)
    yield
    load_plugins([])


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compilation", "checkout")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page.read_text(encoding="utf-8"))], ids=name_of)
def test_the_examples_work(page, small):
    if page.stem == "study-folder":
        trained(pack_of(small), Path("runs/stopped/checkpoints/run").resolve(), stop_at=20)
    reader = Reader(page, shrinking)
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
