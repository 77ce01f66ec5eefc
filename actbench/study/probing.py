"""Looks inside every arm of a config before training: it measures each site, predicts it by theory, and diagnoses."""

import contextlib
import math
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from actbench.activations import Activation, sample_shape
from actbench.config import Config, ExecutionSettings
from actbench.errors import InputError
from actbench.lab import critical_point
from actbench.lab.gaussian import Unresolved
from actbench.lab.theory import Signal
from actbench.models import Hyperparameters
from actbench.records.runs import ArmView, Histogram, SiteView
from actbench.runtime import fixed_settings
from actbench.study.arms import PlannedArm
from actbench.study.plan import make_plan
from actbench.training.probes import Measured, Prober
from actbench.training.program import Program
from actbench.training.workload import Workload

MOMENT_FOLD = 100
"""A change of the second moment by this factor, from the first site to the last, counts as a problem."""
GRADIENT_FOLD = 100
DEAD_SHARE = 0.25
SATURATED_SHARE = 0.5
"""A site is saturated if this share of its inputs meets a tiny derivative. Exact zeros, as ReLU gives, do not count."""


def diagnose(sites: Sequence[SiteView], can_be_critical: bool) -> Iterator[str]:
    advice = "try init=critical" if can_be_critical else "try normalisation layers, skips or fewer layers"
    if not sites:
        yield "No site can be seen: each is inside a transformation of the model's own, such as nnx.scan."
    elif broken := next((site for site in sites if site.second_moment is None), None):
        yield f"The signal overflows or is not a number from {broken.site} on; run `actbench check`, or {advice}."
    elif all(site.dead == 1 for site in sites):
        yield "The slope is 0 at every input, so no gradient passes and the layers before a site cannot learn."
    else:
        yield from _signal(sites, advice)
        yield from _gradient(sites, advice)
        yield from _units(sites)


def _signal(sites: Sequence[SiteView], advice: str) -> Iterator[str]:
    first, last = sites[0], sites[-1]
    if change := _change(first.second_moment, last.second_moment, MOMENT_FOLD):
        predicted = first.predicted_second_moment, last.predicted_second_moment
        if None not in predicted and not _change(*predicted, 10):
            advice = "a wide network would hold it, so try wider layers"
        yield f"The second moment {change} over {len(sites)} layers; {advice}."
    elif change := _change(first.median_second_moment, last.median_second_moment, MOMENT_FOLD):
        yield f"The median example's second moment {change} over {len(sites)} layers, which the mean hides; {advice}."


def _gradient(sites: Sequence[SiteView], advice: str) -> Iterator[str]:
    first, last = sites[0].grad_norm, sites[-1].grad_norm
    if any(site.grad_norm is None for site in sites):
        yield "The gradient is not finite; run `actbench check`."
    elif not any(site.grad_norm for site in sites):
        yield "No gradient reaches any site at the first step."
    elif change := _change(last, first, GRADIENT_FOLD):
        yield f"The gradient {change} on its way back through {len(sites)} layers; {advice}."


def _units(sites: Sequence[SiteView]) -> Iterator[str]:
    dead = max(sites, key=lambda site: site.dead or 0)
    if dead.dead and dead.dead > DEAD_SHARE:
        yield (
            f"{dead.dead:.0%} of the units of {dead.site} are dead on every example; try an activation whose slope is "
            "never 0, or normalisation layers."
        )
    flat = max(sites, key=lambda site: (site.saturated or 0) - (site.sparse or 0))
    if (flat.saturated or 0) - (flat.sparse or 0) > SATURATED_SHARE:
        yield (
            f"{flat.saturated:.0%} of the inputs of {flat.site} meet a tiny slope, at a second moment of "
            f"{flat.second_moment:.3g}; scale the inputs or the weights to where the function has its slope."
        )


def _change(before: float | None, after: float | None, fold: float) -> str | None:
    """Describe a change by a factor of at least `fold`, as in `falls 30,000-fold`. A smaller change gives None."""
    if not before or after is None:
        return None
    if not after:
        return "falls to 0"
    ratio = float(f"{max(after / before, before / after):.2g}")
    size = f"{ratio:,.0f}" if ratio < 1e9 else f"{ratio:.1e}"
    return f"{'falls' if after < before else 'grows'} {size}-fold" if ratio >= fold else None


