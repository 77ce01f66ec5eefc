import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import actbench
from actbench import cli
from tests.small import ONE_ARM, SmallStudy, arrays


@pytest.fixture
def command(monkeypatch, capsys):
    """The command line, in this process: its exit code, standard output and standard error."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["actbench", *map(str, arguments)])
        monkeypatch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        return exit_.value.code, *capsys.readouterr()

    return call


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = SmallStudy(tmp_path_factory.mktemp("finished"))
    study.run(*ONE_ARM)
    x, y = arrays()["x_train"], arrays()["y_train"]
    np.savez(study.root / "nan.npz", x=np.where(x > 2, np.nan, x), y=y)
    np.savez(study.root / "uneven.npz", x=x, y=y[1:])
    np.savez(study.root / "pickled.npz", x=x.astype(object), y=y)
    (study.root / "broken.py").write_text("import actbench\nundefined_name\n")
    (study.root / "flat.py").write_text("import actbench\n@actbench.activation\ndef flat(z):\n    return z.sum()\n")
    return study


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["train.stpes=5"], "Did you mean 'train.steps'"),
        (["activations=relu,gleu"], "Did you mean"),
        (["activations=relu,smooth_leaky(a=1.5)"], "0 < a < 1"),
        (["activations=smooth_leaky,smooth_leaky(a=0.1)"], "duplicate"),
        (["baselines=silu"], "'silu' is not an arm"),
        (["seeds=0,1", "tune.seeds=0"], "overlap"),
        (["activations=relu,swiglu", "models=mlp(width=2)"], "Write width="),
        (["plugins=broken.py"], "broken.py, line 2: NameError"),
        (["plugins=absent.py"], "absent.py: no such file"),
        (["plugins=flat.py", "activations=relu,flat"], "shape"),
        (["data.source=nan.npz"], "NaN"),
        (["data.source=uneven.npz"], "95"),
        (["data.source=pickled.npz"], "pickle"),
        (["seeds=range(10, 90000)"], "the limit is 100,000"),
    ],
)
def test_bad_input_exits_2_with_one_message_and_touches_nothing(command, finished, overrides, cause):
    before = finished.snapshot()
    code, out, err = command(*finished.command("run", *overrides))
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert cause in err
    assert finished.snapshot() == before


@pytest.mark.slow
def test_plan_counts_as_by_hand(command, small):
    code, out, _ = command(*small.command("plan", "activations=relu,swiglu"), "--json")
    relu, swiglu = json.loads(out)["arms"]
    forward = 2 * 16 * (6 * 24 + 24 * 24 + 24 * 3)
    assert (code, relu["width"], relu["params"], relu["mismatch"]) == (0, 24, 7 * 24 + 25 * 24 + 25 * 3, 0)
    assert relu["flops"] == 3 * forward - 2 * 16 * 6 * 24  # The input needs no gradient.
    assert (swiglu["width"], swiglu["params"]) == (16, 2 * 7 * 16 + 2 * 17 * 16 + 17 * 3)
    assert swiglu["mismatch"] == pytest.approx(819 / 843 - 1)
    assert 0 < json.loads(out)["estimate"]["least_seconds"] <= json.loads(out)["estimate"]["most_seconds"]
    assert "12 new, 0 reused" in command(*small.command("plan"))[1]


def test_run_ends_with_a_finding_and_a_table_in_the_default_folder(command, small, monkeypatch):
    monkeypatch.chdir(small.root)
    monkeypatch.setenv("COLUMNS", "80")
    code, out, err = command("run", "study.py", "--test")
    assert code == 0
    assert max(len(line) for line in out.splitlines() if not line.startswith("  Next: actbench run runs/study ")) <= 80
    assert "0 of 2" in out.partition("\ntanh: unsettled. ")[2]
    assert err.index("[yours: train.steps, train.batch_size]") < err.index("Estimated time") < err.index("swap, tune")
    assert command("test", "runs/study")[:2] == (0, out)


def test_data_shows_a_text_under_the_defaults_that_run_gives_it(command, small):
    (small.root / "a.txt").write_text("".join(np.random.default_rng(0).choice(list("abcdef "), 6000)))
    overrides = ("data.source=a.txt", "models=transformer(width=8, depth=1, heads=1, context=8)")
    found = json.loads(command("data", small.config, *(f"--set={each}" for each in overrides), "--json")[1])
    assert found["fingerprint"] == small.plan(*overrides).manifest.data.fingerprint


def test_list_and_version(command):
    code, out, _ = command("list")
    assert code == 0
    assert all(name in out for name in ("smooth_leaky", "swiglu", "mlp", "mnist1d", "matched"))
    assert command("--version")[:2] == (0, f"actbench {actbench.__version__}\n")


@pytest.mark.parametrize("name", ["status", "report", "test", "profile"])
def test_a_folder_that_is_no_study_exits_2(command, tmp_path, name):
    code, _, err = command(name, tmp_path / "absent")
    assert (code, "not a study folder" in err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize(
    ("name", "unwanted"),
    [("--help", "jax"), ("status", "jax"), ("report", "jax"), ("plan", "tensorflow_datasets")],
)
def test_heavy_libraries_load_only_where_they_are_needed(finished, name, unwanted):
    arguments = {"--help": [name], "plan": finished.command("plan")}.get(name, [name, finished.out])
    line = [sys.executable, "-X", "importtime", "-m", "actbench", *arguments]
    imports = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    assert unwanted not in {row.rpartition("|")[2].strip() for row in imports.splitlines()}
