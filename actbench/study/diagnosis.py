"""What is wrong with a network at initialisation, in words."""

from collections.abc import Iterator, Sequence

from actbench.records.probes import SiteView

MOMENT_FOLD = 100
"""A change of the second moment from the first site to the last that counts as a problem."""
GRADIENT_FOLD = 100
DEAD_SHARE = 0.25
SATURATED_SHARE = 0.5
"""Of a site's inputs, not counting those that give an exact zero: half of a healthy ReLU's do."""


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
    """Such as `falls 30,000-fold`, if it is at least `fold`."""
    if not before or after is None:
        return None
    if not after:
        return "falls to 0"
    ratio = float(f"{max(after / before, before / after):.2g}")
    size = f"{ratio:,.0f}" if ratio < 1e9 else f"{ratio:.1e}"
    return f"{'falls' if after < before else 'grows'} {size}-fold" if ratio >= fold else None
