import csv
import io
import json

import pytest
from scipy import stats

from actbench.analysis.hidden import largest_activations
from actbench.analysis.results import Analysis
from actbench.records.runs import Deployment, SiteOutputs
from actbench.report import render
from actbench.report.frames import Frames
from scripts.support.synthetic import Fake, edited, make_study

UNMEASURED = make_study(Fake("relu", (0.5, 0.6, 0.7), True), Fake("old", (0.5, 0.6, 0.8)), tuned=False)
INCREASES = (0.01, 0.02, 0.06)


def measured(**last):
    """The first arm has measurements, and `last` changes those of its last seed."""
    study, trial = UNMEASURED, UNMEASURED.manifest.arms[0].swap
    for index, seed in enumerate(study.manifest.settings.seeds):
        sites = [
            SiteOutputs(site="first", sparsity=0.2, largest=10 + index, kurtosis=4),
            SiteOutputs(site="<second>", sparsity=0.6, largest=5, kurtosis=30 * (index + 1)),
        ]
        fields = {"n": 200, "sites": sites, "loss": index, "int8_loss": index + INCREASES[index], "fp8_loss": index}
        found = Deployment(**fields | (last if index == 2 else {}))
        probes = study.runs[trial.run_id(seed)].probes.model_copy(update={"deployment": found})
        study = edited(study, trial.run_id(seed), probes=probes)
    return study


def test_the_rows_hold_means_over_seeds_and_paired_increases():
    study = measured()
    report, frames = json.loads(render(study, "json")), Frames(study)
    relu, old = report["arms"]
    names = ("deployment_seeds", "sparsity", "largest_activation", "kurtosis", "unrounded_loss", "int8_loss")
    assert [relu[name] for name in names] == pytest.approx([3, 0.4, 11, 60, 1, 1.03])
    interval = stats.ttest_1samp(INCREASES, 0).confidence_interval()
    assert [relu["int8_increase"][end] for end in ("low", "high")] == pytest.approx(list(interval))
    assert [old[name] for name in (*names, "fp8_increase")] == [0, *[None] * 6]
    assert [(row["site"], row["largest_activation"]) for row in report["sites"]] == [("first", 11), ("<second>", 5)]
    assert list(frames.sites["kurtosis"]) == [4, 60]
    assert list(frames.runs.largest_activation.dropna()) == [10, 11, 12]
    assert float(next(csv.DictReader(io.StringIO(render(study, "csv"))))["int8_increase"]) == pytest.approx(0.03)
    assert list(largest_activations(Analysis(study).groups[0].cells[0]).values()) == [10, 11, 12]


@pytest.mark.parametrize("format", ["text", "md", "latex"])
def test_the_table_is_there_only_if_some_run_was_measured(format):
    assert "hidden activations" not in render(UNMEASURED, format)
    text = render(measured(), format)
    assert "+0.03" in text
    assert "0 of 3 for old" in text
    assert any(line.count("n/a") == 6 and "old" in line for line in text.splitlines())


def test_no_figure_stands_on_only_some_sites_or_on_only_the_seeds_that_survived_rounding():
    broken, unseen = (Frames(measured(**last)) for last in ({"int8_loss": None}, {"unseen_sites": True}))
    assert broken.arms.int8_increase.isna().all()
    assert broken.arms.fp8_increase[0] == 0
    assert unseen.arms.largest_activation.isna().all()
    assert len(unseen.sites) == 2
    assert "cannot be seen" in unseen.report("md")
    assert list(Frames(UNMEASURED).sites) == list(unseen.sites)
