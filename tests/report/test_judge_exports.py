"""Trackers' exports go to findings in one command, and a table that does not fit is given that command.

The exports that need a real client are in tests/extras/judging.
"""

import json
import shlex
import subprocess

import numpy as np
import pandas as pd
import pytest

import actbench
from actbench.errors import InputError
from tests.report import sweeps
from tests.report.sweeps import assert_agrees, at, followed, judge, refusal, sweep

NESTED = "--column activation=act --column score=test/acc --select-on val/loss --over lr"
LAYOUTS = {
    "W&B's page": (sweeps.wandb_page, NESTED),
    "W&B's API": (lambda frame: sweeps.wandb_api(frame).to_csv(), NESTED),
    "MLflow's page": (
        sweeps.mlflow_page,
        "--column activation=nonlinearity --column seed=random_seed --column score=test_accuracy "
        "--select-on val_loss --over learning_rate",
    ),
}


@pytest.fixture
def save(tmp_path):
    def write(content, name="runs.csv"):
        (tmp_path / name).write_text(content if isinstance(content, str) else content.to_csv(index=False), "utf-8")
        return tmp_path / name

    return write


def best(**columns):
    frame = sweep(**columns)
    return frame[at(frame, "relu", 1e-3) | at(frame, "mine", 1e-2)].drop(columns=["lr", "val_loss"], errors="ignore")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_export_goes_to_findings_in_one_command_which_the_refusal_suggests(save, layout):
    write, options = LAYOUTS[layout]
    frame = sweep().assign(val_loss=lambda own: own.val_loss - 0.2)  # Some losses are negative.
    file = save(write(frame))
    report = judge(file, options)
    assert_agrees(report, frame)
    assert (report["decisions"][0]["finding"], report["warnings"]) == ("wins", [])
    assert followed(refusal(file))["comparisons"] == report["comparisons"]
    assert judge(save(f"sep=,\r\nMy runs\r\n{write(frame)}"), options)["comparisons"] == report["comparisons"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_crashed_runs_are_named_and_give_no_win(save, layout):
    write, options = LAYOUTS[layout]
    frame = sweep().assign(state="finished", step=999)
    crashed = at(frame, "mine", 1e-2, [0, 1])
    frame.loc[crashed, ["state", "step", "score"]] = "killed", 300, 0.5
    message = refusal(file := save(write(frame)), options)
    assert "(2 of 40 rows)" in message
    report = followed(message)
    assert_agrees(report, frame[~crashed])
    assert report["decisions"][0]["finding"] == "unsettled"
    assert any("mine lacks 2 of relu's 5 seeds" in warning for warning in report["warnings"])
    assert followed(refusal(file, f"{options} --missing-at-random"))["decisions"][0]["finding"] == "wins"


def test_runs_that_stopped_early_pass_on_the_users_word(save):
    frame = sweep(step=np.arange(40) + 500)
    file = save(sweeps.wandb_api(frame).to_csv())
    assert "`run.state`" in refusal(file, NESTED)
    assert "stopped early" in judge(file, f"{NESTED} --unequal-budgets")["warnings"][0]
    assert_agrees(judge(save(sweeps.wandb_api(frame).assign(state="finished")), NESTED), frame)


def test_python_reads_the_apis_dataframe_and_suggests_a_call():
    frame = sweeps.wandb_api(sweep().assign(score=lambda own: list(map(np.float64, own.score))))
    frame.summary[0]["val/loss"] = np.float32("nan")
    with pytest.raises(InputError) as caught:
        actbench.judge(frame, "ReLU", "1%", True, alpha=0.01, diverged=0)
    found = eval(str(caught.value).splitlines()[-1].strip(), {"actbench": actbench, "frame": frame})
    assert (list(found.decisions.finding), found.comparisons.level[0]) == (["wins"], 0.01)
    assert found.settings.query("diverged > 0")[["activation", "setting_optim.lr"]].to_numpy().tolist() == [
        ["relu", 1e-4]
    ]


def test_a_summary_is_parsed_and_never_run_however_long_it_is(save, tmp_path):
    frame = sweeps.wandb_api(sweep())
    frame.summary[0]["gradients/w"] = {"_type": "histogram", "bins": "0" * 200_000}
    text = frame.to_csv().replace("'runtime': 60", f"'runtime': open({str(tmp_path / 'ran')!r}, 'w')")
    assert_agrees(judge(save(text), NESTED), sweep())
    assert not (tmp_path / "ran").exists()
    assert_agrees(judge(save(frame.assign(config=frame.config.map(json.dumps))), NESTED), sweep())
    assert "line 2, column 'summary'" in refusal(save(frame.assign(summary=frame.summary.map(lambda s: str(s)[:99]))))


def test_the_suggested_command_survives_a_shell(save):
    names = {"activation": "it's $(act)", "score": "test `acc`; !x", "lr": "rate, lr", "val_loss": 'val "loss" *'}
    frame = sweep().rename(columns=names).replace("relu", "-max(0, z)")
    arguments = ["judge", save(frame, "my runs (1).csv"), "--baseline", "-max(0, z)", "--margin", "1%"]
    with pytest.raises(InputError) as caught:
        sweeps.run([*arguments, "--higher-is-better", "--format", "json", "--diverged", "-1", "--alpha", "0.01"])
    script = 'actbench() { printf "%s\\0" "$@"; }\n' + str(caught.value).splitlines()[-1]
    words = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    report = json.loads(sweeps.run(words))
    assert_agrees(json.loads(json.dumps(report).replace("-max(0, z)", "relu")), sweep())
    assert (report["alpha"], report["margin"]) == (0.01, "1%")


def test_the_guess_follows_the_direction_and_says_when_it_turns_it(save):
    file = save(best().rename(columns={"score": "test_loss"}))
    assert "improves in the other direction" in refusal(file)
    assert followed(refusal(file))["higher_is_better"] is False
    assert "its name suggests the opposite" in judge(file, "--column score=test_loss")["warnings"][0]
    both = best().assign(train_acc=0.99, test_loss=lambda own: 1 - own.score).rename(columns={"score": "val_acc"})
    assert "--column score=val_acc" in refusal(save(both))


def test_runs_without_a_seed_are_not_paired(save):
    frame = best(Name=[f"run-{n}" for n in range(40)]).drop(columns="seed")
    assert followed(refusal(save(frame)))["comparisons"][0]["method"] == "welch"
    message = refusal(save(frame.drop(columns="Name")))
    assert ("nothing in it looks like the seed" in message, "probably work" in message) == (True, False)


def test_an_unpaired_arm_that_lost_a_run_has_no_win_though_its_count_is_equal(save):
    frame = best(seeds=6).assign(seed=range(12), state=["ok"] * 11 + ["crashed"])[1:]
    assert followed(refusal(save(frame)))["decisions"][0]["finding"] == "unsettled"


def test_an_arm_whose_runs_all_crashed_is_named(save):
    frame = pd.concat([best(), best()[5:].assign(activation="wild")]).assign(state=["finished"] * 10 + ["crashed"] * 5)
    assert "These arms have no finished run, and so no finding: wild." in followed(refusal(save(frame)))["warnings"]


def test_rows_without_a_label_are_left_out_only_on_request(save):
    frame = pd.concat([best(), pd.DataFrame({"seed": [0]})])
    assert followed(refusal(save(frame)))["warnings"] == [
        "Only the rows where activation is not empty are judged: 10 of 11."
    ]
    assert "probably work" not in refusal(save(frame.fillna({"score": 0.8})))
    assert len(actbench.judge(frame, "relu", 0.005, True, without={"activation": None, "seed": [3, 4]}).runs) == 6


def test_a_repeated_seed_is_refused_and_the_latest_run_is_kept_whatever_its_score(save):
    frame = sweep()
    again = frame[at(frame, "mine", 1e-2, [2])].assign(score=0.825)
    message = refusal(save(sweeps.wandb_page(pd.concat([frame, again]))), NESTED)
    assert "mine has seed 2 twice" in message
    report = followed(message)
    assert_agrees(report, pd.concat([frame.drop(again.index), again]))
    assert report["warnings"] == ["Runs are left out because a later one has their activation, setting and seed: 1."]
    assert "No column says which run started last" in refusal(save(pd.concat([best(), best()[:1]])), "--keep-latest")


@pytest.mark.parametrize("name", ["loss_weight", "data_seed", "config.name"])
def test_keeping_the_latest_is_not_suggested_for_runs_that_differ_by_design(save, name):
    frame = pd.concat([best(**{name: 1}), best(state=1, **{name: 2})]).assign(Created=range(20))
    message = refusal(save(frame))
    assert (f"the two differ in '{name.removeprefix('config.')}'" in message, "probably work" in message) == (
        True,
        False,
    )


@pytest.mark.parametrize("name", ["lr", "params.temperature", "config.optim.beta", "Batch Size"])
def test_a_setting_that_varies_is_not_averaged_though_no_seed_repeats(save, name):
    file = save(sweep().assign(seed=range(40)).rename(columns={"lr": name}))
    message = refusal(file)
    assert "their mean would mix settings" in message
    assert [row["seeds"] for row in followed(message)["arms"]] == [5, 5]
    assert [row["seeds"] for row in judge(file, f"--ignore {shlex.quote(name)}")["arms"]] == [20, 20]


def test_a_column_that_only_may_be_a_setting_is_refused_as_a_grid_and_otherwise_named(save):
    frame = sweep().rename(columns={"lr": "gamma"})
    assert "--over gamma" in refusal(save(frame))
    assert "They differ in 'gamma'" in judge(save(frame.assign(seed=range(40), gamma=np.arange(40) / 7)))["warnings"][0]


def test_a_second_setting_is_added_to_those_that_the_user_named(save):
    frame = pd.concat(
        [sweep(wd=0.1, min_lr=lambda own: own.lr / 10), sweep(state=1, wd=0, min_lr=lambda own: own.lr / 10)]
    )
    assert "--over lr,wd " in refusal(save(frame), "--select-on val_loss --over lr")
    assert "--over lr,wd " in refusal(save(frame))


def test_a_setting_in_which_the_arms_differ_is_named_and_an_arms_own_parameter_is_not(save):
    frame = best().assign(**{"params.epochs": [10] * 5 + [100] * 5, "params.alpha": [None] * 5 + [0.5] * 5})
    (warning,) = judge(save(frame))["warnings"]
    assert warning.endswith("They also differ in 'epochs'.")


def test_a_column_takes_one_role_and_may_be_set_aside(save):
    frame = best().rename(columns={"activation": "model"}).assign(steps=-1)
    assert "--column steps=" in refusal(save(frame), "--column activation=model")
    assert judge(save(frame), "--column activation=model --column steps=")["decisions"][0]["finding"] == "wins"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--column score", "write NAME=COLUMN"),
        ("--column val/loss=score", "the usual name comes first"),
        ("--column score=", "the score is required"),
        ("--column score=a --column score=b", "names both"),
        ("--column score=acc", "--column score=acc: .* has no column 'acc'. Its header has"),
        ("--over lr", "needs a validation column"),
        ("--select-on val_loss --where lr=0.1", "Name them with --over"),
        ("--select-on val_loss --over lr,seed", "'seed' is the seed"),
        ("--select-on lr --over lr", "no validation score"),
        ("--select-on val_loss --over rate", "no column 'rate'"),
        ("--select-on val_loss --over lr --select-by best", "must be lowest or highest"),
    ],
)
def test_a_wrong_option_is_refused(save, options, words):
    with pytest.raises(InputError, match=words):
        judge(save(sweep()), options)
