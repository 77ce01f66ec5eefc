"""The protocol, through whole studies."""

from collections import Counter

import numpy as np
import pytest

import actbench
from actbench import api
from actbench.errors import InputError, RunsCrashed
from actbench.executors import local as executor
from actbench.training.compiling import LaneFunction
from tests.small import ONE_ARM, arrays, results_of

pytestmark = pytest.mark.usefixtures("quick_compilation")


def runs_of(report, stage):
    return [run for run in report["runs"] if run["stage"] == stage]


@pytest.mark.parametrize("packing", ["solo", "stacked"])
@pytest.mark.slow
def test_tuning_is_equal_and_a_diverged_rate_neither_wins_nor_disturbs(small, packing):
    how = (f"execution.packing={packing}", "execution.stack_size=4")
    calm = results_of(small.run(*how, out="calm").study)
    wild = results_of(small.run(*how, "tune.learning_rates=3e-3,1e9,3e-2").study)
    report = small.report()
    assert Counter(run["activation"] for run in runs_of(report, "tune")) == {"relu": 3, "tanh": 3}
    for run in runs_of(report, "tune"):
        assert (run["status"] == "diverged") == (run["learning_rate"] == 1e9)
        if run["status"] == "diverged":
            assert run["val"] == pytest.approx({"accuracy": 1 / 3, "loss": np.log(3), "n": 45})
    assert {run_id: wild[run_id] for run_id in calm} == calm
    for activation in ("relu", "tanh"):
        trials = [run for run in runs_of(report, "tune") if run["activation"] == activation]
        best = max(trials, key=lambda run: (run["val"]["accuracy"], -run["learning_rate"]))
        tuned = [
            (run["seed"], run["learning_rate"]) for run in runs_of(report, "tuned") if run["activation"] == activation
        ]
        assert tuned == [(5, best["learning_rate"]), (6, best["learning_rate"])]


def test_an_arm_whose_every_trial_diverged_has_no_tuned_runs(small):
    small.run("tune.learning_rates=1e9", test=True)
    assert runs_of(small.report(), "tuned") == []
    assert small.report()["decisions"][0]["finding"] != "wins"


def test_an_arm_compiles_once_for_all_rates_seeds_and_knobs(small, monkeypatch):
    made, original = set(), LaneFunction.compile
    monkeypatch.setattr(LaneFunction, "compile", lambda self, *args: made.add(self) or original(self, *args))
    knobs = "tune.knobs={'leaky_relu': {'alpha': [0.01, 0.5]}}"
    study = small.run("activations=leaky_relu", knobs, "tune.trials=4").study
    assert len(made) == 4  # initialisation, training, scoring and selection
    assert len({study.runs[trial.run_id(0)].initial_loss for trial in study.manifest.arms[0].trials}) == 4


def test_test_data_changes_no_validation_score_and_no_selection(small):
    honest = small.run(test=True, out="honest")
    rng, data = np.random.default_rng(1), arrays()
    small.write_data(y_test=rng.permutation(data["y_test"]), x_test=data["x_test"] * 3 + 1)
    scrambled = small.run(test=True)
    assert results_of(scrambled.study) == results_of(honest.study)
    assert list(scrambled.arms.learning_rate) == list(honest.arms.learning_rate)
    assert scrambled.arms.test_accuracy.max() < 0.55 < honest.arms.test_accuracy.min()


@pytest.mark.slow
def test_the_ledger_counts_questions_and_not_commands(small):
    def seen():
        report = small.report()
        return report["test_looks"], {run["stage"] for run in report["runs"] if run["test"]}

    small.run()
    assert seen() == (0, set())
    assert not list(small.out.rglob("test-*"))
    api.look(small.out)
    api.look(small.out)
    small.run("activations=tanh,relu", "baselines=relu", "seeds=6,5", test=True)
    assert seen() == (1, {"swap", "tuned"})
    small.run("decision.margin=0.1")
    assert seen() == (1, set())
    for looks, change in enumerate(["decision.margin=0.1", "baselines=tanh", "seeds=5,6,7"], start=2):
        small.run(change, test=True)
        assert seen()[0] == looks
    small.write_data(y_test=arrays()["y_test"][::-1])
    api.look(small.out)
    assert seen() == (5, {"swap", "tuned"})


def test_the_loaded_model_gives_the_stored_test_scores(small):
    results = small.run(test=True)
    dataset, run = small.plan().arms[0].dataset, runs_of(small.report(), "tuned")[-1]
    logits = actbench.load(small.out).model(run["id"])(dataset.training.inputs(dataset.test.x))
    correct = np.asarray(logits).argmax(axis=1) == arrays()["y_test"]
    assert (run["test"]["accuracy"], run["test"]["n"]) == (correct.mean(), 50)
    assert (results.study.test_examples(dataset.test_fingerprint, run["id"])["correct"] == correct).all()
    with pytest.raises(InputError, match="no weights"):
        results.model(runs_of(small.report(), "tune")[0]["id"])


def test_a_diverged_run_gets_the_constant_predictors_test_score(small):
    small.run(*ONE_ARM, "train.learning_rate=1e30", test=True)
    for run in small.report()["runs"]:
        assert run["test"] == pytest.approx({"accuracy": 17 / 50, "loss": np.log(3), "n": 50})


def test_a_crash_spares_the_others_is_never_scored_and_is_tried_again(small, monkeypatch):
    def failing(pack, *arguments):
        if pack.program.workload.model_config.activation.definition.name == "tanh":
            raise MemoryError("none left")
        return original(pack, *arguments)

    original = executor.train
    with monkeypatch.context() as patch:
        patch.setattr(executor, "train", failing)
        with pytest.raises(RunsCrashed, match=r"tanh.*MemoryError: none left"):
            small.run(test=True)
    found = {(run["activation"], run["status"], run["val"] is None) for run in small.report()["runs"]}
    assert found == {("relu", "done", False), ("tanh", "crashed", True)}
    with pytest.raises(InputError, match="incomplete"):
        api.look(small.out)
    assert set(small.run().runs.status) == {"done"}
    assert small.report()["test_looks"] == 0


def test_a_study_that_selects_nothing_needs_no_validation_split(small):
    small.run(*ONE_ARM, "data.source=digits", "data.val_fraction=0", "train.select=last", test=True)
    assert all(run["val"] is None and run["test"]["accuracy"] > 0.5 for run in small.report()["runs"])


def test_a_config_dict_runs_like_a_file(small):
    c = actbench.default_config()
    c.data.source, c.models, c.activations, c.seeds = small.root / "data.npz", ["mlp(24, 2)"], ["relu"], [5, 6]
    c.train.steps, c.train.batch_size, c.train.eval_every, c.train.clip = 40, 16, 10, None
    c.tune.learning_rates, c.profile.enabled, c.probes.enabled = [], False, False
    assert results_of(actbench.run(c, small.root / "dict").study) == results_of(small.run(*ONE_ARM).study)
