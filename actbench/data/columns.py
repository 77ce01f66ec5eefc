"""This module reads a table's column as numbers or as categories, and refuses one where that would be a guess."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actbench.config import DataSettings
from actbench.data.dates import packed_dates, read_times
from actbench.data.sheets import Sheet
from actbench.errors import InputError

_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_DRESSED_NUMBER = (
    r"^[(<>~=≈≤≥'\"]*\s*[+-]?\p{Sc}?[\pZ]*[+-]?[.,]?\p{Nd}[\p{Nd}.,'\x{2019}_\pZ]*(e[+-]?\d+)?[%\p{Sc})*+-]?$"
)
_QUANTITY = r"^([a-z]{3}\pZ)?[+-]?\d[\d.,]*(\pZ*[\pL°/²³]{1,8}\.?)?$"
_DATE = r"^(\d{4}-\d\d|\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}:\d\d|(\d\d?\W+\pL{3,9}|\pL{3,9}\W+\d\d?)\W+\d{2,4}\b)"
_NO_NUMBER = ("none", "-", "--", ".", "–", "—")
"""These cells are missing values in a column of numbers. In a column of words they may be a category."""
_MANY_QUANTITIES = 8
"""A column with this many distinct values such as `12 kg` holds amounts. Fewer, such as `2nd` or `4WD`, are names."""


@dataclass(frozen=True)
class Column:
    """One column of a table, read as numbers if `labels` is None, and otherwise as categories."""

    name: str
    values: np.ndarray
    """Each row's number in float64, or its index into `labels`. A missing number is NaN, and a missing index is -1."""
    labels: pa.Array | None = None
    doubt: str | None = None
    """A warning, if these may not be the categories that the user meant."""
    sort_keys: pa.Array | None = None
    """The text by which each label is sorted among a target's classes, if that is not the label itself."""

    @cached_property
    def missing(self) -> np.ndarray:
        return np.isnan(self.values) if self.labels is None else self.values < 0


def read_column(sheet: Sheet, index: int, settings: DataSettings, categorical: bool = False) -> Column:
    """Read a sheet's column. It holds numbers if all its cells are numbers or missing, unless it is `categorical`."""
    name, cells = sheet.names[index], sheet.cells[index]
    if pa.types.is_nested(cells.type):
        raise InputError(f"{sheet.file}: column {name!r} holds {cells.type}. Flatten it, or add it to data.ignore.")
    categorical |= pa.types.is_dictionary(cells.type)
    numbers = _plain_numbers(cells, settings)
    if numbers is None:
        words, codes = _distinct_words(sheet, index)
        spelled = _with_decimal_point(words, settings.decimal)
        is_number = _matches(spelled, _NUMBER)
        is_blank = _among(words, ("", *settings.missing))
        if not (is_blank | is_number | (_among(words, _NO_NUMBER) & is_number.any())).all():
            doubt = None if categorical else _check_words(sheet, index, words, codes, is_number, is_blank, settings)
            return Column(name, *_sorted_labels(words, codes, is_blank), doubt)
        numbers = pc.if_else(is_number & ~is_blank, spelled, "nan").cast(pa.float64()).to_numpy()[codes]

    for value in _missing_numbers(cells.type, settings):
        numbers = np.where(numbers == value, np.nan, numbers)
    if (infinite := np.isinf(numbers)).any():
        place = sheet.locate(index, int(infinite.argmax()))
        raise InputError(f'{place}: the value is infinite. Correct it, or add "inf" to data.missing.')
    if not categorical:
        return Column(name, numbers)
    column = numbers_as_categories(sheet, index, numbers)
    return replace(column, doubt=column.doubt and f"{column.doubt}, and are kept apart as categories.")


def read_numbers(
    sheet: Sheet, index: int, settings: DataSettings, fix: str, decimal_option: Callable[[str], str]
) -> np.ndarray:
    """Read a column that can only hold numbers, with NaN for a missing one. An infinite one is kept.

    Args:
        sheet: The table.
        index: The column's index.
        settings: The decimal mark, and the cells that are missing.
        fix: The advice for a cell that is nothing like a number.
        decimal_option: Spells the option that sets a decimal mark.
    """
    cells = sheet.cells[index]
    if (numbers := _plain_numbers(cells, settings)) is not None:
        return numbers
    if pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
        raise InputError(f"{sheet.file}: column {sheet.names[index]!r} holds {cells.type}, and needs numbers")
    words, codes = _distinct_words(sheet, index)
    spelled = _with_decimal_point(words, settings.decimal)
    is_number = _matches(spelled, _NUMBER)
    wrong = ~(is_number | _among(words, ("", "nan", "-nan", *_NO_NUMBER, *settings.missing)))[codes]
    if not wrong.any():
        return pc.if_else(is_number, spelled, "nan").cast(pa.float64()).to_numpy()[codes]
    row, other = int(wrong.argmax()), "," if settings.decimal == "." else "."
    word = words[int(codes[row]) :][:1]
    if _matches(_with_decimal_point(word, other), _NUMBER)[0]:
        fix = f"Give {decimal_option(other)} if {other!r} is the decimal mark, and remove it if it separates thousands."
    elif _matches(word, r"\pN")[0]:
        fix = "Write one plain number in each cell, with no unit, percent sign or thousands separator."
    raise InputError(f"{sheet.locate(index, row)}: {word[0].as_py()[:60]!r} is not a number. {fix}")


