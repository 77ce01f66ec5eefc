"""Verdicts on scores that were trained elsewhere."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import CompareMeans, DescrStatsW, ttost_paired
from typer.testing import CliRunner

import actbench
from actbench.cli.app import app
from actbench.errors import InputError
from actbench.report.frames import Frames
from scripts.support.synthetic import BASE, CLOSE, STRONG, Fake, make_study, save
from tests.analysis.test_settling import studied

SCORES = {"relu": BASE, "close": CLOSE, "strong": STRONG}
PAIRED = ["activation", "baseline", "difference", "low", "high", "p", "p_holm", "p_equivalent_holm", "verdict", "pairs"]
JSON = ["--higher-is-better", "--format", "json"]


def table(scores=SCORES, **columns):
    rows = [(name, seed, score) for name, own in scores.items() for seed, score in enumerate(own)]
    return pd.DataFrame(rows, columns=["activation", "seed", "score"]).assign(**columns)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def judged_file(file, *options):
    return json.loads(command("judge", file, "--baseline", "relu", "--margin", 0.005, *JSON, *options))


def test_paired_comparisons_agree_with_statsmodels_in_any_order_of_rows():
    found = actbench.judge(table().sample(frac=1, random_state=0), ["relu"], 0.005, True).comparisons.set_index(
        "activation"
    )
    tests = {name: DescrStatsW(np.subtract(SCORES[name], BASE)) for name in ("close", "strong")}
    adjusted = multipletests([test.ttest_mean()[1] for test in tests.values()], method="holm")[1]
    agrees = multipletests(
        [ttost_paired(np.array(SCORES[n]), np.array(BASE), -0.005, 0.005)[0] for n in tests], method="holm"
    )[1]
    for index, (name, test) in enumerate(tests.items()):
        row = found.loc[name]
        assert (row.low, row.high) == pytest.approx(test.tconfint_mean())
        assert (row.p_holm, row.p_equivalent_holm) == pytest.approx((adjusted[index], agrees[index]))


def test_arms_that_share_no_seeds_get_welchs_test_and_are_told_so():
    frame = table({"relu": BASE, "strong": STRONG[:4]})
    frame.loc[frame.activation == "strong", "seed"] += 10
    results = actbench.judge(frame, "relu", 0.005, True, missing_at_random=True)
    (row,) = results.comparisons.itertuples()
    means = CompareMeans(DescrStatsW(np.array(STRONG[:4])), DescrStatsW(np.array(BASE)))
    assert (row.low, row.high) == pytest.approx(means.tconfint_diff(usevar="unequal"))
    assert (row.p, row.method) == (pytest.approx(means.ttest_ind(usevar="unequal")[1]), "welch")
    assert all("Welch" in results.report(format) for format in ("text", "md", "latex", "html"))


@pytest.mark.slow
def test_a_studys_exported_scores_repeat_its_comparisons(tmp_path):
    fakes = [
        Fake("relu", BASE, True),
        Fake("gelu", BASE[::-1], True),
        Fake("close", CLOSE),
        Fake("wild", (None, *STRONG[1:])),
    ]
    study = make_study(*fakes, tested=True)
    command("export", save(study, tmp_path / "study"))
    found = json.loads(
        command(
            "judge",
            tmp_path / "study/export/data/scores.csv",
            "--baseline",
            "relu",
            "gelu",
            "--margin",
            0.005,
            *JSON,
        )
    )
    own = json.loads(Frames(study).report("json"))
    deciding = [row for row in own["comparisons"] if (row["stage"], row["split"]) == ("tuned", "test")]
    assert [[row[key] for key in PAIRED] for row in found["comparisons"]] == [
        [row[k] for k in PAIRED] for row in deciding
    ]
    assert found["decisions"][1]["finding"] == own["decisions"][1]["finding"] == "unsettled"
    assert found.keys() == own.keys()
    assert all(found[key][0].keys() == own[key][0].keys() for key in ("decisions", "arms", "comparisons", "runs"))
    assert (found["arms"][0]["params"], found["arms"][0]["learning_rate"], found["test_looks"]) == (None, None, None)


def test_a_sequential_study_is_repeated_at_its_own_levels():
    own = Frames(studied([20, -1.5, 0], margin=1.2).study)
    found = actbench.judge(own.scores, ["0"], 1.2, higher_is_better=False, settle_at=[5, 10, 20, 40])
    deciding = own.comparisons.query("stage == 'tuned' and split == 'test'").reset_index()
    assert deciding.pairs.nunique() > 1
    pd.testing.assert_frame_equal(found.comparisons[PAIRED], deciding[PAIRED])


def test_findings_follow_the_direction_and_the_step_time_and_say_what_was_not_checked():
    assert list(actbench.judge(table(), ["relu"], 0.05, True).decisions.finding) == ["ties", "wins"]
    assert list(actbench.judge(table(), ["relu"], "7%", higher_is_better=False).decisions.finding) == ["ties", "loses"]
    for seconds, finding in ((1.05, "wins"), (1.26, "unsettled"), (2, "too costly")):
        noisy = np.r_[np.ones(10), np.full(5, seconds)] * np.random.default_rng(0).uniform(0.99, 1.01, 15)
        results = actbench.judge(table(step_seconds=noisy), ["relu"], 0.05, True, max_time_ratio=1.25)
        assert results.decisions.finding[1] == finding
        assert actbench.judge(table(step_seconds=noisy), ["relu"], 0.05, True).decisions.finding[1] == "wins"
    assert all(words in " ".join(results.report().split()) for words in ("equal tuning", "ledger"))


def test_one_seed_is_unsettled_with_the_cause():
    (row,) = actbench.judge(table({"relu": [0.7], "gelu": [0.1]}), ["relu"], 0.01, True).decisions.itertuples()
    assert (row.finding, "One seed gives no interval" in row.reasons) == ("unsettled", True)


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (pd.concat([table(), table()[6:7]], ignore_index=True), "row 15: close has seed 1 twice, first on row 6"),
        (table().drop(columns="seed"), "no column 'seed'"),
        (table()[5:], "does not hold the baseline"),
        (table()[:5], "a baseline and another activation"),
        (table()[:0], "0 rows"),
        (
            table({"relu": BASE, "gelu": (0.7, np.nan, 0.7)}),
            "row 6, column 'score': the score is missing or not finite",
        ),
        (table({"relu": BASE, "gelu": (0.7, -np.inf)}), "missing or not finite"),
        (table({"relu": BASE, "gelu": (0.7, "70%")}), "row 6, column 'score'"),
        (table(score="good"), "'good' is not a number"),
        (table(model=["a"] * 10 + ["b"] * 5), "baseline relu for the model b"),
        (table(seed=[None, *range(14)]), "the seed is missing"),
        (table(step_seconds=0), "step_seconds must be above 0"),
    ],
)
def test_a_table_that_makes_no_comparison_is_refused_with_the_cause(frame, words):
    with pytest.raises(InputError, match=words):
        actbench.judge(frame, ["relu"], 0.005, True)


def test_a_score_that_is_not_finite_counts_as_a_diverged_run_when_it_is_given_one():
    results = actbench.judge(table({"relu": BASE, "wild": (np.nan, *STRONG[1:])}), ["relu"], 0.005, True, diverged=0.1)
    assert results.arms.test_score[1] == pytest.approx(np.mean([0.1, *STRONG[1:]]))
    assert (results.arms.diverged[1], "count as diverged" in results.warnings[0]) == (1, True)
    assert results.decisions.finding[0] == "unsettled"


def test_a_lead_that_is_shown_to_be_under_the_margin_is_no_better():
    behind = np.add(BASE, [0.0, -0.06, -0.01, -0.05, 0.0])
    low, high = DescrStatsW(behind - BASE).tconfint_mean()
    assert low < -0.02 < 0 < high < 0.02
    assert list(actbench.judge(table({"relu": BASE, "behind": behind}), "relu", 0.02, True).decisions.finding) == [
        "no better"
    ]


@pytest.mark.parametrize("unit", [1e-13, 1e13])
def test_no_finding_or_speed_up_depends_on_the_unit(unit):
    frame = pd.concat([ladder_table().assign(model="ladder"), ladder_table().assign(model="twin", score=2.0)])
    frame.loc[frame.model == "twin", "score"] += np.random.default_rng(0).normal(0, 1e-4, 32)
    plain, scaled = (actbench.judge(frame.assign(score=frame.score * u), "relu", "0.1%", False) for u in (1, unit))
    assert list(scaled.decisions.finding) == list(plain.decisions.finding) == ["wins"] * 4 + ["ties"] * 4
    assert list(scaled.trends.trend) == list(plain.trends.trend)
    assert list(scaled.speedups.compute[:4]) == pytest.approx(list(plain.speedups.compute[:4]))
    assert scaled.warnings == plain.warnings


def test_names_that_differ_only_in_their_spelling_get_a_warning():
    frame = table({"relu": BASE, "ReLU": CLOSE})
    assert "'relu' and 'ReLU' are kept apart" in actbench.judge(frame, ["relu"], 0.005, True).warnings[0]


def test_tables_as_people_save_them_give_the_same_verdicts(tmp_path):
    frame = table().replace("close", "NA")
    frame.to_csv(tmp_path / "clean.csv", index=False)
    frame.set_index(["activation", "seed"]).to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.assign(seed=frame.seed * 1.0).to_csv(tmp_path / "a.tsv.gz", sep="\t")
    excel = frame.rename(columns=str.title).to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    (tmp_path / "excel.csv").write_text(f"My results;;\r\n{excel};;\r\n", "utf-8-sig", newline="")
    clean = judged_file(tmp_path / "clean.csv")["comparisons"]
    assert clean[0]["activation"] == "NA"
    for name, *options in (["a.parquet"], ["a.jsonl"], ["a.tsv.gz"], ["excel.csv", "--decimal", ","]):
        assert judged_file(tmp_path / name, *options)["comparisons"] == clean, name
    with pytest.raises(InputError, match="--decimal"):
        judged_file(tmp_path / "excel.csv")


def ladder_table():
    """Marin's fitted law for a baseline, and a candidate that is worth 1.2 times its compute."""
    rng = np.random.default_rng(0)
    rows = [
        (f"<{rung}>", name, seed, flops, seconds, 1.6 + 88 * (worth * flops) ** -0.0941 + rng.normal(0, 5e-4))
        for rung, flops in (("c", 1e19), ("a", 1e17), ("d", 1e20), ("b", 1e18))
        for name, worth, seconds in (("relu", 1, 1.0), ("=my $unit$", 1.2, 1.1))
        for seed in range(4)
    ]
    return pd.DataFrame(rows, columns=["rung", "activation", "seed", "flops", "step_seconds", "score"])


