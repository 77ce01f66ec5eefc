"""Studies whose arms are spelled with `sites(...)` and `layers(...)`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import actbench
from actbench.cli.app import app
from actbench.store import StudyFolder
from actbench.training.loop import Pack
from actbench.training.programs import Programs
from tests.small import ONE_ARM, results_of
from tests.training.stopping import trained

pytestmark = pytest.mark.usefixtures("quick_compilation")
PLUGIN = Path(__file__).parents[1] / "models" / "site_plugin.py"
EVERY = 'sites(layers(bounded, swiglu), norm=dyt, gate=formula("sigmoid(a * z)", a=2), router=sigmoid, name="every")'
OWN = (f"plugins={PLUGIN}", "models=own(l1=0.1)", f"activations={EVERY}")


@pytest.mark.slow
def test_other_spellings_of_swiglu_give_its_runs_exactly(small):
    """Each is trained in a folder of its own, so none is merely reused."""
    spellings = ("swiglu", "sites(hidden=swiglu)", "layers(swiglu, swiglu)")
    runs = [small.run(*ONE_ARM, "seeds=1", f"activations={text}", out=f"{i}") for i, text in enumerate(spellings)]
    assert results_of(runs[0].study) == results_of(runs[1].study) == results_of(runs[2].study) != {}


def test_a_site_that_the_model_lacks_is_refused_before_anything_is_written(small):
    with pytest.raises(actbench.InputError, match=r"no gate site.* The model's sites are: hidden \(depth 2\)\."):
        small.run("activations=relu,sites(relu, gate=sigmoid)")
    assert not small.out.exists()


def test_the_plan_notes_unequal_shares_and_a_recipe_of_some_layers(small):
    (arm,) = small.plan("models=mlp(width=4, depth=3)", "activations=layers(selu, relu)").manifest.arms
    assert arm.notes == ("own recipe: lecun weights in some layers", "unequal shares of the hidden site: 2, 1 layers")


@pytest.mark.slow
def test_an_arm_of_every_site_is_tuned_stopped_continued_reported_and_published(small):
    knobs = {"every": {"norm.alpha": [0.2, 2], "hidden.0.alpha": [0.1, 0.5]}}
    tuning = f"tune.knobs={json.dumps(knobs)}", "tune.trials=2"
    overrides = (*OWN, *tuning, "train.remat=true", "train.accumulate=2")
    plan, folder = small.plan(*overrides), StudyFolder(small.out)
    (arm,) = plan.arms
    assert len({trial.workload for trial in arm.trials.values()}) == 1
    folder.write_manifest(plan.manifest, plan.root)
    workload, job = arm.job(arm.record.swap, 5)
    program = Programs(plan.manifest).of(workload)
    (whole,), _ = trained(Pack(program, [job]), small.root / "whole")
    assert trained(Pack(program, [job]), folder.checkpoints_of([job.id], None), stop_at=20)[0] is None
    results = small.run(*overrides, test=True)
    assert results.study.runs[job.id].curves == whole.record.curves

    run = results.runs.query("stage == 'tuned'").id.iloc[0]
    trial = next(trial for trial in arm.record.trials if run.startswith(trial.key))
    curve = results.study.runs[run].curves.knobs["layers/1/0/norm/alpha"]
    assert curve[0] == pytest.approx(trial.knobs["norm.alpha"], abs=10 * trial.learning_rate)
    assert len(set(curve)) == 4
    model = results.model(run)
    assert model.layers[1][0].up.site.knob_values()["alpha"] == pytest.approx(trial.knobs["hidden.0.alpha"])
    np.testing.assert_allclose(model(arm.dataset.training.val.x), results.predictions(run, "val").outputs, atol=1e-5)
    assert "at the site gate" in results.report("md")
    assert "every, at norm" in results.report("html")

    for command in (["publish", small.out, small.root / "copy"], ["to-torch", "every", "--from", small.out]):
        found = CliRunner().invoke(app, list(map(str, command)))
        assert found.exit_code == 0, found.output
    assert [each.activation for each in actbench.load(small.root / "copy").study.manifest.arms] == [EVERY]


@pytest.mark.slow
def test_every_site_and_a_penalty_train_alike_sharded_and_stacked(small):
    overrides = (*ONE_ARM, *OWN, "train.optimizer=muon", "train.batch_size=8", "train.remat=true")
    command = [sys.executable, "-m", "tests.models.on_devices", small.config, *overrides]
    forced = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    process = subprocess.run(command, env=forced, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
