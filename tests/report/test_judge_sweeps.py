"""How `judge` chooses each arm's setting, what it says of unequal tuning, and its table over several tasks."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import actbench
from actbench.errors import InputError
from actbench.report.export import paper
from tests.report.sweeps import PEAKS, assert_agrees, at, sweep


def judged(frame, **options):
    return actbench.judge(frame, "relu", 0.005, True, **{"select_on": "val_loss", "over": "lr"} | options)


def chosen(results):
    return results.settings.query("chosen").set_index("activation").setting_lr.to_dict()


def finding(frame, **options):
    return judged(frame, **options).decisions.finding[0]


BEST = {name: rate for name, (rate, _) in PEAKS.items()}


def test_the_mean_on_validation_chooses_and_neither_the_score_nor_one_seed_does():
    frame = sweep()
    frame.loc[at(frame, "mine", 1e-3), "score"] = 0.9
    frame.loc[at(frame, "relu", 1e-2, [0]), "val_loss"] = 0.15
    results = judged(frame.sample(frac=1, random_state=0))
    assert chosen(results) == BEST
    assert_agrees(json.loads(results.report("json")), frame)
    assert "lowest mean val_loss over seeds" in results.report("md").replace("\\", "")


@pytest.mark.parametrize(("name", "sign"), [("val/acc", -1), ("valLoss", 1), ("objective", 1), ("neg_loss", -1)])
@pytest.mark.parametrize("is_higher", [True, False])
def test_the_validation_column_has_its_own_direction(name, sign, is_higher):
    frame = sweep()
    frame = frame.assign(**{name: sign * frame.pop("val_loss")}, score=frame.score if is_higher else 1 - frame.score)
    assert chosen(actbench.judge(frame, "relu", 0.005, is_higher, select_on=name, over="lr")) == BEST


def test_a_direction_that_is_in_doubt_is_asked_for():
    frame = sweep()
    with pytest.raises(InputError, match=r"by its name, 'val_loss' is better when lower.*select_by="):
        judged(turned := frame.assign(val_loss=-frame.val_loss))
    assert chosen(judged(turned, select_by="highest")) == BEST
    with pytest.raises(InputError, match="neither the name nor the values"):
        judged(frame.assign(x=np.random.default_rng(0).normal(size=40)), select_on="x")


def test_settings_match_by_value_and_ties_go_inside_the_range():
    frame = sweep(val_loss=0.2).astype({"lr": object})
    frame.loc[frame.seed == 0, "lr"] = frame.lr.map("{:.0e}".format)
    found = [judged(own) for own in (frame, frame[::-1])]
    assert chosen(found[0]) == chosen(found[1]) == {"relu": 1e-2, "mine": 1e-2}
    assert set(found[0].settings.seeds) == {5}


def test_a_setting_with_one_seed_is_compared_on_that_seed():
    """Seed 0 is an easy one, so every setting that ran only there has a better mean than the one that ran on all."""
    frame = sweep().assign(val_loss=lambda own: own.val_loss - 0.1 * (own.seed == 0))
    frame = frame[(frame.seed == 0) | at(frame, "relu", 1e-3) | at(frame, "mine", 1e-2)]
    results = judged(frame)
    assert (chosen(results), results.decisions.finding[0]) == (BEST, "wins")
    assert "unequal numbers of seeds for relu (1 to 5), mine (1 to 5)" in results.warnings[0]
    assert chosen(judged(frame.assign(seed=range(len(frame))))) == BEST


def test_a_baseline_is_not_held_to_a_worse_setting_because_its_best_lost_seeds():
    frame = sweep({"relu": (1e-3, 0.8), "mine": (1e-2, 0.8)})
    results = judged(frame[~at(frame, "relu", 1e-3, [0, 1])])
    assert (chosen(results), results.decisions.finding[0]) == (BEST, "unsettled")


def test_a_short_run_does_not_cost_a_baseline_its_best_setting():
    frame = sweep(steps=lambda own: np.where(own.lr == 0.1, 500, 1000))
    assert chosen(judged(frame)) == BEST
    frame.loc[at(frame, "relu", 1e-3, [0]), ["steps", "val_loss"]] = 100, 0.9
    with pytest.raises(InputError, match="stopped at step 100 and another at 1000"):
        judged(frame)
    assert chosen(judged(frame, without={"steps": 100})) == BEST


def test_seeds_that_served_only_for_tuning_need_no_score():
    frame = sweep(seeds=6)
    frame = frame[(frame.seed == 0) | at(frame, "relu", 1e-3) | at(frame, "mine", 1e-2)].copy()
    frame.loc[frame.seed == 0, "score"], frame.loc[frame.seed > 0, "val_loss"] = np.nan, np.nan
    results = judged(frame)
    assert (chosen(results), results.comparisons.pairs[0], results.decisions.finding[0]) == (BEST, 5, "wins")
    assert "served only to choose: 2." in results.warnings[-1]
    frame.loc[at(frame, "mine", 1e-1), "val_loss"] = 0
    with pytest.raises(InputError, match=r"mine does best on validation with lr=0\.1, and no run"):
        judged(frame)


def test_a_score_that_is_missing_on_a_reported_seed_is_not_taken_for_tuning():
    frame = sweep()
    frame.loc[at(frame, "mine", 1e-2, [3]), "score"] = np.nan
    with pytest.raises(InputError, match="the score is missing"):
        judged(frame)
    frame.loc[at(frame, "relu", 1e-3), "val_loss"] = np.nan
    with pytest.raises(InputError, match="cannot be ranked"):
        judged(frame)


def test_a_setting_that_diverges_is_not_chosen_on_its_survivors():
    frame = sweep()
    frame.loc[at(frame, "relu", 1e-1), ["val_loss", "score"]] = np.nan
    assert finding(frame) == "wins"
    frame.loc[lost := at(frame, "mine", 1e-2, [0, 1]), ["val_loss", "score"]] = np.nan
    with pytest.raises(InputError, match="`diverged=`"):
        judged(frame)
    assert chosen(judged(frame, diverged=0.1))["mine"] != 1e-2
    frame.loc[lost, "val_loss"] = np.inf
    assert chosen(results := judged(frame))["mine"] != 1e-2
    assert "some runs diverged or logged no number: 5 of relu, 2 of mine" in " ".join(results.warnings)


@pytest.mark.parametrize(
    ("arm", "mine", "expected"),
    [("relu", 0.83, "unsettled"), ("mine", 0.83, "wins"), ("relu", 0.77, "loses"), ("mine", 0.77, "unsettled")],
)
def test_a_best_rate_on_the_edge_stops_the_findings_against_its_arm(arm, mine, expected):
    frame = sweep(PEAKS | {"mine": (1e-2, mine)})
    results = judged(frame[(frame.activation != arm) | (frame.lr <= BEST[arm])])
    (decision,) = results.decisions.itertuples()
    assert (decision.finding, "Tuning was unequal" in decision.sentence) == (expected, True)
    assert f"the grid's edge, the highest tried, for {arm}" in results.warnings[1]


def test_a_baseline_that_was_not_tuned_is_not_beaten():
    frame = sweep().query("activation == 'mine' or lr == 1e-3")
    results = judged(frame)
    assert "the only one tried" in results.decisions.sentence[0]
    assert "relu tried 1 setting (lr 0.001), mine tried 4 settings (lr 0.0001 to 0.1)" in results.warnings[0]


def test_equally_many_settings_over_other_ranges_are_unequal():
    frame = sweep().query("(activation == 'relu' and lr < 0.1) or (activation == 'mine' and lr > 1e-4)")
    (decision,) = judged(frame).decisions.itertuples()
    assert (decision.finding, "relu's 3 over other ranges" in decision.sentence) == ("wins", True)


@pytest.mark.parametrize(("values", "expected"), [((0, 1, 2), "wins"), ((1, 2), "wins"), ((1, 2, 3), "unsettled")])
def test_another_number_is_on_the_edge_only_at_the_open_end_of_a_range(values, expected):
    frame = pd.concat(sweep(state=wd, wd=wd).assign(val_loss=lambda own: own.val_loss + own.wd / 50) for wd in values)
    assert finding(frame, over="lr,wd") == expected


@pytest.mark.parametrize(("state", "expected"), [("PRUNED", "wins"), ("FAIL", "unsettled"), ("RUNNING", "unsettled")])
def test_a_pruned_setting_counts_as_tried_and_a_crashed_one_leaves_a_gap(state, expected):
    frame = sweep().assign(state="COMPLETE")
    frame.loc[at(frame, "relu", 1e-2), ["state", "val_loss"]] = state, 0.0
    results = judged(frame, where={"state": "COMPLETE"})
    assert (chosen(results), results.decisions.finding[0]) == (BEST, expected)
    assert ("next to a setting whose runs did not finish" in results.decisions.sentence[0]) == (state != "PRUNED")
    assert finding(frame, diverged_state=state) == "wins"


def test_choosing_on_the_judged_column_is_called_biased_in_every_format():
    results = judged(sweep(), select_on="score")
    assert chosen(results) == BEST
    assert all("biased" in results.report(format) for format in ("text", "md", "json", "latex"))
    assert "biased" in judged(sweep().rename(columns={"val_loss": "test_loss"}), select_on="test_loss").warnings[0]


@pytest.mark.slow
def test_the_luck_of_many_settings_is_no_win():
    """All settings of both arms are equal. A t-test of the best of 40 against the best of 2 would often see a lead."""
    rng, naive, wins = np.random.default_rng(0), 0, 0
    rows = [
        (name, seed, f"k{k}") for name, count in (("relu", 2), ("mine", 40)) for k in range(count) for seed in range(5)
    ]
    for _ in range(60):
        frame = pd.DataFrame(rows, columns=["activation", "seed", "kind"]).assign(score=rng.normal(1, 0.02, len(rows)))
        results = actbench.judge(frame, "relu", 0.001, True, select_on="score", over="kind")
        naive += results.comparisons.verdict[0] == "better"
        wins += results.decisions.finding[0] == "wins"
    assert wins <= 3 < naive


def tasks():
    return pd.concat(
        sweep({"relu": (1e-3, 0.8), "mine": (1e-2, top)}, state=state, model=model, dataset=dataset)
        for state, (model, dataset, top) in enumerate([("mlp", "a", 0.83), ("mlp", "b", 0.77), ("cnn", "a", 0.85)])
    )


def test_several_models_and_data_sets_give_one_table_that_agrees_with_pandas():
    frame = tasks()
    results = judged(frame)
    report = json.loads(results.report("json"))
    kept = frame[at(frame, "relu", 1e-3) | at(frame, "mine", 1e-2)].assign(
        task=lambda own: own.model + " on " + own.dataset
    )
    expected = kept.groupby(["activation", "task"]).score.agg(["mean", "std"])
    ranks = expected["mean"].unstack().rank(ascending=False).mean(axis=1)
    for row in report["across_models"]["table"]:
        assert row["mean_rank"] == pytest.approx(ranks[row["activation"]])
        for task, cell in row["cells"].items():
            assert [cell["mean"], cell["sd"]] == pytest.approx(list(expected.loc[row["activation"], task]))
    assert list(results.overall.finding[:3]) == ["wins", "loses", "wins"]
    assert_agrees(report, frame.query("dataset == 'b'"), "mlp on b")
    in_csv = pd.read_csv(io.StringIO(results.report("csv"))).set_index(["activation", "model"]).sort_index()
    assert list(in_csv.sd) == pytest.approx(list(expected["std"]))
    assert list(in_csv.mean_rank["mine"]) == pytest.approx([ranks["mine"]] * 3)
    for format in ("text", "md", "latex"):
        assert "Across 3 tasks: scores" in (text := results.report(format))
        assert "test split" not in text


def test_the_overall_table_keeps_unpaired_seeds_and_arms_that_a_task_lacks():
    frame = tasks().query("lr == 1e-3").assign(seed=range(30))[1:]
    frame = pd.concat([frame, frame[-5:].assign(activation="rare")])
    report = json.loads(actbench.judge(frame, "relu", 0.005, True).report("json"))["across_models"]
    assert [(row["activation"], row["mean_rank"]) for row in report["table"]][2] == ("rare", None)
    chances = [
        stats.mannwhitneyu(ours := own.score[own.activation == "mine"], theirs := own.score[own.activation == "relu"])[
            0
        ]
        / (len(ours) * len(theirs))
        for _, own in frame.groupby(["model", "dataset"])
    ]
    assert report["standings"][0]["improvement"]["relu"]["mean"] == pytest.approx(np.mean(chances))
    alone = actbench.judge(frame.query("activation != 'mine' or model == 'mlp'"), "relu", 0.005, True)
    assert (alone.overall.mean_rank.isna().all(), "Not ranked" in alone.report()) == (True, True)


def test_a_column_of_tasks_is_not_suggested_as_a_setting():
    with pytest.raises(
        InputError, match=r"columns=\{'model': 'arch', 'dataset': 'task'\}, select_on='val_loss', over=\['lr'\]"
    ):
        actbench.judge(tasks().rename(columns={"model": "arch", "dataset": "task"}), "relu", 0.005, True)


@pytest.mark.slow
def test_a_users_names_and_values_stay_text_and_no_path_is_exported():
    tag, formula = "<script>\\input{x}$&", "=cmd|x"
    frame = tasks().query("model == 'mlp'").replace({"a": tag, "b": formula}).drop(columns="model")
    frame = frame.assign(**{tag: formula, "config": "/home/ada/secret.yaml"}).rename(
        columns={"val_loss": f"={tag} loss"}
    )
    results = judged(frame, select_on=f"={tag} loss", over=["lr", tag, "config"])
    files = {name: content.decode() for name, content in paper(results._document).files if not name.endswith(".pdf")}
    assert {"data/settings.csv", "data/overall.csv"} <= files.keys()
    assert ("&lt;script&gt;" in files["report.html"], "Across 2 tasks" in files["report.html"]) == (True, True)
    for name, text in files.items():
        assert "secret" not in text, name
        assert not name.endswith((".html", ".md", ".svg")) or "<script>" not in text, name
        assert not name.endswith(".tex") or "\\input{x}" not in text, name
        if name.endswith(".csv"):
            cells = pd.read_csv(io.StringIO(text), header=None, dtype=str).stack()
            assert not cells.str.startswith("=").any(), name


def best_runs(seeds=5, **columns):
    """Return the runs of each arm at its best rate. `mine` wins on them."""
    frame = sweep(seeds=seeds, **columns)
    return frame[frame.lr == frame.activation.map(BEST)].drop(columns=["lr", "val_loss"])


@pytest.mark.parametrize(("column", "kept", "lost"), [("State", "finished", "crashed"), ("diverged", False, True)])
def test_lost_seeds_count_as_missing_even_if_the_baseline_never_ran_them(column, kept, lost):
    frame = best_runs(10)
    frame[column] = np.where(frame.seed < 5, kept, lost)

    def found(rows, **options):
        return actbench.judge(rows, "relu", 0.005, True, where={column: kept}, **options)

    survivors = frame[(frame.activation == "mine") | (frame.seed < 5)]
    assert found(survivors).decisions.finding[0] == "unsettled"
    assert "mine lacks 5 of its 10 seeds" in " ".join(found(survivors).warnings)
    assert found(survivors, missing_at_random=True).decisions.finding[0] == "wins"
    assert found(frame).decisions.finding[0] == "wins"


def test_a_setting_with_an_unknown_name_that_differs_between_arms_is_named():
    frame = best_runs()
    is_mine = frame.activation == "mine"
    frame = frame.assign(max_iters=np.where(is_mine, 5000, 1000), variant=frame.activation.str.upper())
    (warning,) = actbench.judge(frame, "relu", 0.005, True).warnings
    assert warning.endswith("They also differ in 'max_iters'.")
    assert not actbench.judge(frame, "relu", 0.005, True, ignore="max_iters").warnings


def test_a_short_run_that_is_marked_as_finished_gets_a_warning():
    frame = best_runs(State="finished", _step=5000)
    assert not actbench.judge(frame, "relu", 0.005, True).warnings
    frame.loc[(frame.activation == "relu") & (frame.seed < 2), "_step"] = 50
    (warning,) = (results := actbench.judge(frame, "relu", 0.005, True)).warnings
    assert "logged fewer steps than others, which could explain a difference: 2." in warning
    assert b"logged fewer steps" in dict(paper(results._document).files)["report.md"]
    assert not actbench.judge(frame, "relu", 0.005, True, unequal_budgets=True).warnings
