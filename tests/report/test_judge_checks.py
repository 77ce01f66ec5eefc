"""What `judge` checks in a table. Each refusal's advice is followed, and must lead to the right finding."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import actbench
from actbench.analysis.paired import z_boundaries
from actbench.cli.app import app
from actbench.errors import InputError
from actbench.report.export import paper

NOISE = np.random.default_rng(0).normal(0, 0.001, (2, 10))
HIGHER, LOWER = "--higher-is-better --margin 0.005", "--lower-is-better --margin 0.005"


def table(relu=0.70, mine=0.80, seeds=10, **columns):
    """Return the rows of relu and then those of mine, whose scores have these means and a noise of 0.1%."""
    rows = [
        (name, seed, mean * (1 + NOISE[index, seed]))
        for index, (name, mean) in enumerate({"relu": relu, "mine": mine}.items())
        for seed in range(seeds)
    ]
    return pd.DataFrame(rows, columns=["activation", "seed", "score"]).assign(**columns)


def by_arm(relu, mine):
    return np.repeat([relu, mine], 10)


def changed(frame, rows, **cells):
    frame = frame.astype(dict.fromkeys(cells, object))
    for column, value in cells.items():
        frame.loc[rows, column] = value
    return frame


class Judge:
    """Runs the command on a DataFrame or on the text of a CSV file."""

    def __init__(self, folder):
        self.file = folder / "scores.csv"

    def __call__(self, scores, options=HIGHER):
        self.file.write_text(scores if isinstance(scores, str) else scores.to_csv(index=False), "utf-8")
        arguments = ["judge", str(self.file), "--baseline", "relu", "--format", "json", *shlex.split(options)]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    def finding(self, scores, options=HIGHER):
        return self(scores, options)["decisions"][0]["finding"]

    def refusal(self, scores, options=HIGHER):
        with pytest.raises(InputError) as caught:
            self(scores, options)
        return str(caught.value)


@pytest.fixture
def judge(tmp_path):
    return Judge(tmp_path)


def advised(option, message):
    """Return an option with its value, as the message spells it."""
    return " ".join(re.findall(rf"{option} (?:'[^']*'|,|[^\s;]+?(?=[.;,]?(?:\s|$)))", message.splitlines()[0]))


# The direction


def test_the_direction_has_no_default(judge):
    losses = table(1.82, 2.14)
    for options in ("", "--higher-is-better --lower-is-better"):
        assert "exactly one of --higher-is-better" in judge.refusal(losses, f"--margin 0.01 {options}")
    assert [judge.finding(losses, options) for options in (LOWER, HIGHER)] == ["loses", "wins"]
    with pytest.raises(InputError, match="higher_is_better=False for a loss"):
        actbench.judge(losses, "relu", 0.01)
    with pytest.raises(InputError, match="higher_is_better=False for a loss"):
        actbench.compare(losses.score[10:].to_numpy(), losses.score[:10])
    assert actbench.compare(losses.score[10:].to_numpy(), losses.score[:10], higher_is_better=False).verdict == "worse"


# Unfinished runs


def test_pruned_runs_of_the_baseline_give_no_win(judge):
    whole = table(0.8, 0.8, state="COMPLETE", steps=1000)
    pruned = changed(whole, range(6), state="PRUNED", steps=200, score=0.65)
    message = judge.refusal(pruned)
    assert "line 2, column 'state': 'PRUNED' does not mark a finished run (6 of 20 rows)" in message
    kept = f"{HIGHER} {advised('--where', message)}"
    report = judge(pruned, kept)
    assert (report["decisions"][0]["finding"], report["comparisons"][0]["pairs"]) == ("unsettled", 4)
    assert "Only the rows where state is COMPLETE are judged: 14 of 20." in report["warnings"]
    assert judge.finding(pruned, f"{kept} --missing-at-random") == judge.finding(whole) == "ties"


@pytest.mark.parametrize(
    ("column", "finished", "unfinished"),
    [
        ("State", "finished", "crashed"),
        ("status", "FINISHED", "RUNNING"),
        ("state", "TrialState.COMPLETE", "TrialState.FAIL"),
        ("job_state", "COMPLETED", "CANCELLED by 1234"),
        ("status", "all done", "stopped"),
        ("status", 0, 137),
        ("state", "finished", ""),
        ("done", True, False),
        ("sys/state", "Finished", "Killed"),
        ("failed", False, True),
    ],
)
def test_one_unfinished_run_does_not_cost_a_win(judge, column, finished, unfinished):
    frame = changed(table(**{column: finished}), [13], **{column: unfinished}, score=0.1)
    message = judge.refusal(frame)
    assert re.search("does not mark a finished run|not clear which runs finished", message)
    if "rename the column" in message:
        assert judge(frame.rename(columns={column: "remark"}))["comparisons"][0]["pairs"] == 10
    assert judge.finding(frame, f"{HIGHER} {advised('--where', message)} --missing-at-random") == "wins"
    marked = judge(changed(frame.assign(diverged=False), [13], diverged=True))
    assert [arm["diverged"] for arm in marked["arms"]] == [0, 1]


def test_python_is_advised_in_its_own_words():
    frame = changed(table(State="finished"), [13], State="crashed", score=np.nan)
    with pytest.raises(InputError, match=re.escape("`where={'State': 'finished'}`")):
        actbench.judge(frame, "relu", 0.005, True)
    kept = actbench.judge(frame, "relu", 0.005, True, where={"State": "finished"})
    assert ("`missing_at_random=True`" in kept.warnings[1], "--" in kept.warnings[1]) == (True, False)
    found = actbench.judge(frame, "relu", 0.005, True, where={"State": "finished"}, missing_at_random=True)
    assert [*kept.decisions.finding, *found.decisions.finding] == ["unsettled", "wins"]


def test_a_table_of_runs_that_are_all_running_is_refused_and_states_that_all_mean_finished_are_not(judge):
    assert "--where" not in judge.refusal(table(state="running"))
    assert judge.finding(table(state=["finished", "Completed"] * 10, status="archived")) == "wins"
    assert judge(changed(table(status="done"), [3], status="diverged", score=0.1))["arms"][0]["diverged"] == 1


@pytest.mark.parametrize("column", ["steps", "flops"])
def test_a_short_run_is_refused_without_a_state(judge, column):
    frame = changed(table(0.8, 0.8, **{column: 1000}), range(3), **{column: 200}, score=0.65)
    assert re.search(r"line 2: this run of relu has 200 \w+ and another has 1000.*--unequal", judge.refusal(frame))
    assert judge(frame[3:])["comparisons"][0]["pairs"] == 7
    assert "their median is used" in judge(frame, f"{HIGHER} --unequal-budgets")["warnings"][0]
    assert judge(frame.assign(diverged=frame[column] == 200))["arms"][0]["diverged"] == 3


def test_where_takes_any_of_a_columns_values_and_all_of_its_columns(judge):
    rates = [table(mine=mine, lr=lr, best=best) for mine, lr, best in ((0.8, "1e-3", True), (0.6, "0.01", False))]
    frame = pd.concat([*rates, table(mine=0.7, lr="0.1", best=False).assign(seed=lambda own: own.seed + 10)])
    assert "as --where can" in judge.refusal(frame)
    assert judge.finding(frame, f"{HIGHER} --where lr=0.001") == judge.finding(frame, f"{HIGHER} --where BEST=true")
    assert judge.finding(frame, f"{HIGHER} --where lr=0.001 --where lr=.01 --where best=False") == "loses"
    assert actbench.judge(frame, "relu", 0.005, True, where={"lr": [0.001, 0.1]}).comparisons.pairs[0] == 20
    for options, words in (
        ("lr=0.3", "no row whose lr is '0.3'. That column has '1e-3', '0.01', '0.1'."),
        ("rate=0.1", "no column 'rate'. Its header has"),
        ("lr", "write COLUMN=VALUE"),
        ("lr=0.1 --where best=true", "no row where lr is 0.1 and best is true"),
    ):
        assert words in judge.refusal(frame, f"{HIGHER} --where {options}")
    late = changed(frame.reset_index(drop=True), [45], score="oops")
    assert "line 47" in judge.refusal(late, f"{HIGHER} --where lr=0.1")
    assert judge.finding(late, f"{HIGHER} --where lr=0.001") == "wins"


# Missing seeds


@pytest.mark.parametrize("shift", [0, 100])
def test_a_candidate_with_three_of_ten_seeds_has_no_win_until_the_others_are_explained(judge, shift):
    frame = table(seed=[*range(10), *range(shift, shift + 10)])[:13]
    report = judge(frame)
    assert (report["decisions"][0]["finding"], report["comparisons"][0]["result"]) == ("unsettled", "inconclusive")
    assert "but the missing seeds could explain that" in report["decisions"][0]["sentence"]
    assert "--missing-at-random" in report["warnings"][0]
    assert judge.finding(frame, f"{HIGHER} --missing-at-random") == "wins"
    assert "(missing seeds)" in actbench.judge(frame, "relu", 0.005, True).report("md")


@pytest.mark.parametrize(
    ("mine", "without_mine", "without_relu"),
    [(0.8, "unsettled", "wins"), (0.7, "no better", "unsettled"), (0.6, "loses", "unsettled")],
)
def test_missing_seeds_stop_only_the_findings_that_favour_their_arm(judge, mine, without_mine, without_relu):
    frame = table(mine=mine)
    assert (judge.finding(frame[:-5]), judge.finding(frame[5:])) == (without_mine, without_relu)


def test_a_baseline_whose_diverged_runs_may_be_left_out_is_not_shown_to_be_more_stable(judge):
    frame = changed(table(), range(10, 18), score=np.nan)[2:]
    assert judge.finding(frame, f"{HIGHER} --diverged 0.1") == "unsettled"
    assert judge.finding(frame, f"{HIGHER} --diverged 0.1 --missing-at-random") in ("loses", "less stable")


def test_a_sequential_design_explains_its_own_missing_seeds(judge):
    assert "--settle-at" in judge(table()[:15])["warnings"][0]
    assert judge.finding(table()[:15], f"{HIGHER} --settle-at 5,10") == "wins"
    assert "correct --settle-at" in judge.refusal(table()[:14], f"{HIGHER} --settle-at 5,10")
    assert judge.refusal(table(), f"{HIGHER} --settle-at 10,5").startswith("--settle-at: the counts must rise")


@pytest.mark.parametrize("alpha", [0.05, 0.001])
def test_a_design_with_a_huge_cap_has_its_boundaries(judge, alpha):
    assert judge.finding(table(), f"{HIGHER} --alpha {alpha} --settle-at 5,10,1000000") == "wins"
    first, _, last = z_boundaries((5, 10, 10**6), alpha)
    spent = alpha * np.log1p((np.e - 1) * 5e-6)
    assert (first, last) == pytest.approx(stats.norm.isf([spent / 2, alpha / 2]), abs=1e-3)


@pytest.mark.parametrize(("counts", "alpha"), [((2, 3, 2**31 - 1), 1e-8), ((99999, 100000), 0.05)])
def test_a_boundary_that_is_hard_to_integrate_lies_between_its_bounds(counts, alpha):
    spent = np.diff(alpha * np.log1p((np.e - 1) * np.array(counts) / counts[-1]), prepend=0)
    boundaries = np.array(z_boundaries(counts, alpha))
    assert ((stats.norm.isf(alpha / 2) - 0.01 <= boundaries) & (boundaries <= stats.norm.isf(spent / 2) + 0.01)).all()


def test_seeds_keep_their_names(judge):
    frame = table(seed=[f"s{seed}" for seed in (5, 9, 2, 0, 7, 1, 3, 4, 6, 8)] * 2).drop([12, 14])
    report = judge(frame)
    assert "mine lacks 2 of relu's 10 seeds, namely s2, s7." in report["warnings"][0]
    found = actbench.judge(frame, "relu", 0.005, True)
    assert [run["seed"] for run in report["runs"]] == list(found.scores.seed) == list(frame.seed)


# Rows that are no runs


@pytest.mark.parametrize("label", ["mean", "avg", "std", "Max", "mean (n=3)", "Mittelwert", "0.5"])
def test_a_summary_row_is_no_seed(judge, label):
    runs = table(seeds=3)
    means = runs.groupby("activation", as_index=False).score.mean().assign(seed=label)
    frame = pd.concat([means, runs], ignore_index=True)
    assert re.search(r"line 2, column 'seed'.*summary", judge.refusal(frame))
    with pytest.raises(InputError, match="summary"):
        actbench.judge(frame[::-1], "relu", 0.005, True)
    assert judge(frame[2:])["comparisons"][0]["pairs"] == 3


def test_a_summary_is_refused_among_named_seeds_and_among_activations(judge):
    assert "'SD' marks a summary" in judge.refusal(table(seeds=3, seed=["a", "b", "SD"] * 2))
    assert "'Average' marks a summary" in judge.refusal(pd.concat([table(activation="Average")[:10], table()]))
    assert judge.finding(table().replace("mine", "max")) == "wins"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_repeated_header_is_called_one(judge, mark):
    joined = table()[:10].to_csv(index=False) + mark + table()[10:].to_csv(index=False)
    message = judge.refusal(joined)
    assert ("line 12 repeats the header" in message, "--decimal" in message) == (True, False)
    lines = joined.splitlines(keepends=True)
    assert judge.finding("".join(lines[:11] + lines[12:])) == "wins"


@pytest.mark.parametrize(("column", "typo"), [("model", "MLP"), ("model", "mlp."), ("activation", "ReLU")])
def test_a_misspelled_name_takes_no_run_out_of_its_arm(judge, column, typo):
    frame = changed(table(model="mlp"), [3], **{column: typo})
    assert re.search("line 5: .* look like one. Spell them alike", judge.refusal(frame))
    assert judge(changed(frame, [3], **{column: "another"}))["comparisons"][0]["baseline"] == "relu"


def test_a_word_for_a_score_is_not_blamed_on_the_decimal_mark(judge):
    frame = changed(table(), [4], score="crashed")
    message = judge.refusal(frame)
    assert ("line 6, column 'score': 'crashed'" in message, "--decimal" in message) == (True, False)
    assert judge(changed(frame, [4], score=None), f"{HIGHER} --diverged 0.1")["arms"][0]["diverged"] == 1
    assert judge.finding(frame.drop(4)) == "wins"
    assert "one plain number" in judge.refusal(changed(frame, [4], score="0.7 ± 0.1"))


def test_the_decimal_mark_is_advised_where_it_helps(judge):
    commas = table().to_csv(index=False, sep=";", decimal=",")
    assert judge.finding(commas, f"{HIGHER} {advised('--decimal', judge.refusal(commas))}") == "wins"
    with pytest.raises(InputError, match="`decimal=','`"):
        actbench.judge(judge.file, "relu", 0.005, True)
    assert actbench.judge(judge.file, "relu", 0.005, True, decimal=",").decisions.finding[0] == "wins"
    assert "Give --decimal . if" in judge.refusal(table(), f"{HIGHER} --decimal ,")


# Margins and diverged runs


def test_a_relative_margin_ignores_a_diverged_run_and_is_printed_in_units(judge):
    frame = changed(table(20.2, 25.2, seeds=8), [7], score=np.nan)[:-1]
    report = judge(frame, "--lower-is-better --margin 1% --diverged 50257")
    assert report["decisions"][0]["finding"] == "loses"
    assert report["comparisons"][0]["margin"] == pytest.approx(frame.score[:7].mean() / 100)
    assert "1% of the baseline's score (0.20)" in report["decisions"][0]["scope"]


def test_a_relative_margin_of_a_run_that_diverged_unmarked_is_refused(judge):
    frame, relative = changed(table(20.2, 25.2), [7, 17], score=50257), "--lower-is-better --margin 1%"
    assert re.search("a score of 50257.* diverged column.*such as 0.2[.]", judge.refusal(frame, relative))
    assert judge.finding(frame.assign(diverged=frame.score > 100), relative) == "loses"
    assert judge.finding(frame, "--lower-is-better --margin 0.2") == "loses"
    arms = frame.score[10:].to_numpy(), frame.score[:10].to_numpy()
    with pytest.raises(InputError, match=r"such as 0\.2"):
        actbench.compare(*arms, higher_is_better=False)
    assert actbench.compare(*arms, 0.2, higher_is_better=False).verdict == "worse"


def test_a_huge_score_on_one_seed_of_both_arms_hides_no_difference(judge):
    frame = changed(table(2.0, 2.5), [7, 17], score=np.nan)
    (found,) = judge(frame, f"{LOWER} --diverged 1e30")["comparisons"]
    differences = np.nan_to_num(frame.score[:10].to_numpy(float) - frame.score[10:].to_numpy(float))
    assert (found["difference"], found["p"]) == pytest.approx(
        (differences.mean(), stats.ttest_1samp(differences, 0)[1])
    )


def test_diverging_may_not_be_the_best_score(judge):
    frame = changed(table(2.0, 2.1), range(10, 14), score=np.nan)
    for score in (0, 2.05):
        assert "Give --diverged a constant predictor's score" in judge.refusal(frame, f"{LOWER} --diverged {score}")
    marked = frame.assign(diverged=frame.score.isna())
    assert "Empty its score, and give --diverged" in judge.refusal(changed(marked, range(10, 14), score=0), LOWER)
    assert judge(marked, f"{LOWER} --diverged 2.3")["comparisons"][0]["result"] == "worse"
    assert "higher is better" in judge.refusal(frame, f"{HIGHER} --diverged 2.3")
    assert "must be a constant predictor's score" in judge.refusal(frame, f"{LOWER} --diverged inf")


def test_a_margin_that_exceeds_the_scores_is_refused(judge):
    frame = table(7e-7, 7e-8)
    message = judge.refusal(frame, LOWER)
    assert "the margin of 0.005 exceeds the scores" in message
    margins = re.findall(r"such as (\S+)[,.](?: |$)", message)
    assert [judge.finding(frame, f"--lower-is-better --margin {margin}") for margin in margins] == ["wins", "wins"]
    with pytest.raises(InputError, match="exceeds the scores"):
        actbench.compare(frame.score[10:].to_numpy(), frame.score[:10], 0.005, higher_is_better=False)
    assert "exceeds the scores" in judge.refusal(table(), "--higher-is-better --margin 1")
    assert judge.finding(table(0.001, 0.8)) == "wins"


@pytest.mark.parametrize("score", [1e200, -1e200, 1e-200])
def test_a_score_whose_square_is_out_of_range_is_refused(judge, score):
    frame = changed(table(), [13], score=score)
    assert re.search("line 15.*empty the cell and give --diverged.*rescale", judge.refusal(frame))
    assert judge(changed(frame, [13], score=None), f"{HIGHER} --diverged 0.1")["arms"][1]["diverged"] == 1
    with pytest.raises(InputError, match="rescale"):
        actbench.compare([score, 2 * score], [score, 3 * score], higher_is_better=True)


@pytest.mark.parametrize("unit", [1e-13, 1e-99, 1e99])
def test_scores_of_any_size_in_range_differ_between_seeds(judge, unit):
    report = judge(table(0.7 * unit, 0.8 * unit), "--higher-is-better --margin 1%")
    assert (report["decisions"][0]["finding"], report["warnings"]) == ("wins", [])
    assert "every seed" not in report["decisions"][0]["sentence"]


# Budgets and times


@pytest.mark.parametrize(
    "sizes",
    [
        {"flops": by_arm(1e15, 1e16)},
        {"flops": by_arm(1e16, 1e15)},
        {"steps": by_arm(100, 1000)},
        {"params": by_arm(100, 1000)},
        {"flops": by_arm(1e15, 1e16), "steps": 100, "step_seconds": 0.1},
        {"flops": by_arm(1e15, 1e16), "steps": by_arm(100, 1000), "params": 50, "step_seconds": 0.1},
    ],
)
def test_unequal_budgets_are_refused(judge, sizes):
    assert re.match(r"the budgets do not match: mine has (10|0.1) times.*--unequal", judge.refusal(table(**sizes)))
    report = judge(table(**sizes), f"{HIGHER} --unequal-budgets")
    assert (report["decisions"][0]["finding"], "Budgets do not match" in report["warnings"][0]) == ("wins", True)


@pytest.mark.parametrize(
    "sizes",
    [
        {"flops": by_arm(1e15, 1.04e15), "steps": by_arm(100, 150)},
        {"flops": by_arm(1e15, 1.4e15), "steps": 100, "params": by_arm(1000, 1020)},
        {"flops": by_arm(1e15, 2e15), "steps": by_arm(100, 200), "step_seconds": by_arm(0.2, 0.1)},
        {"params": "{'lr': 0.1}"},
    ],
)
def test_budgets_may_match_in_any_way_that_a_studys_do(judge, sizes):
    assert judge.finding(table(**sizes)) == "wins"


def test_one_empty_count_of_parameters_does_not_end_the_check_of_budgets(judge):
    assert "this run has no params" in judge.refusal(table(params=[100] * 10 + [1000] * 9 + [None]))


def ladder():
    """Return a candidate that is worth 1.3 times its compute, at the same step time."""
    rungs = [
        table(*(88 * (worth * flops) ** -0.1 for worth in (1, 1.3)), rung=rung, flops=flops, steps=1000, step_seconds=1)
        for rung, flops in (("a", 1e17), ("b", 1e18), ("c", 1e19), ("d", 1e20))
    ]
    return pd.concat(rungs, ignore_index=True)


@pytest.mark.parametrize("column", ["steps", "flops"])
def test_an_empty_size_is_refused(judge, column):
    frame = changed(ladder(), [10], **{column: None})
    assert f"line 12, column '{column}': this run has no {column}" in judge.refusal(frame, LOWER)
    assert judge.finding(frame.drop(columns=column), LOWER) == "wins"
    assert judge(ladder(), LOWER)["speedups"][0]["time"]["mean"] == pytest.approx(1.3, rel=0.02)


def test_steps_with_a_thousands_separator_are_refused(judge):
    assert "must be a whole number" in judge.refusal(table(steps="1.500"))


@pytest.mark.parametrize("rows", [range(20, 25), range(30, 35)])
def test_a_rung_with_missing_seeds_has_no_speed_up(judge, rows):
    found = judge(ladder().drop(rows), LOWER)["speedups"]
    assert [row["reason"] for row in found] == [None, "seeds are missing on this rung", None, None]
    assert found[1]["compute"] is None


def test_step_times_pair_as_scores_do(judge):
    seconds = np.r_[1 + np.arange(10) / 100, 2 + np.arange(4) / 50, np.full(6, 0.5)]
    frame = table(seed=[*range(6, 16), *range(6, 10), *range(6)], step_seconds=seconds)
    report = judge(frame, f"{HIGHER} --max-time-ratio 1.25 --missing-at-random")
    assert (report["decisions"][0]["finding"], report["arms"][1]["time_ratio"]) == ("too costly", pytest.approx(2))
    assert report["arms"][1]["time_ratio_low"] > 1.25


# Exports


@pytest.mark.slow
def test_an_export_claims_no_stage_and_no_split():
    files = dict(paper(actbench.judge(ladder(), "relu", 0.005, False)._document).files)
    for name in (name for name in files if name.endswith((".tex", ".md", ".txt", ".html", ".svg"))):
        assert not re.search(r"tuned|test split|test score", files[name].decode()), name


@pytest.mark.parametrize("columns", [{}, {"step_seconds": np.arange(1.0, 21), "steps": 50, "params": 7}])
def test_judge_reads_its_own_scores_again(judge, columns):
    frame = table(seed=[*"abcdefghij"] * 2, **columns).replace("mine", "-min(z, 0)")
    first = actbench.judge(frame, "relu", 0.005, True)
    exported = next(content for name, content in paper(first._document).files if name == "data/scores.csv").decode()
    again, expected = judge(exported), json.loads(first.report("json"))
    assert [again[kind] for kind in ("comparisons", "arms", "runs")] == [
        expected[kind] for kind in ("comparisons", "arms", "runs")
    ]
    assert first.scores.flops.isna().all()


def test_an_export_to_a_bucket_is_refused(judge, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert "--export" in judge.refusal(table(), f"{HIGHER} --export gs://bucket/paper")
    assert list(tmp_path.iterdir()) == [judge.file]


def test_flops_of_zero_are_unknown_as_earlier_exports_meant_them(judge):
    assert judge.finding(table(flops=0.0, steps=1)) == "wins"


@pytest.mark.parametrize("name", ["siren", "smooth_leaky_cnn"])
def test_the_scores_of_a_study_that_matched_time_or_parameters_are_judged(name):
    study = actbench.load(Path(__file__).parents[2] / "results" / name)
    baselines = study.arms.activation[study.arms.baseline].unique()
    found = actbench.judge(study.scores, baselines, "0.1%", True)
    assert any(warning.startswith("Budgets match in") for warning in found.warnings)
    assert len(found.decisions) == len(study.decisions)
