"""Formats numbers. An estimate shows as many digits as its uncertainty supports, and a missing value is "n/a"."""

import math
from collections.abc import Iterable

from actbench.analysis.paired import Estimate

MISSING = "n/a"
_PLAIN = (1e-4, 1e7)
_METRIC_NAMES = {"auc": "AUC", "rmse": "RMSE", "psnr": "PSNR", "macro_f1": "macro F1", "bits_per_byte": "bits per byte"}


def metric_name(metric: str) -> str:
    return _METRIC_NAMES.get(metric, metric)


def last_digit(half_width: float | None, value: float) -> int:
    """Return the power of ten of the last digit worth showing.

    The half-width keeps two significant digits if it starts with 1 or 2, and otherwise one. If there is no half-width,
    the value keeps three significant digits.
    """
    if half_width:
        digits, _, power = f"{half_width:.1e}".partition("e")
        return int(power) - (float(digits) < 3)
    return math.floor(math.log10(abs(value))) - 2 if value else 0


def rounded(value: float, digit: int, sign: str = "") -> str:
    """Format a value down to the digit that is worth 10 to the power of `digit`."""
    if -8 <= digit < 6 and abs(value) < 1e12:
        text = f"{round(value, -digit):{sign}.{max(0, -digit)}f}"
    else:
        digits = math.floor(math.log10(abs(value))) - digit if value else 0
        text = f"{value:{sign}.{min(max(0, digits), 12)}e}"
    return text.lstrip("+-") if float(text) == 0 else text


def plus_minus(score: Estimate | None, space: str = " ") -> str:
    """Format a mean and its interval's half-width, such as `0.709 ± 0.010`."""
    if score is None:
        return MISSING
    digit = last_digit(score.half_width, score.mean)
    mean = rounded(score.mean, digit)
    if score.half_width is None:
        return mean
    return f"{mean}{space}±{space}{rounded(score.half_width, digit) if score.half_width else 0}"


def bounds(score: Estimate | None, sign: str = "+") -> str:
    """Format an interval, such as `+0.004 to +0.016`. An end that would round to 0 keeps a digit to show its sign."""
    if score is None or score.low is None or score.high is None:
        return MISSING
    digit = last_digit(score.half_width, score.mean)
    return " to ".join(_visible(end, digit, sign) for end in (score.low, score.high))


def _visible(value: float, digit: int, sign: str = "") -> str:
    """Format a value down to `digit`, or to its first digit if it would otherwise round to 0."""
    return rounded(value, digit if round(value, -digit) or not value else _first_digit(value), sign)


def _first_digit(value: float) -> int:
    return math.floor(math.log10(abs(value)))


def centre(score: Estimate | None, sign: str = "+") -> str:
    return MISSING if score is None else rounded(score.mean, last_digit(score.half_width, score.mean), sign)


def with_bounds(score: Estimate | None, sign: str = "+") -> str:
    """Format a mean and its interval, such as `+0.010 (+0.004 to +0.016)`."""
    known = score is not None and score.half_width is not None
    return centre(score, sign) + (f" ({bounds(score, sign)})" if known else "")


def scores(ours: float, theirs: float, change: Estimate | None = None) -> tuple[str, str]:
    """Format two scores with at least three significant digits, and with enough to tell them apart.

    Args:
        ours: One score.
        theirs: The other.
        change: Their difference. The scores get as many digits as its interval supports.
    """
    digits = [last_digit(change.half_width, change.mean)] if change and change.half_width else []
    if ours != theirs:
        digits.append(_first_digit(ours - theirs))
    first, second = (rounded(value, min([*digits, last_digit(None, value)])) for value in (ours, theirs))
    return first, second


def direction(change: float) -> str:
    return "higher" if change > 0 else "lower"


def shift(change: Estimate, score: float) -> str:
    """Word a difference from a score with no sign, such as `lower by 0.04 (0.03 to 0.05)`."""
    size = _visible(abs(change.mean), last_digit(change.half_width, score or change.mean))
    text = f"{direction(change.mean)} by {size}" if change.mean else "the same"
    if change.low is None or change.high is None:
        return text
    if change.low == change.high:
        return f"{text} on every seed"
    if change.low > 0 or change.high < 0:
        return f"{text} ({bounds(Estimate(abs(change.mean), *sorted([abs(change.low), abs(change.high)])), '')})"
    return f"{text} ({extent(change)})"