def read_loosely(sheet: Sheet, index: int, settings: DataSettings) -> Column | None:
    """Read a column that is no input, as categories if it is not fit to be numbers. Return None if it is neither."""
    for categorical in (False, True):
        with contextlib.suppress(InputError):
            return read_column(sheet, index, settings, categorical)
    with contextlib.suppress(pa.ArrowException):  # Bytes, such as a UUID's, still tell rows apart.
        encoded = sheet.cells[index].cast(pa.large_binary()).combine_chunks().dictionary_encode()
        labels = pa.array([f"binary value {number}" for number in range(len(encoded.dictionary))])
        return Column(sheet.names[index], encoded.indices.fill_null(-1).to_numpy(), labels)
    return None


def read_key(sheet: Sheet, index: int, kind: str, settings: DataSettings, rows: np.ndarray) -> Column:
    """Read the column of each row's group or time as numbers, which `rows` must all have.

    Groups that differ only in spelling, as `7` and `7.0` or `p7` and `P7` do, are one, since two would leak.
    """
    name = sheet.names[index]
    column = read_loosely(sheet, index, settings) or read_column(sheet, index, settings, categorical=True)
    if column.labels is not None and pa.types.is_dictionary(sheet.cells[index].type):
        with contextlib.suppress(pa.ArrowInvalid):
            column = Column(name, np.append(column.labels.cast(pa.float64()), np.nan)[column.values])
    if (missing := column.missing[rows]).any():
        raise InputError(
            f"{sheet.locate(index, int(rows[missing.argmax()]))}: the {kind} is missing ({missing.sum():,} in all), so "
            "the row has no split. Fill it in, or remove the row. data.missing says what is missing."
        )
    if kind == "group":
        if column.labels is None and np.abs(column.values[rows]).max() >= 2**53:  # float64 would round them together.
            return Column(name, numbers_as_categories(sheet, index, column.values).values)
        if column.labels is not None:
            return Column(name, pc.utf8_lower(column.labels).dictionary_encode().indices.to_numpy()[column.values])
        return column
    if column.labels is not None:
        words, codes = column.labels.to_pylist(), column.values[rows]
    else:
        numbers, codes = np.unique(column.values[rows], return_inverse=True)
        if not (words := packed_dates(numbers)):
            return column
    times = np.full(len(column.values), np.nan)
    subject = f"{sheet.file}: column {name!r}"
    times[rows] = read_times(
        words, codes, settings.date_order, lambda row: sheet.locate(index, int(rows[row])), subject
    )
    return Column(name, times)


def numbers_as_categories(sheet: Sheet, index: int, numbers: np.ndarray) -> Column:
    """Return a column with one category for each spelling of a number, in numerical order.

    Its `doubt` is set if two categories spell the same number.
    """
    name, present = sheet.names[index], ~np.isnan(numbers)
    if pa.types.is_floating(sheet.cells[index].type):
        distinct, codes = np.unique(numbers, return_inverse=True)
        return Column(name, np.where(present, codes, -1), pa.array(distinct[~np.isnan(distinct)]).cast(pa.string()))
    words, codes = _distinct_words(sheet, index)
    values = np.full(len(words), np.nan)
    values[codes[present]] = numbers[present]
    order, rank = _ordered(words, values, np.isnan(values))
    labels, values = words.take(order), values[order]
    if len(twins := np.flatnonzero(values[1:] == values[:-1])):
        first, second = labels[int(twins[0]) :][:2].to_pylist()
        return Column(name, rank[codes], labels, f"In column {name!r}, {first!r} and {second!r} spell the same number")
    return Column(name, rank[codes], labels, sort_keys=pa.array(values).cast(pa.string()))


def _missing_numbers(kind: pa.DataType, settings: DataSettings) -> set[float]:
    """Return the numbers in `data.missing`, as they are written and as a column of this type would round them."""
    found = set()
    for marker in settings.missing:
        with contextlib.suppress(ValueError), np.errstate(all="ignore"):
            found.add(value := float(marker.replace(settings.decimal, ".")))
            if pa.types.is_decimal(kind):
                found.add(pa.array([marker]).cast(kind).cast(pa.float64())[0].as_py())
            rounded = float(np.float16(value) if pa.types.is_float16(kind) else np.float32(value))
            # A wider column may once have been float32. But there a whole number, such as 1e8 for 99999999, is data.
            is_narrow = pa.types.is_float16(kind) or pa.types.is_float32(kind)
            if 0 < abs(rounded) < np.inf and (is_narrow or not rounded.is_integer() or abs(rounded) > 2**53):
                found.add(rounded)
    return {value for value in found if not np.isnan(value)}


