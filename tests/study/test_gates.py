"""Activations of two inputs in studies."""

from pathlib import Path

import pytest

import actbench
from actbench.config import load_config
from actbench.study.probing import probe_config
from tests.activations.conftest import gates  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick_compilation")
slow = pytest.mark.slow
FORMULA = 'formula("silu(g) * u")'
QUICK = "tune.learning_rates=", "seeds=5"
OWN_MODELS = Path(__file__).parents[1] / "models" / "plugin.py"


def losses(small):
    return {run["activation"]: run["val"]["loss"] for run in small.report()["runs"]}


@pytest.mark.slow
def test_a_restated_swiglu_gets_the_same_width_scores_and_probes(small, gates):  # noqa: F811
    study = small.run(f"plugins={gates}", f"activations=swiglu,restated,{FORMULA}", "probes.enabled=true", *QUICK).study
    assert {(arm.width, arm.params, arm.flops) for arm in study.manifest.arms} == {
        (16, 819, study.manifest.arms[0].flops)
    }
    builtin, *ours = (study.runs[arm.swap.run_id(5)] for arm in study.manifest.arms)
    for run in ours:
        assert run.initial_loss == pytest.approx(builtin.initial_loss, rel=1e-6)
        assert run.curves.val["loss"] == pytest.approx(builtin.curves.val["loss"], rel=1e-4)
        for site, same in zip(run.probes.initial, builtin.probes.initial, strict=True):
            assert site.model_dump(exclude={"site"}) == pytest.approx(same.model_dump(exclude={"site"}), rel=1e-4)
    report = actbench.load(small.out).report
    assert r"\[ f(g, u) = \mathrm{silu}\left(g\right)\,u \]" in report("latex")
    assert "```math\nf(g, u) = " in report("md")
    assert "<mi>g</mi><mo>,</mo><mi>u</mi>" in (small.out / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "mlp(width=32, norm=batch, dropout=0.1)",
        "cnn(width=8)",
        "compact",
        *(
            pytest.param(model, marks=pytest.mark.slow)
            for model in (
                "resmlp(width=16, depth=1)",
                "resnet(width=12, depth=2)",
                "vit(width=24, depth=1, heads=2, patch=4)",
                "transformer(width=24, depth=1, heads=2, context=8)",
                "scanned",
            )
        ),
    ],
)
def test_every_family_and_own_model_trains_it_as_it_trains_swiglu(small, model):
    (small.root / "text.txt").write_text(" ".join(map(str, range(3000))))
    source = "text.txt" if "context" in model else "digits" if "(" in model else "data.npz"
    settings = f"data.source={source}", "train.steps=10", "train.optimizer=sgd", "train.clip=1", *QUICK
    small.run(f"plugins={OWN_MODELS}", f"models={model}", f"activations=swiglu,{FORMULA}", *settings)
    assert losses(small)[FORMULA] == pytest.approx(losses(small)["swiglu"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp(width=24, depth=2)", "compact"])
def test_a_knob_is_learned_per_channel_in_bfloat16_while_another_is_tuned(small, gates, model):  # noqa: F811
    arm = 'clamped(limit=2, learn=[alpha], per_channel=True, name="own")'
    settings = "train.dtype=bfloat16", "init=critical", 'tune.knobs={"own": {"limit": [0.5, 3]}}', "seeds=5"
    study = small.run(f"plugins={gates},{OWN_MODELS}", f"models={model}", f"activations={arm}", *settings).study
    for run in study.runs.values():
        assert run.final_loss < run.initial_loss
        assert {path.rpartition("/")[2] for path in run.curves.knobs} == {"alpha"}
        assert all(abs(path[-1] - 1.702) > 1e-4 for path in run.curves.knobs.values())


@pytest.mark.slow
def test_stacked_runs_agree_with_solo_ones_while_knobs_are_tuned_and_learned(small):
    arm = 'formula("silu(a * g) * clip(u, -c, c)", a=1, c=2, learn=a, name="own")'
    settings = f"activations={arm}", 'tune.knobs={"own": {"c": [0.5, 3]}}', "train.optimizer=sgd"
    solo, stacked = (
        small.run(*settings, f"execution.packing={packing}", out=packing).study.runs for packing in ("solo", "stacked")
    )
    assert {run.environment.packing for run in stacked.values()} == {"stacked"}
    losses = {run_id: run.final_loss for run_id, run in solo.items()}
    assert {run_id: run.final_loss for run_id, run in stacked.items()} == pytest.approx(losses, rel=1e-4)


def test_probing_drelu_finds_three_quarters_zeros_and_the_predicted_moment(small):
    settings = 'activations=formula("relu(g) * relu(u)", name="drelu")', "models=mlp(width=1024, depth=2)"
    (arm,), _ = probe_config(load_config(small.config, (*settings, "budget.match=none")))
    first, second = arm.sites
    assert (arm.name, first.sparse, first.saturated) == ("drelu", pytest.approx(0.75, 0.03), pytest.approx(0.5, 0.03))
    assert second.second_moment == pytest.approx(second.predicted_second_moment, rel=0.25)
