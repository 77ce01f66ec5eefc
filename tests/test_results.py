"""The shipped studies open, belong to their configs, and say what the pages say."""

import json
import re
import runpy
from pathlib import Path

import pytest

import actbench
from actbench.config import load_config
from actbench.config.defaults import DEFAULTS

ROOT = Path(__file__).parents[1]
WRITER = runpy.run_path(str(ROOT / "scripts" / "write_results.py"))
PAGE = WRITER["PAGE"].read_text(encoding="utf-8")
FOLDERS = sorted(file.parent for file in (ROOT / "results").glob("*/study.json"))
REPRODUCTIONS = ("mnist1d", "nanogpt", "fashion_mnist", "rational")
every_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def config_of(folder):
    return ROOT / "configs" / f"{'reproduce_' * (folder.name in REPRODUCTIONS)}{folder.name}.py"


def test_the_tables_are_those_of_the_records():
    assert WRITER["current"](PAGE) == PAGE, "run scripts/write_results.py"
    readme = WRITER["FRONT_PAGE"].read_text(encoding="utf-8")
    assert WRITER["current_front"](readme) == readme, "run scripts/write_results.py"
    assert {folder.name for folder in FOLDERS} == {"quickstart", *WRITER["BLOCKS"]}


def test_the_reproductions_meet_the_published_figures():
    arms = actbench.load(ROOT / "results/mnist1d").arms.drop_duplicates("model").sort_values("test_accuracy")
    assert list(arms.params) == [410, 15_210, 5_210]
    assert list(arms.test_accuracy) == pytest.approx([0.316, 0.654, 0.934], abs=0.015)
    (arm,) = actbench.load(ROOT / "results/nanogpt").arms.itertuples()
    assert (arm.params, arm.seeds, arm.val_loss) == (804_096, 3, pytest.approx(1.88, abs=0.04))
    arms = actbench.load(ROOT / "results/fashion_mnist").arms.query("stage == 'swap'")
    assert list(arms.seeds) == [5] * 6
    for arm in arms.itertuples():
        assert min(abs(100 * arm.test_accuracy - theirs) for theirs in WRITER["UVA"][arm.activation]) < 1


@every_folder
def test_a_study_is_whole_and_asks_its_configs_question(folder):
    results, settings = actbench.load(folder), load_config(config_of(folder)).settings
    report = json.loads(results.report("json"))
    assert report["complete"]
    assert report["test_looks"] <= 1
    stored = results.study.manifest.settings
    assert stored.data.source == Path(settings.data.source).name
    assert (stored.models, stored.activations) == (settings.models, settings.activations)
    assert (folder / "report.md").read_text(encoding="utf-8") == results.report("md"), "write it with actbench report"


@pytest.mark.parametrize("name", REPRODUCTIONS)
def test_a_reproduction_leaves_nothing_of_its_recipe_to_the_defaults(name):
    config, stored = load_config(config_of(ROOT / "results" / name)), actbench.load(ROOT / "results" / name).study
    family, data = config.settings.models[-1].partition("(")[0], stored.manifest.data
    facts = {"family": family, "task": data.task, "source": "text" if data.task == "language" else None}
    today, then = config.under(DEFAULTS, facts).settings, stored.manifest.settings
    assert (today.init, today.seeds, today.train.warmup) == (then.init, then.seeds, then.train.warmup)
    apart = {"warmup_steps", "eval_share"}  # The second limits validation, which selects nothing in these.
    assert today.train.model_dump(exclude=apart) == then.train.model_dump(exclude=apart)
    for key in ("tokenizer", "split", "val_fraction", "max_held_out"):
        assert getattr(today.data, key) == getattr(then.data, key)


@pytest.mark.parametrize("name", REPRODUCTIONS)
def test_a_config_opens_with_figures_from_its_table(name):
    opening = config_of(ROOT / "results" / name).read_text().split('"""')[1]
    quoted = re.findall(r"\d+\.\d+", re.search(r"^Result: (.*?)^Data: ", opening, re.M | re.S)[1])
    table = PAGE.partition(f"<!-- {name} -->")[2].partition("<!-- end -->")[0]
    assert quoted
    assert set(quoted) <= set(re.findall(r"\d+\.\d+", table))


@pytest.mark.parametrize(("page", "name"), [("docs/studies.md", "quickstart"), ("docs/method.md", "ladder")])
def test_a_page_quotes_a_shipped_finding(page, name):
    (quoted,) = re.findall(r"```text\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    assert " ".join(quoted.split()) in " ".join(actbench.load(ROOT / "results" / name).report().split())


def test_the_ladder_is_wide_tuned_and_answered():
    ladder = actbench.load(ROOT / "results/ladder")
    tuned, speedups = ladder.arms.query("stage == 'tuned'"), ladder.speedups
    assert speedups.flops.max() / speedups.flops.min() >= 30
    assert tuned.edge.isna().all()
    assert (tuned.groupby("rung").trials.nunique() == 1).all()
    assert set(ladder.decisions.standing) == {"confirmatory"}
    assert speedups[["compute", "time"]].notna().to_numpy().sum() == 2 * 3 * 2 * 4
    assert ladder.trends.slope.notna().sum() == 3 * 2


def test_the_ladders_scores_give_its_compute_speed_ups_again_and_time_stays_out_of_their_sentence():
    ladder = actbench.load(ROOT / "results/ladder")
    judged = actbench.judge(ladder.scores, ["gelu", "swiglu"], 0.01, higher_is_better=False)
    assert list(judged.speedups.compute) == pytest.approx(list(ladder.speedups.compute))
    assert judged.speedups.note.str.contains("measured time").all()
    assert not judged.trends.sentence.str.contains("measured time").any()


def test_the_folders_are_small_and_hold_no_weights_and_no_paths():
    files = [path for path in (ROOT / "results").rglob("*") if path.is_file()]
    assert sum(file.stat().st_size for file in files) < 20e6
    assert {file.suffix for file in files} <= {".json", ".jsonl", ".npz", ".md", ".svg", ".jpg", ".txt", ".tex", ".csv"}
    assert all(file.name.startswith("test-") for file in files if file.suffix == ".npz")
    assert not [
        file for file in files if file.suffix == ".json" and re.search(rb'["\s](/|\.\./|~)\w', file.read_bytes())
    ]
    assert all(any(folder.glob("*.svg")) for folder in FOLDERS)