def _plain_numbers(cells: pa.ChunkedArray, settings: DataSettings) -> np.ndarray | None:
    """Return the column in float64 if its cells need no cleaning, which is the fast path, and otherwise None."""
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    if pa.types.is_boolean(cells.type) or (is_text and settings.decimal != "."):
        return None
    try:
        cells[:100].cast(pa.float64(), safe=False)  # A cast that fails still visits every cell.
        return cells.cast(pa.float64(), safe=False).to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None


def _distinct_words(sheet: Sheet, index: int) -> tuple[pa.Array, np.ndarray]:
    """Return the distinct cells, trimmed, and each row's index among them."""
    try:
        encoded = sheet.cells[index].cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        name = sheet.names[index]
        raise InputError(f"{sheet.file}: column {name!r} is neither numbers nor text. Add it to data.ignore.") from None
    trimmed = pc.utf8_trim(encoded.dictionary, ' \t\n"\u00a0\u202f\u200b\ufeff').dictionary_encode()
    return trimmed.dictionary, trimmed.indices.to_numpy()[encoded.indices.to_numpy()]


def _with_decimal_point(words: pa.Array, decimal: str) -> pa.Array:
    words = pc.replace_substring(words, "−", "-")
    # Beside decimal commas, a point may separate thousands. Such a cell must not pass as a number.
    return words if decimal == "." else pc.replace_substring(pc.replace_substring(words, ".", "_"), ",", ".")


def _matches(words: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(words, pattern, ignore_case=True).to_numpy(zero_copy_only=False)


def _among(words: pa.Array, choices: tuple[str, ...]) -> np.ndarray:
    lowered = pa.array([choice.lower() for choice in choices], words.type)
    return pc.is_in(pc.utf8_lower(words), lowered).to_numpy(zero_copy_only=False)


def _sorted_labels(words: pa.Array, codes: np.ndarray, is_blank: np.ndarray) -> tuple[np.ndarray, pa.Array]:
    """Return each row's index among the labels, and the labels, in alphabetical order.

    Neither then depends on the order of the rows. Labels that differ only in their kind of space or in the width of
    their letters are merged.
    """
    plain = pc.replace_substring_regex(pc.utf8_normalize(words, "NFKC"), r"\s+", " ")
    merged = pc.if_else(is_blank, "", plain).dictionary_encode()
    words, codes = merged.dictionary, merged.indices.to_numpy()[codes]
    order, rank = _ordered(words, pc.utf8_lower(words), _among(words, ("",)))
    return rank[codes], words.take(order)


def _ordered(words: pa.Array, keys: pa.Array | np.ndarray, is_missing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort the words by key and then by spelling. Return their order, and each word's rank or -1 if it is missing."""
    table = pa.table({"key": keys, "word": words})
    order = pc.sort_indices(table, [("key", "ascending"), ("word", "ascending")]).to_numpy()
    order = order[~is_missing[order]]
    rank = np.full(len(words), -1, np.int32)
    rank[order] = np.arange(len(order))
    return order, rank


def _check_words(
    sheet: Sheet,
    index: int,
    words: pa.Array,
    codes: np.ndarray,
    is_number: np.ndarray,
    is_blank: np.ndarray,
    settings: DataSettings,
) -> str | None:
    """Refuse a column of words that are mostly numbers. Return a warning if they may not be categories either."""
    counts = np.bincount(codes, minlength=len(words)) * ~is_blank
    name, filled = sheet.names[index], (~is_blank).sum()
    is_date = _matches(words, _DATE)
    if 2 * counts[is_date].sum() > counts.sum():
        fix = "Make it a number" if settings.group or settings.time else "Name it in data.time, make it a number"
        return f"Column {name!r} looks like dates or times, and is read as categories. {fix}, or ignore it."
    is_quantity = _matches(words, _QUANTITY) & ~is_blank
    numeric = (is_number | _matches(words, _DRESSED_NUMBER)) & ~is_blank
    if is_quantity.sum() >= _MANY_QUANTITIES:
        numeric |= is_quantity
    if 2 * counts[numeric].sum() < counts.sum() and 2 * numeric.sum() <= filled:
        if numeric.any() or 2 * is_quantity.sum() > filled:
            example = words[int((numeric | is_quantity).argmax())].as_py()
            return f"Column {name!r} has cells such as {example!r}, and is read as categories, not numbers."
        return None
    row = int((~(is_number | is_blank | _among(words, _NO_NUMBER)))[codes].argmax())
    word = words[int(codes[row])].as_py()
    if not numeric[codes[row]]:
        fix = "Correct it, or add it to data.missing"
    elif settings.decimal == "." and _matches(_with_decimal_point(pa.array([word]), ","), _NUMBER)[0]:
        fix = 'If that is a decimal comma, set data.decimal to ","; if it separates thousands, remove it'
    else:
        fix = f"Write plain numbers, with {settings.decimal!r} for decimals and no units or thousands separators"
    raise InputError(
        f"{sheet.locate(index, row)}: {word[:60]!r} is not a number, though the column looks numeric. {fix}. "
        "Or add the column to data.categorical or data.ignore."
    )
