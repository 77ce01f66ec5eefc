"""Users' losses, and label smoothing."""

import numpy as np
import pytest
from scipy.special import log_softmax

from tests.small import ONE_ARM, arrays

ONE_RUN = (*ONE_ARM, "seeds=5", "train.precision=highest")


def only(results):
    (run,) = results.study.runs.values()
    return run


def assert_agree(one, other):
    assert one.id != other.id
    assert one.curves.train_loss == pytest.approx(other.curves.train_loss, rel=1e-3)
    assert one.val.metrics == pytest.approx(other.val.metrics, rel=1e-3)
    assert (one.initial_loss, one.final_loss) == pytest.approx((other.initial_loss, other.final_loss), rel=1e-3)


@pytest.mark.parametrize(
    "overrides",
    [
        ("models=mlp(width=24, dropout=0.2, norm=batch)",),
        ("execution.packing=stacked", "execution.stack_size=2", "train.label_smoothing=0.2"),
        (
            "data.source=text.txt",
            "data.split=random",
            "models=transformer(width=8, depth=1, heads=2, context=6)",
            "train.label_smoothing=0.1",
        ),
    ],
    ids=["dropout and batch norm", "stacked and smoothed", "text"],
)
@pytest.mark.slow
def test_a_plugin_that_restates_cross_entropy_agrees_with_the_built_in(own, overrides):
    (own.root / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    built_in, plugin = own.run(*ONE_RUN, *overrides), own.run(*ONE_RUN, *overrides, "train.loss=cross_entropy", out="b")
    assert_agree(only(built_in), only(plugin))
    assert built_in.arms.flops[0] == plugin.arms.flops[0]


def test_binary_smoothing_is_optimised_and_the_reported_loss_is_plain(own):
    own.write_data(**{name: y % 2 for name, y in arrays().items() if name.startswith("y")})
    results = own.run(*ONE_RUN, "data.task=binary", "train.label_smoothing=0.3", "train.select=last")

    def loss(split, smoothing):
        logits, y = results.predictions(only(results).id, split)
        logs, share = log_softmax(np.column_stack([0 * logits, logits]), axis=1), y * (1 - smoothing) + smoothing / 2
        return -np.mean(share * logs[:, 1] + (1 - share) * logs[:, 0])

    assert only(results).final_loss == pytest.approx(loss("train", 0.3), rel=1e-5)
    assert only(results).val.metrics["loss"] == pytest.approx(loss("val", 0), rel=1e-5)


def test_a_negative_loss_is_neither_a_divergence_nor_a_spike(own):
    run, plain = only(own.run(*ONE_RUN, "train.loss=below_zero")), only(own.run(*ONE_RUN, out="b"))
    assert (run.status, run.spikes) == ("done", 0)
    assert run.final_loss == pytest.approx(plain.final_loss - 5, abs=1e-3)
    assert run.val.metrics == pytest.approx(plain.val.metrics, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["gradient_penalty", "curvature_penalty"])
def test_derivatives_of_a_strided_cnn_do_not_depend_on_the_cpu_optimizations(own, loss):
    overrides = ("data.source=digits", "models=cnn(width=4, norm=layer)", "activations=silu", f"train.loss={loss}")
    runs = [
        only(own.run(*ONE_RUN, *overrides, "train.steps=10", f"execution.cpu_optimizations={on}", out=on))
        for on in ("true", "false")
    ]
    assert (runs[0].id, runs[0].status) == (runs[1].id, "done")
    assert runs[0].final_loss == pytest.approx(runs[1].final_loss, rel=1e-3)


def test_the_flops_of_a_step_count_the_loss_s_calls_of_the_model(own):
    """A tangent beside the value doubles every product of the forward and of the backward pass."""
    (own.root / "more.py").write_text(
        "import actbench, jax\n@actbench.loss\ndef slope(model, x, y):\n"
        "    value, tangent = jax.jvp(model, (x,), (x,))\n    return (value * tangent).sum(axis=1)"
    )
    (plain,), (arm,) = (
        own.plan(*ONE_ARM, *more).manifest.arms for more in ([], ["plugins=more.py", "train.loss=slope"])
    )
    assert plain.flops == 2 * 16 * (2 * 6 * 24 + 3 * 24 * 24 + 3 * 24 * 3)
    assert arm.flops == 2 * plain.flops


@pytest.mark.parametrize(
    ("loss", "warned"),
    [
        ("cross_entropy", {}),
        ("gradient_penalty", {"step": "jump at z = 0"}),
        *(
            (loss, {"step": "piecewise linear", "relu": "piecewise linear", "selu": "corner at z = 0"})
            for loss in ("curvature_penalty", "hessian_penalty")
        ),
    ],
)
@pytest.mark.slow
def test_an_activation_that_is_not_smooth_enough_for_the_loss_is_pointed_out(own, loss, warned):
    warnings = own.plan("activations=step,relu,selu,elu,tanh", f"train.loss={loss}").manifest.warnings
    assert len(warnings) == len(warned)
    for warning, (name, cause) in zip(warnings, warned.items(), strict=True):
        assert f"but {name} " in warning
        assert cause in warning


def test_a_corner_in_either_input_of_a_gate_is_pointed_out(own):
    gates = 'activations=swiglu,reglu,formula("silu(g) * min(u, 7)", name="clamped")'
    first, second = own.plan(gates, "train.loss=curvature_penalty").manifest.warnings
    assert "reglu has a corner at z = 0" in first
    assert "clamped has a corner at u = 7" in second
