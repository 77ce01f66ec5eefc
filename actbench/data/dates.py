"""This module reads dates and times, as people save them, into days on the scale of a spreadsheet's serial numbers.

- The year may come first: 2024-01-31, 2024/01/31 14:30, 2024-01-31T14:30:00+01:00, 2024-01 or 2024Q1.
- The day or the month may: 31/01/2024, 31.01.24, 1/31/2024 2:30 PM, 31012024 or 01/2024. A column has one such order.
- A month may be an English word: 31 Jan 2024, January 31, 2024, 31-Jan-24 or Jan-24.
- A number may be a spreadsheet's serial, a Unix time, 20240131, a year or a step.
"""

import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from actbench.errors import InputError

_ORDERS = {"dmy": r"\3-\2-\1", "mdy": r"\3-\1-\2", "ymd": r"\1-\2-\3"}
"""How to put the year first, for each value of `data.date_order`."""
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_THREE_NUMBERS = r"^(?:[^\W\d]+[.,]*\s+)?(\d\d?)[-/. ] ?(\d\d?)[-/. ] ?(\d{4}|\d\d)(?![\d:])"
"""A date such as 05/01/2024, which does not show its order. A weekday may precede it."""
_WHOLE_DATE = re.compile(r"\d{4}\D\w*\d|[^\W\d]{3}.*\d{4}|\d\W*[^\W\d]{3}.*\d\d|[^\W\d]{3}\W*\d\d?\W+\d\d|^\d{8}")
"""A cell with a year and more. Without the year, as in "5 Jan", the parser would make one up."""
_SERIAL = r"\d{5}(?:\.\d+)?"
_UNIX_EPOCH = 25569
"""The serial number of 1 January 1970."""
_TRIED = 20


def read_times(
    words: Sequence[str], codes: np.ndarray, order: str | None, locate: Callable[[int], str], subject: str
) -> np.ndarray:
    """Return each row's time in days, and refuse a cell that is no date or an order that would be a guess.

    Args:
        words: The distinct cells.
        codes: Each row's index among them.
        order: The value of `data.date_order`.
        locate: A function that says where a row's cell is, for a message.
        subject: The file and the column, for a message.
    """
    found = {name: days[codes] for name, days in readings(words, order).items()}
    whole = {name: days for name, days in found.items() if not np.isnan(days).any()}
    if not whole:
        name, days = min(found.items(), key=lambda reading: np.isnan(reading[1]).sum())
        row = int(np.isnan(days).argmax())
        word = words[codes[row]]
        why = f"is no date with the {_ORDER_NAMES[name]}, as data.date_order or the other rows have it"
        raise InputError(
            f"{locate(row)}: {word[:60]!r} {why if re.match(_THREE_NUMBERS, word) else 'is no date or time'}. "
            "Write every time in one way, such as 2024-01-31, 2024-01-31 14:30 or a number."
        )
    first, *others = whole.values()
    if (differs := np.any([days != first for days in others], axis=0)).any():
        choices = " or ".join(f'"{name}" for {_ORDER_NAMES[name]}' for name in whole)
        raise InputError(
            f"{subject} has dates such as {words[codes[differs.argmax()]]!r}, and none shows which number is the day. "
            f"Set data.date_order to {choices}."
        )
    return first


def are_dates(words: Sequence[str]) -> bool:
    """Return whether most of the first few cells are dates or times."""
    tried = [word for word in words[:_TRIED] if re.search(r"\d[-/.:]\d|\d\d\W*[^\W\d]{3}|[^\W\d]{3}\W+\d|\dQ\d", word)]
    enough = 0.8 * len(words[:_TRIED])
    return len(tried) > enough and any(np.isfinite(days).sum() > enough for days in readings(tried).values())


