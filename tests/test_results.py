"""The shipped studies open, belong to their configs, and say what the pages say."""

import json
import re
import runpy
from pathlib import Path

import pytest

import actbench
from actbench.config import load_config

ROOT = Path(__file__).parents[1]
WRITER = runpy.run_path(str(ROOT / "scripts" / "write_results.py"))
PAGE = WRITER["PAGE"].read_text(encoding="utf-8")
FOLDERS = sorted(file.parent for file in (ROOT / "results").glob("*/study.json"))
every_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def config_of(folder):
    (config,) = (
        path for path in (ROOT / "configs").glob("*.py") if path.stem.removeprefix("reproduce_") == folder.name
    )
    return config


def test_the_tables_are_those_of_the_records():
    assert WRITER["current"](PAGE) == PAGE, "run scripts/write_results.py"
    assert {folder.name for folder in FOLDERS} == {"quickstart", *WRITER["BLOCKS"]}


def test_the_reproductions_meet_the_published_figures():
    arms = actbench.load(ROOT / "results/mnist1d").arms.drop_duplicates("model").sort_values("test_accuracy")
    assert list(arms.params) == [410, 15_210, 5_210]
    assert list(arms.test_accuracy) == pytest.approx([0.316, 0.654, 0.934], abs=0.015)
    (arm,) = actbench.load(ROOT / "results/nanogpt").arms.itertuples()
    assert (arm.params, arm.seeds, arm.val_loss) == (804_096, 3, pytest.approx(1.88, abs=0.04))


@every_folder
def test_a_study_is_whole_and_is_its_configs(folder):
    results, settings = actbench.load(folder), load_config(config_of(folder)).settings
    report = json.loads(results.report("json"))
    assert report["complete"]
    assert report["test_looks"] <= 1
    written = settings.model_dump()
    written["data"]["source"] = Path(settings.data.source).name
    assert results.study.manifest.settings.model_dump() == written
    assert (folder / "report.md").read_text(encoding="utf-8") == results.report("md"), "write it with actbench report"


@pytest.mark.parametrize("name", WRITER["BLOCKS"])
def test_a_config_opens_with_figures_from_its_table(name):
    opening = config_of(ROOT / "results" / name).read_text().split('"""')[1]
    quoted = re.findall(r"\d+\.\d+", re.search(r"^Result: (.*?)^Data: ", opening, re.M | re.S)[1])
    table = PAGE.partition(f"<!-- {name} -->")[2].partition("<!-- end -->")[0]
    assert quoted
    assert set(quoted) <= set(re.findall(r"\d+\.\d+", table))


def test_the_readme_quotes_the_quickstart():
    quoted = re.search(r"```\n(Activations on .*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)[1]
    assert quoted.split() == actbench.load(ROOT / "results/quickstart").report().split()


def test_the_folders_are_small_and_hold_no_weights_and_no_paths():
    files = [path for path in (ROOT / "results").rglob("*") if path.is_file()]
    assert sum(file.stat().st_size for file in files) < 20e6
    assert {file.suffix for file in files} <= {".json", ".jsonl", ".npz", ".md", ".svg", ".jpg"}
    assert all(file.name.startswith("test-") for file in files if file.suffix == ".npz")
    assert not [
        file for file in files if file.suffix == ".json" and re.search(rb'["\s](/|\.\./|~)\w', file.read_bytes())
    ]
    assert all(any(folder.glob("*.svg")) for folder in FOLDERS)
