"""Speed-ups and trends on ladders whose truth follows from L = 1.6 + A C^-0.0941, the curve of Marin's experiment."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy import optimize, stats

from actbench.analysis.ladder import analyse_scaling, leave_one_out
from actbench.analysis.paired import Estimate
from actbench.analysis.scaling_curve import Rung, Runs, gain, transform_for
from actbench.analysis.speedups import Trend, with_directions
from actbench.errors import InputError

LOSS = transform_for("loss", False)
FLOPS = [1e17, 4e17, 16e17, 64e17, 256e17]
WOBBLE = np.array([-1.2, 0.3, 0.9, -0.4, 0.4])


def law(flops):
    return 1.6 + (3.8104 - 1.6) * (flops / 16e17) ** -0.0941


def runs(flops, mean, noise=0.0, seeds=5, **more):
    wobble = WOBBLE[:seeds] - WOBBLE[:seeds].mean()
    return Runs(flops, dict(enumerate((mean + noise * wobble).tolist())), **more)


def ladder(speedups, noise=0.002, baseline=None, seeds=(5,) * 5):
    """The means are exact, and the paired differences have a standard deviation of about `noise`."""
    baseline = baseline or [law(flops) for flops in FLOPS]
    return [
        Rung(
            f"r{index}",
            {
                "relu": runs(flops, base, noise, count),
                "new": runs(flops, base + law(flops * speedup) - law(flops), 2 * noise, count),
            },
        )
        for index, (flops, speedup, base, count) in enumerate(zip(FLOPS, speedups, baseline, seeds, strict=False))
    ]


def analysed(rungs, transform=LOSS, **options):
    return analyse_scaling(rungs, ["new"], ["relu"], transform, **options)


def edited(rungs, index, name, **changes):
    rung = rungs[index]
    return [
        *rungs[:index],
        Rung(rung.name, {**rung.arms, name: replace(rung.arms[name], **changes)}),
        *rungs[index + 1 :],
    ]


def rescored(rungs, function):
    def apply(own):
        return replace(own, scores={seed: function(score) for seed, score in own.scores.items()})

    return [Rung(rung.name, {name: apply(own) for name, own in rung.arms.items()}) for rung in rungs]


def ends(found):
    return [found.mean, found.low, found.high]


def width(speedup):
    return math.log(speedup.compute.high / speedup.compute.low)


@pytest.mark.parametrize("count", [3, 4, 5])
@pytest.mark.parametrize("seeds", [1, 5])
def test_marins_geglu_experiment(count, seeds):
    rungs = ladder([1] * count, noise=0, seeds=[seeds] * 5)
    rungs = edited(rungs, 2, "relu", seconds=Estimate(1 / 407_378))
    rungs = edited(rungs, 2, "new", scores=dict.fromkeys(range(seeds), 3.8028), seconds=Estimate(1 / 399_414))
    found = analysed(rungs)
    assert round(found.speedups[2].compute.mean, 3) == 1.037
    assert round(found.speedups[2].time.mean, 3) == 1.017
    assert [found.fits["relu"].exponent, found.fits["relu"].floor] == pytest.approx([0.0941, 1.6], rel=1e-4)


def test_the_curve_agrees_with_scipys_general_fit():
    losses = [4.51, 4.09, 3.83, 3.53, 3.31]
    fit = analysed(ladder([1] * 5, noise=0.2, baseline=losses)).fits["relu"]
    x = np.array(FLOPS) / 1e18
    (floor, scale, exponent), _ = optimize.curve_fit(lambda x, e, a, b: e + a * x**-b, x, losses, [2, 2, 0.1])
    expected = floor + scale * x**-exponent
    assert fit.score(FLOPS) == pytest.approx(expected, abs=1e-3)
    assert fit.curve.misfit == pytest.approx(
        np.sqrt(np.sum((expected - losses) ** 2) / 2) / -np.diff(expected).mean(), rel=0.01
    )
    assert fit.curve.r_squared == pytest.approx(np.corrcoef(expected, losses)[0, 1] ** 2, abs=1e-5)


def test_speedups_are_the_true_ones_and_are_marked_beyond_the_baselines_rungs():
    truth = [0.8, 0.5, 1.0, 3.0, 1.2]
    found = analysed(ladder(truth)).speedups
    assert [each.compute.mean for each in found] == pytest.approx(truth, rel=1e-5)
    assert all(each.compute.low < true < each.compute.high for each, true in zip(found, truth, strict=True))
    assert [each.extrapolated for each in found] == [True, False, False, False, True]
    assert {(each.reason, each.note, each.time) for each in found} == {(None, None, None)}


def test_an_offset_that_both_arms_share_cancels_and_widens_the_intervals():
    uneven = [law(flops) + offset for flops, offset in zip(FLOPS, [0.02, -0.03, 0.03, -0.03, 0.02], strict=True)]
    assert [each.compute.mean for each in analysed(ladder([1] * 5, baseline=uneven)).speedups] == pytest.approx([1] * 5)
    rough, smooth = (analysed(ladder([1.3] * 5, baseline=losses)).speedups for losses in (uneven, None))
    assert all(width(ours) > width(theirs) for ours, theirs in zip(rough, smooth, strict=True))


@pytest.mark.parametrize("alpha", [None, 0.01])
def test_the_interval_leaves_out_1_exactly_where_the_paired_test_is_significant(alpha):
    outcomes = set()
    for speedup in np.linspace(0.97, 1.03, 25):
        rungs = edited(ladder([speedup] * 4), 1, "new", alpha=alpha)
        found = analysed(rungs).speedups[1]
        p = stats.ttest_rel(*(list(own.scores.values()) for own in rungs[1].arms.values())).pvalue
        assert (not found.compute.low <= 1 <= found.compute.high) == (p < (alpha or 0.05))
        outcomes.add(p < found.alpha)
    assert outcomes == {True, False}


def test_arms_with_different_seeds_are_compared_by_welchs_rule():
    ours, theirs = {1: 2.0, 2: 2.3, 3: 2.1}, {3: 2.6, 4: 2.5, 5: 3.1, 6: 2.4}
    found, expected = gain(ours, theirs), stats.ttest_ind([*theirs.values()], [*ours.values()], equal_var=False)
    assert [found.value / found.error, found.freedom] == pytest.approx([expected.statistic, expected.df])


def test_the_candidates_own_flops_and_time_count():
    rungs = edited(ladder([1.2] * 4), 1, "new", flops=1.1 * FLOPS[1], seconds=Estimate(150, 140, 160))
    found = analysed(edited(rungs, 1, "relu", seconds=Estimate(100, 95, 105))).speedups[1]
    assert found.compute.mean == pytest.approx(1.2 / 1.1, rel=1e-5)
    assert found.time.mean == pytest.approx(1.2 * 100 / 150, rel=1e-5)
    assert (
        math.log(160 / 140) < math.log(found.time.high / found.time.low) < width(found) + math.log(160 / 140 * 105 / 95)
    )


def test_rungs_with_few_seeds_borrow_a_spread_and_say_so():
    found = analysed(ladder([1.2] * 4, seeds=(5, 3, 2, 1))).speedups
    assert ["pooled" in (each.note or "") for each in found] == [False, False, True, True]
    assert width(found[3]) > width(found[2]) > 0
    alone = analysed(ladder([1.2] * 4, seeds=(1,) * 4))
    assert {(each.compute.low, each.note) for each in alone.speedups} == {(None, "one seed gives no interval")}
    assert (alone.trends[0].slope, alone.trends[0].trend) == (None, "unsettled")


def test_equal_accuracies_on_every_seed_still_have_an_interval():
    rungs = rescored(ladder([1] * 4, noise=0), lambda loss: 1 - loss / 10)
    found = analysed(rungs, transform_for("accuracy", True), resolution=0.01).speedups[1].compute
    assert found.low < found.mean == pytest.approx(1)


@pytest.mark.parametrize(
    ("metric", "higher", "function"),
    [
        ("perplexity", False, math.exp),
        ("accuracy", True, lambda loss: 1 - loss / 10),
        ("psnr", True, lambda loss: 40 - 3 * loss),
        ("score", False, lambda loss: loss - 4),
        ("score", False, lambda loss: loss * 1e-9),
    ],
)
def test_a_metric_gives_the_speedups_of_the_loss_behind_it(metric, higher, function):
    rungs = ladder([1.1, 1.2, 0.9, 1.4])
    found = analysed(rescored(rungs, function), transform_for(metric, higher))
    for ours, theirs in zip(found.speedups, analysed(rungs).speedups, strict=True):
        assert ends(ours.compute) == pytest.approx(ends(theirs.compute), rel=1e-4)
    assert found.fits["relu"].score(FLOPS[1]) == pytest.approx(function(law(FLOPS[1])), rel=1e-5)


def test_a_perfect_accuracy_has_no_speedup():
    rungs = edited(rescored(ladder([1] * 4), lambda loss: 1 - loss / 10), 3, "new", scores={0: 1.0, 1: 1.0})
    assert "best possible score" in analysed(rungs, transform_for("accuracy", True)).speedups[3].reason


@pytest.mark.parametrize(
    ("baseline", "reason"),
    [
        ([4.0, 3.5], "a curve needs 3 rungs of different compute, and relu has 2"),
        ([3.0] * 4, "more compute does not help relu"),
        ([3.0, 2.9999, 2.9997, 2.9996], "more compute does not help relu"),
        ([3.0, 3.1, 3.3, 3.6], "more compute does not help relu"),
        ([4.0, 3.2, 3.7, 2.9, 3.0], "the curve fits relu badly"),
    ],
)
def test_a_baseline_without_a_usable_curve_gives_no_figure(baseline, reason):
    found = analysed(ladder([1.2] * 5, baseline=baseline))
    assert all(each.compute is None and reason in each.reason for each in found.speedups)
    assert (found.trends[0].slope, found.trends[0].trend) == (None, "unsettled")
    assert reason in found.trends[0].reason


def test_no_speedup_where_the_baseline_has_stopped_improving():
    found = analysed(ladder([1.05] * 5, baseline=[4.0, 3.3, 2.95, 2.8, 2.81])).speedups
    assert found[1].compute
    assert all(each.compute is None and "more compute does not help" in each.reason for each in found[3:])


def test_a_score_below_the_floor_has_no_figure():
    found = analysed(edited(ladder([1] * 4), 3, "new", scores={0: 1.5, 1: 1.51})).speedups[3]
    assert (found.compute, found.extrapolated) == (None, True)
    assert "does not reach this score" in found.reason


@pytest.mark.parametrize("name", ["relu", "new"])
@pytest.mark.parametrize("change", [{"diverged": 1, "scores": {0: 11, 1: 3.8}}, {"scores": {0: math.nan, 1: 3.8}}])
def test_a_diverged_rung_has_no_figure_and_does_not_move_the_others(name, change):
    found = analysed(edited(ladder([1.2] * 5), 2, name, **change))
    assert found.speedups[2].reason == f"{name} diverged in 1 of 2 runs on this rung"
    assert [each.compute and round(each.compute.mean, 4) for each in found.speedups] == [1.2, 1.2, None, 1.2, 1.2]
    assert found.trends[0].rungs == ("r0", "r1", "r3", "r4")


@pytest.mark.parametrize("flops", [0, -1, math.nan, math.inf])
def test_impossible_flops_are_refused(flops):
    with pytest.raises(InputError, match="the FLOPs of new on rung r1 must be above 0"):
        analysed(edited(ladder([1] * 3), 1, "new", flops=flops))


def test_a_rung_left_out_holds_1_and_carries_the_curves_error():
    found = leave_one_out(ladder([1] * 5), "relu", LOSS)
    assert [each.compute.mean for each in found] == pytest.approx([1] * 5, rel=1e-4)
    assert [each.extrapolated for each in found] == [True, False, False, False, True]
    assert width(found[0]) > width(found[2]) > 3 * width(analysed(ladder([1] * 5)).speedups[2])
    assert all("needs 3 rungs" in each.reason for each in leave_one_out(ladder([1] * 3), "relu", LOSS))


def test_a_rung_far_off_the_curve_fails_the_check():
    losses = [law(flops * (2 if index == 2 else 1)) for index, flops in enumerate(FLOPS)]
    found = leave_one_out(ladder([1] * 5, baseline=losses), "relu", LOSS)[2].compute
    assert 1 < found.low < found.mean == pytest.approx(2, rel=1e-4)


@pytest.mark.parametrize(
    ("slope", "noise", "word"),
    [(0.05, 0.002, "grows"), (-0.03, 0.002, "fades"), (0, 0.002, "holds"), (0, 0.05, "unsettled")],
)
def test_the_trend(slope, noise, word):
    rungs = ladder([1.15 * (flops / 16e17) ** slope for flops in FLOPS], noise)
    (found,) = analysed(rungs).trends
    assert (found.trend, found.flops) == (word, (1e17, 256e17))
    assert found.slope.mean == pytest.approx(slope, abs=1e-5)
    assert found.per_tenfold.mean == pytest.approx(10**slope, rel=1e-4)
    assert (found.reason is None) == (word != "unsettled")
    assert ends(analysed(rungs[::-1]).trends[0].slope) == pytest.approx(ends(found.slope))


def test_a_trend_takes_the_strictest_level_of_its_rungs():
    rungs = ladder([1.1, 1.2, 1.3, 1.4])
    strict, usual = (analysed(each).trends[0] for each in (edited(rungs, 1, "new", alpha=0.01), rungs))
    assert (strict.alpha, strict.p_holm) == (0.01, pytest.approx(5 * usual.p))
    assert strict.slope.half_width > usual.slope.half_width


def test_holms_correction_counts_every_pair_even_one_without_a_slope():
    family = [Trend("a", "relu", 0.05, slope=Estimate(0.1, 0.01, 0.19), p=p) for p in (0.01, 0.03)]
    found = with_directions([*family, Trend("c", "relu", 0.05)], 0.05)
    assert [each.p_holm for each in found] == pytest.approx([0.03, 0.06, None])
    assert [each.trend for each in found] == ["grows", "unsettled", "unsettled"]
    assert "Holm's correction for 3 trends" in found[1].reason


@pytest.mark.filterwarnings("error")
def test_any_ladder_gives_an_ordered_finite_figure_or_a_reason():
    rng, figures = np.random.default_rng(0), 0
    for _ in range(300):
        flops = 1e12 * np.cumprod(rng.choice([1, 1.01, 2, 4, 4, 100], rng.integers(0, 7)))
        means = 3 - np.cumsum(rng.choice([0, -0.05, 1e-9, 0.1, 0.2, 0.2, 0.3, 5], len(flops)))
        noise, lead = rng.choice([0, 1e-12, 0.003, 0.1]), rng.choice([0, 0.01, -0.01, 1, -100])
        rungs = [
            Rung(
                str(index),
                {
                    name: Runs(
                        size, dict(enumerate(rng.normal(mean - own, noise, rng.integers(6)), rng.choice([0, 0, 9])))
                    )
                    for name, own in (("relu", 0), ("new", lead))
                },
            )
            for index, (size, mean) in enumerate(zip(flops, means, strict=True))
        ]
        found = analysed(rungs)
        for each in (*found.speedups, *leave_one_out(rungs, "relu", LOSS)):
            assert (each.compute is None) == bool(each.reason)
            if each.compute and each.compute.low is not None:
                assert (
                    0 < each.compute.low <= each.compute.mean * (1 + 1e-9) <= each.compute.high * (1 + 2e-9) < math.inf
                )
                figures += 1
        assert found.trends[0].slope is None or np.isfinite(ends(found.trends[0].slope)).all()
    assert figures > 100