def readings(words: Sequence[str], order: str | None = None) -> dict[str, np.ndarray]:
    """Return the cells in days, with NaN for what is no date, in each possible order of day, month and year."""
    import pandas as pd

    cells = pd.Series(words, dtype=object).str.strip()
    cells = cells.str.replace(r"^([^\W\d]{3,9})-(\d\d)$", r"1 \1 \2", regex=True)  # A spreadsheet's Jan-24.
    cells = cells.str.replace(r"^(?=\d\d?:\d\d(:[\d.]+)?( ?[AaPp][Mm])?$)", "1970-01-01 ", regex=True)
    cells = cells.str.replace(r"^(\d\d?)[-/.](\d{4})$", r"\2-\1-01", regex=True)
    is_open = cells.str.match(_THREE_NUMBERS).to_numpy(bool)
    is_serial = cells.str.fullmatch(_SERIAL).to_numpy(bool)
    is_clear = cells.str.contains(_WHOLE_DATE).to_numpy(bool) & ~is_open & ~is_serial
    days = np.full(len(cells), np.nan)
    days[is_serial] = cells[is_serial].astype(float)
    days[is_clear] = _parsed(cells[is_clear].tolist())
    if not is_open.any():
        return {order or "ymd": days}
    found = {}
    for name in [order] if order else _ORDERS:
        turned = cells[is_open].str.replace(_THREE_NUMBERS, _ORDERS[name], regex=True)
        turned = turned.str.replace(r"^(?=(69|[7-9]\d)-)", "19", regex=True).str.replace(
            r"^(?=\d\d-)", "20", regex=True
        )
        # The parser would swap a month and a day that do not fit, so it sees only dates that are valid as they stand.
        is_valid = pd.to_datetime(turned.str.extract(r"^(\d+-\d+-\d+)")[0], format="%Y-%m-%d", errors="coerce").notna()
        found[name] = days.copy()
        found[name][np.flatnonzero(is_open)[is_valid]] = _parsed(turned[is_valid].tolist())
    # Most dates such as 25/01/24 can be read with the year first. They then scatter over decades, unless it is right.
    spans = {name: np.ptp(each) for name, each in found.items() if not np.isnan(each).any()}
    if "ymd" in spans and any(span <= spans["ymd"] for name, span in spans.items() if name != "ymd"):
        del found["ymd"]
    return found


def packed_dates(numbers: np.ndarray) -> list[str]:
    """Return numbers such as 31012024 or 1.2024 as dates, or nothing unless all are dates with the year last."""
    years = numbers % 1 * 10**4
    if ((numbers >= 1) & (numbers < 13) & (np.abs(years - 2000) <= 100) & (np.abs(years - years.round()) < 1e-6)).all():
        return [f"{int(month):02}/{year:.0f}" for month, year in zip(numbers, years, strict=True)]
    if (numbers != np.round(numbers)).any() or numbers.min() < 1e6 or numbers.max() >= 1e8:
        return []
    first, second, year = (part.astype(int) for part in (numbers // 10**6, numbers // 10**4 % 100, numbers % 10**4))
    low, high = np.minimum(first, second), np.maximum(first, second)
    if not ((low >= 1) & (low <= 12) & (high <= 31) & (year >= 1900) & (year <= 2100)).all():
        return []
    return [f"{a:02}/{b:02}/{c}" for a, b, c in zip(first, second, year, strict=True)]


def in_days(times: np.ndarray) -> np.ndarray:
    """Convert an array of datetime64 to days, with NaN for a missing time."""
    return (times - np.datetime64("1970-01-01")) / np.timedelta64(1, "D") + _UNIX_EPOCH


def _parsed(cells: list[str]) -> np.ndarray:
    """Parse dates whose order is clear. ISO dates take a fast path. Times with a zone are converted to UTC."""
    import pandas as pd

    days = np.full(len(cells), np.nan)
    for form in ("ISO8601", "mixed"):
        left = np.flatnonzero(np.isnan(days))
        with warnings.catch_warnings(action="ignore"):
            times = pd.to_datetime([cells[row] for row in left], format=form, errors="coerce", utc=True)
        days[left] = in_days(times.tz_localize(None).to_numpy())
    return days