_GROUPS = 16
"""Examples are grouped by their size, and each group is followed through the layers."""


@fixed_settings()
def probe_config(config: Config) -> tuple[list[ArmView], tuple[str, ...]]:
    """Return a view of each arm at the initial weights of its first reported run, and the plan's warnings."""
    plan = make_plan(config)
    arms = [arm for arm in plan.arms if not arm.record.reference]
    if not arms:
        raise InputError("there is nothing to probe: no model of this config has an activation")
    return [_view(arm, config.settings.seeds[0], config.settings.execution) for arm in arms], plan.manifest.warnings


def _view(arm: PlannedArm, seed: int, execution: ExecutionSettings) -> ArmView:
    workload, job = arm.job(arm.record.swap, seed)
    program, assignment = Program(workload, execution=execution), workload.model_config.assignment
    prober = Prober(program, keep=16384)
    (measured,) = prober.measure(program.init([job]).weights)
    no_theory = _why_no_theory(workload)
    predicted = [math.nan] * len(measured)
    init = workload.model_config.init
    can_be_critical = False
    try:
        if not no_theory:
            predicted = _predict(workload, job.hyperparameters, len(measured))
    except Unresolved as error:
        no_theory = str(error)
    with contextlib.suppress(Unresolved):
        can_be_critical = init != "critical" and all(
            not each.definition.recipe.init and critical_point(each) for each in assignment.hidden
        )
    sites = tuple(_site(*pair) for pair in zip(measured, predicted, strict=True))
    return ArmView(
        ablation=arm.record.ablation,
        rung=arm.record.rung,
        model=arm.record.model,
        activation=arm.record.activation,
        name=assignment.name,
        init=init,
        seed=seed,
        examples=prober.examples,
        sites=sites,
        no_theory=no_theory,
        problems=tuple(diagnose(sites, can_be_critical)),
    )


def _site(found: Measured, predicted: float) -> SiteView:
    median = float(np.median(found.example_moments))
    figures = found.figures | {"median_second_moment": median, "predicted_second_moment": predicted}
    known = {name: value if math.isfinite(value) else None for name, value in figures.items()}
    return SiteView(site=found.site, histogram=_histogram(found.activation, found.inputs), **known)


def _why_no_theory(workload: Workload) -> str | None:
    model_config = workload.model_config
    family, arguments = model_config.model.family, model_config.model.arguments
    extras = arguments.keys() - {"width", "depth", "dropout", "init"}
    if family.name != "mlp" or family.source or any(arguments[key] != family.parameters[key].default for key in extras):
        return "the theory is for a plain mlp, with biases and without skips or normalisation"
    if not (activation := model_config.assignment.sole):
        return "the theory is for one activation in all layers"
    if activation.definition.kind == "vector":
        return "the theory is for pointwise and gated activations"
    if model_config.init not in ("matched", "he", "lecun", "critical"):
        return "the theory is for normal weights: init = matched, he, lecun or critical"
    return None


def _predict(workload: Workload, hyperparameters: Hyperparameters, depth: int) -> list[float]:
    """Predict each layer's second moment by groups of examples, because the map from layer to layer is not linear."""
    signal = Signal(workload.model_config.assignment.hidden[0])
    scales, sample = hyperparameters.scales, workload.data.sample
    x = np.asarray(workload.data.inputs(jnp.asarray(sample.x)), np.float64).reshape(len(sample), -1)
    groups = np.array_split(np.sort(np.mean(x**2, axis=1)), min(_GROUPS, len(x)))
    moments, means = [scales.input_gain**2 * float(group.mean()) for group in groups], []
    for _ in range(depth):
        means.append(float(np.average(moments, weights=[len(group) for group in groups])))
        moments = [scales.gain**2 * signal.moments(max(q, 1e-200)).second + scales.bias_std**2 for q in moments]
    return means


def _histogram(activation: Activation, inputs: np.ndarray) -> Histogram | None:
    """Return the histogram of a site's inputs, over a range about 0 that holds all but the outermost thousandth."""
    if not np.isfinite(inputs).all():
        return None
    reach = float(np.quantile(np.abs(inputs), 0.999)) or 1.0
    counts, edges = np.histogram(inputs, 60, (-reach, reach))
    shares = (counts / inputs.size).round(6)
    return Histogram(edges=edges.tolist(), shares=shares.tolist(), curve=sample_shape(activation, edges).value)
