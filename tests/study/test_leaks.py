"""Tables on which a random split gives a score that is too good, really trained with nothing set about the split."""

import json

import numpy as np
import pytest

import actbench
from actbench.report.publishing import publish
from scripts.support.tables import patients, random_walk, tripled

CONFIG = """import actbench

def get_config():
    c = actbench.default_config()
    c.data.source, c.data.target = "table.csv", "y"
    c.models, c.activations = ["mlp(width=64, depth=2)"], ["relu"]
    c.train.steps, c.train.batch_size, c.train.learning_rate = 600, 64, 0.01
    c.tune.learning_rates, c.seeds = [], [5, 6]
    c.profile.enabled = c.probes.enabled = False
    return c
"""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def config(tmp_path):
    def config(frame):
        frame.to_csv(tmp_path / "table.csv", index=False)
        (tmp_path / "study.py").write_text(CONFIG)
        return tmp_path / "study.py"

    return config


@pytest.fixture
def score(config, tmp_path):
    """Trains on a frame into the folder `out`, and returns the first arm's mean test score."""

    def score(frame, *overrides, out="out"):
        study = actbench.run(config(frame), tmp_path / out, True, overrides=overrides).study
        arm = study.manifest.arms[0]
        return np.mean(
            [test.scores.metrics[study.manifest.metric] for (_, run), test in study.tests.items() if arm.owns(run)]
        )

    return score


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (patients, ("data.group", "data.time", "data.split")),
        (random_walk, ("data.group", "data.time", "data.split")),
        (lambda rng: tripled(rng).assign(outcome=lambda frame: frame["y"]), ("data.ignore", "data.keep")),
        (lambda rng: random_walk(rng)[["x0", "x1"]].assign(y=rng.integers(0, 18, 600)), ("data.task",)),
    ],
    ids=["patients", "a random walk", "a copy of the target", "a count of 18 values"],
)
def test_a_question_exits_2_before_anything_is_written_and_names_its_keys(config, tmp_path, rng, make, keys):
    with pytest.raises(actbench.InputError) as error:
        actbench.run(config(make(rng)), tmp_path / "out", True)
    assert error.value.exit_code == 2
    assert all(key in str(error.value) for key in keys)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_coin_flips_for_patients_score_a_half_and_the_interval_is_over_patients(score, tmp_path, rng):
    frame = patients(rng).assign(patient_id=lambda frame: frame["patient_id"].map("Jones-{}".format))
    assert score(frame, "data.split=random", "data.ignore=patient_id", out="plain") > 0.95
    # The 20 test patients give a standard error of 0.11.
    assert score(frame, "data.group=patient_id", "activations=relu,tanh") == pytest.approx(0.5, abs=0.22)

    publish(tmp_path / "out", tmp_path / "copy")
    results = [actbench.load(tmp_path / name) for name in ("out", "copy")]
    ours, published = (json.loads(each.report("json"))["comparisons"] for each in results)
    assert ours == published
    assert any(row["joint_low"] is not None for row in ours)
    study = results[1].study
    for key in study.tests:
        assert study.test_examples(*key)["block"].tolist() == np.repeat(np.arange(20), 12).tolist()
    assert not any(b"Jones" in file.read_bytes() for file in (tmp_path / "copy").rglob("*.*"))


@pytest.mark.slow
def test_a_random_walk_is_forecast_and_not_interpolated(score, rng):
    frame = random_walk(rng)
    y = frame["y"].to_numpy()
    forecast = score(frame, "data.time=date")
    assert forecast > y[480:].std()  # Nothing foretells a random walk, so even the test period's own mean does better.
    assert score(frame, "data.split=random", out="plain") < forecast / 2


@pytest.mark.slow
def test_tripled_rows_with_random_labels_score_a_half(score, rng):
    frame = tripled(rng)
    assert score(frame, "data.split=random", out="plain") > 0.8
    assert score(frame) == pytest.approx(0.5, abs=0.13)  # The 60 distinct test rows give a standard error of 0.065.