def test_rungs_and_flops_give_speed_ups_and_rungs_alone_say_what_is_missing():
    results = actbench.judge(ladder_table(), ["relu"], 0.001, higher_is_better=False)
    assert list(results.speedups.rung) == ["<a>", "<b>", "<c>", "<d>"]
    assert list(results.speedups.compute) == pytest.approx([1.2] * 4, rel=0.01)
    assert list(results.speedups.time) == pytest.approx([1.2 / 1.1] * 4, rel=0.01)
    assert list(results.trends.trend) == ["holds"]
    bare = actbench.judge(ladder_table().drop(columns="flops"), ["relu"], 0.001, higher_is_better=False)
    assert (len(bare.speedups), list(bare.decisions.finding), "flops column" in bare.warnings[0]) == (
        0,
        ["wins"] * 4,
        True,
    )
    beyond = actbench.judge(ladder_table().query("rung != '<d>' or activation != 'relu'"), ["relu"], 0.001, False)
    assert (beyond.speedups.extrapolated.iloc[-1], beyond.decisions.finding.iloc[-1]) == (True, "unsettled")


@pytest.mark.slow
def test_every_format_and_the_figures_are_written_without_jax(tmp_path):
    ladder_table().to_csv(tmp_path / "scores.csv", index=False)
    script = """
import sys
from actbench.cli.app import app
arguments = "judge scores.csv --baseline relu --margin 0.001 --lower-is-better".split()
for options in (["--export", "out"], ["--format", "csv"]):
    app([*arguments, *options], standalone_mode=False)
assert not {"jax", "flax"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    assert {"scaling.pdf", "speedup-compute-relu.svg"} <= {file.name for file in tmp_path.rglob("figures/*/*")}
    assert "<a>" not in (tmp_path / "out/report.html").read_text("utf-8")
    assert "'=my $unit$" in (tmp_path / "out/data/speedups.csv").read_text("utf-8")