def extent(change: Estimate) -> str:
    """Word the interval of a difference, such as `from 0.003 lower to 0.010 higher`."""
    digit = last_digit(change.half_width, change.mean)
    ends = (f"{_visible(abs(end), digit)} {direction(end)}" if end else "0" for end in (change.low, change.high))
    return "from {} to {}".format(*ends)


def figure(value: float | None, digits: int = 3) -> str:
    """Format a value that has no interval, to `digits` significant digits."""
    if value is None:
        return MISSING
    if not value:
        return "0"
    text = f"{value:.{digits - 1}e}"
    plain = _PLAIN[0] <= abs(value) < _PLAIN[1]
    return f"{float(text):,.{max(0, digits - 1 - int(text.partition('e')[2]))}f}" if plain else text


def ratio(found: Estimate | None) -> str:
    """Format a ratio, such as `1.31 (1.24 to 1.38)`, or give the value alone if its interval has no width."""
    if found is None:
        return MISSING
    return figure(found.mean) + (f" ({figure(found.low)} to {figure(found.high)})" if found.half_width else "")


def factor(found: Estimate | None, remark: str = "") -> str:
    """Format a speed-up or its trend, with more digits the narrower its interval is. `remark` ends the brackets."""
    if found is None:
        return MISSING
    width = found.half_width or 1
    digits = 4 if width < 0.01 * found.mean else 2 if width > 0.5 * found.mean else 3
    mean, low, high = (figure(value, digits) for value in (found.mean, found.low, found.high))
    return f"{mean} ({'no interval' if found.low is None else f'{low} to {high}'}{remark})"


def setting(value: float | None) -> str:
    """Format a learning rate or a knob, without trailing zeros."""
    return MISSING if value is None else f"{value:.3g}"


def apart(value: float, limit: float, fewest: int = 2) -> tuple[str, str]:
    """Format two numbers with enough digits to tell them apart."""
    digits = next((digits for digits in range(fewest, 8) if figure(value, digits) != figure(limit, digits)), 3)
    return figure(value, digits), figure(limit, digits)


def p_value(p: float | None, alpha: float) -> str:
    return MISSING if p is None else "< 0.0001" if p < 1e-4 else apart(p, alpha)[0]


def share(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1%}"


def level(alpha: float) -> str:
    return f"{100 - float(f'{100 * alpha:.2g}'):.10g}%"


def seconds(value: float | None) -> str:
    return _scaled(value, {"s": 1, "ms": 1e-3})


def size(value: float | None) -> str:
    return _scaled(value, {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10})


def amount(value: float) -> str:
    """Format a large count, such as `12.5M`."""
    return _scaled(value, {"T": 1e12, "B": 1e9, "M": 1e6, "k": 1e3}).replace(" ", "") if value >= 1e3 else f"{value:g}"


def flops(value: float) -> str:
    return f"{value:.1e}".replace("e+0", "e").replace("e+", "e")


def duration(value: float) -> str:
    return _scaled(value, {"days": 86400, "h": 3600, "min": 60, "s": 1}, 2)


def rate(value: float | None) -> str:
    return _scaled(value, {"M": 1e6, "k": 1e3, "": 1}).rstrip()


def whole(value: int) -> str:
    return f"{value:,}"


def excess(value: int | None, share: float) -> str:
    """Format a size and its excess over the budget, such as `15,210 (+0.3%)`."""
    return "n/a" if value is None else f"{value:,} ({share:+.1%})"


def span(values: Iterable[int], noun: str) -> str:
    """Format the range of some counts, such as `10 seeds` or `5 to 20 seeds`."""
    least, *others = sorted(set(values))
    return f"{least:,} to {count(others[-1], noun)}" if others else count(least, noun)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _scaled(value: float | None, units: dict[str, float], digits: int = 3) -> str:
    if not value:
        return MISSING
    unit = next((unit for unit, worth in units.items() if value >= worth), list(units)[-1])
    return f"{figure(value / units[unit], digits)} {unit}"
