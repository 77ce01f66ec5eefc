"""Exports that the real clients of MLflow and Optuna make go to findings, and agree with pandas and SciPy."""

import json
import math

import pytest
from click.testing import CliRunner

import actbench
from tests.report.sweeps import RATES, assert_agrees, at, followed, judge, refusal, sweep

FRAME = sweep(seeds=4)


@pytest.fixture(scope="module")
def mlflow_runs(tmp_path_factory):
    """Log the sweep under one parent run, with a run that failed and was repeated, and a rate that diverged."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("DO_NOT_TRACK", "true")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        patch.chdir(folder)
        import mlflow
        from mlflow.experiments import commands

        client = mlflow.MlflowClient()
        experiment = client.create_experiment("sweep")
        client.set_terminated(parent := client.create_run(experiment).info.run_id)

        def log(run, status, **metrics):
            own = client.create_run(experiment, tags={"mlflow.parentRunId": parent}).info.run_id
            params = {"activation": run.activation, "seed": run.seed, "lr": run.lr, "out_dir": f"out/{run.seed}"}
            client.log_batch(
                own,
                [mlflow.entities.Metric(key.replace("_", "/"), value, 0, 0) for key, value in metrics.items()],
                [mlflow.entities.Param(key, str(value)) for key, value in params.items()],
            )
            client.set_terminated(own, status)

        log(next(FRAME[at(FRAME, "mine", 1e-2)].itertuples()), "FAILED", val_loss=0.01, test_acc=0.99)
        for run in FRAME.itertuples():
            if (run.activation, run.lr) == ("relu", 1e-1):
                log(run, "FINISHED", val_loss=math.inf if run.seed else math.nan, test_acc=math.nan)
            else:
                log(run, "FINISHED", val_loss=run.val_loss, test_acc=run.score)
        runs = mlflow.search_runs([experiment])
        runs.to_csv(folder / "search.csv")
        written = CliRunner().invoke(commands, ["csv", "-x", experiment, "-o", str(folder / "command.csv")])
        assert written.exit_code == 0, written.output
        return folder, runs


@pytest.mark.parametrize("name", ["search.csv", "command.csv"])
def test_mlflows_files(mlflow_runs, name):
    file = mlflow_runs[0] / name
    report = judge(file, "--column score=test/acc --where status=FINISHED --select-on val/loss --over lr")
    assert_agrees(report, FRAME)
    assert report["decisions"][0]["finding"] == "wins"
    assert {"Parent runs, which only hold other runs, are left out: 1."} < set(report["warnings"])
    assert sum(row["diverged"] for row in report["settings"]) == 4
    assert followed(refusal(file)) == report


def test_mlflows_dataframe(mlflow_runs):
    options = {"columns": {"score": "metrics.test/acc"}, "where": {"status": "FINISHED"}, "over": "params.lr"}
    results = actbench.judge(mlflow_runs[1], "relu", 0.005, True, select_on="val/loss", **options)
    assert_agrees(json.loads(results.report("json")), FRAME)


def optuna_study(sampler, trials, troubled=True):
    """Run the sweep. If it is `troubled`, the lowest rate is pruned, and the highest gives relu NaN."""
    import optuna

    space = {"activation": ["relu", "mine"], "seed": list(range(4)), "lr": list(RATES)}

    def objective(trial):
        name, seed, lr = (trial.suggest_categorical(key, values) for key, values in space.items())
        (run,) = FRAME[at(FRAME, name, lr, [seed])].itertuples()
        if troubled and lr == 1e-4:
            trial.report(0.0, 0)  # A pruned trial keeps this as its value, which would be the best of all.
            raise optuna.TrialPruned
        if troubled and (name, lr) == ("relu", 1e-1):
            return math.nan
        trial.set_user_attr("test_acc", run.score)
        return run.val_loss

    samplers = {"grid": optuna.samplers.GridSampler(space, 0), "random": optuna.samplers.RandomSampler(0)}
    study = optuna.create_study(sampler=samplers[sampler])
    study.optimize(objective, trials)
    return study


def test_optunas_grid_with_pruned_and_failed_trials(tmp_path):
    study = optuna_study("grid", 32)
    study.trials_dataframe().to_csv(file := tmp_path / "trials.csv")
    report = judge(file, "--column score=test_acc --where state=COMPLETE --select-on value --over lr")
    assert_agrees(report, FRAME)
    assert report["decisions"][0]["finding"] == "wins"
    assert "relu tried 3 settings (lr 0.0001 to 0.01)" in report["warnings"][0]
    assert followed(refusal(file)) == report
    with_failures = followed(refusal(file, "--diverged-state FAIL"))
    assert "unequal" not in with_failures["decisions"][0]["sentence"]
    options = {"columns": {"score": "test_acc"}, "where": {"state": "COMPLETE"}, "select_on": "value", "over": "lr"}
    results = actbench.judge(study.trials_dataframe(multi_index=True), "relu", 0.005, True, **options)
    assert json.loads(results.report("json"))["comparisons"] == report["comparisons"]


def test_optunas_sampler_that_repeats_trials(tmp_path):
    trials = optuna_study("random", 250, troubled=False).trials_dataframe()
    trials.to_csv(file := tmp_path / "trials.csv")
    report = followed(refusal(file))
    assert_agrees(report, FRAME)
    assert report["warnings"] == ["Runs are left out because a later one has their activation, setting and seed: 218."]
