"""`divide` chooses the rows of each split as `data.split` says: plainly, by group, by time, or by what it can see."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from actbench.config import DataSettings
from actbench.data.repeats import Hashes
from actbench.data.splits import SPLIT_WORDS, carve, carve_groups, carve_times, fractions
from actbench.data.structure import Evidence, Variable
from actbench.errors import InputError

Kind = Literal["group", "time"]
_FEW_GROUPS = 5


@dataclass(frozen=True)
class Key:
    """Each row's group or time, by which the rows are to be split."""

    kind: Kind
    subject: str
    """The column or array, in words."""
    values: Mapping[str, np.ndarray]
    """Numbers for the rows of each split that the source gives. Equal numbers are one group, or one time."""


@dataclass(frozen=True)
class Structure:
    """What a source knows about its rows, beside their inputs and targets.

    Attributes:
        inputs: The columns that a model sees, for the rows to be split.
        hashes: A function that hashes the inputs of one of the source's splits, leaving out row numbers.
        chance: A function that gives the chance that two independent rows have equal inputs.
        candidates: A function that gives the variables that `data.group` or `data.time` could name.
        noun: What a message calls a candidate: `column` or `array`.
        key: The group or time that the settings chose.
        kept: The names of the columns that `data.keep` lists, as the table spells them.
        spellings: The label of each class whose targets were replaced by a key to sort them by.
    """

    inputs: Sequence[Variable]
    hashes: Callable[[str], np.ndarray]
    chance: Callable[[], float]
    candidates: Callable[[], Sequence[Variable]] = tuple
    noun: str = "array"
    key: Key | None = None
    kept: Collection[str] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Division:
    """The rows of each split, and how they were chosen.

    Attributes:
        drawn: The rows of the source's training examples that go to `train`, and to each split that it lacks.
        kept: The rows that stay of each held-out split that the source gives, if some do not.
        origin: How the splits in `drawn` were obtained, in a few words.
        note: The same in whole sentences, which quote no cell.
        blocks: Each test row's block, if rows of one block are not independent of each other.
        unit: What the test split's independent parts are, in words.
    """

    drawn: dict[str, np.ndarray]
    origin: str
    note: str
    kept: dict[str, np.ndarray] = field(default_factory=dict)
    blocks: np.ndarray | None = None
    unit: str = "test examples"
    warnings: tuple[str, ...] = ()


def chosen_kind(settings: DataSettings) -> Kind | None:
    """Return whether the settings ask for a split by group or by time, and refuse settings that conflict."""
    if settings.group is not None and settings.time is not None:
        raise InputError(
            "data.group and data.time are both set, and a split follows one of them. Keep data.group to score groups "
            "that training has not seen, or data.time to score later rows."
        )
    named: Kind | None = "group" if settings.group is not None else "time" if settings.time is not None else None
    if named and settings.split not in ("auto", named):
        raise InputError(
            f'data.{named} is set, and data.split is "{settings.split}". Set data.split to "{named}", or unset '
            f"data.{named}."
        )
    return named or ("group" if settings.split == "group" else "time" if settings.split == "time" else None)


def divide(
    settings: DataSettings,
    structure: Structure,
    y: np.ndarray,
    classes: Sequence[str],
    target_hashes: Callable[[str], np.ndarray],
    own: Sequence[str],
) -> Division:
    """Choose the rows of each split.

    Args:
        settings: The config's `data` section.
        structure: What the source knows about its rows.
        y: The targets of the rows to be split: class indices, or a regression's numbers of shape (rows, outputs).
        classes: The label of each class.
        target_hashes: A function that hashes the targets of one of the source's splits.
        own: The held-out splits that the source gives.

    Raises:
        InputError: A column looks like a group or a time, or the chosen split cannot be made.
    """
    strata = y if classes else np.zeros(len(y), np.int32)
    key, draws = structure.key, bool(fractions(settings, own))
    origin = f"drawn with seed {settings.split_seed}" + (", stratified" if classes else "")
    at_random = "Rows are split at random" + (", stratified by class" if classes else "")
    if settings.split == "random":
        return Division(carve(settings, strata, own), origin, _with_own(f"{at_random}.", own, draws))

    chance = structure.chance()
    hashes = {name: Hashes(structure.hashes(name), target_hashes(name), chance) for name in ("train", *own)}
    pool = hashes["train"]
    has_equal_rows = pool.has_equal_rows
    is_natural = has_equal_rows and pool.repeat_naturally
    if key:
        _check_own(settings, key, own)
        if key.kind == "group":
            drawn = carve_groups(settings, strata, key.values["train"], own, f"groups in {key.subject}")
            origin = f"whole groups, drawn with seed {settings.split_seed}"
            note = f"Rows are split by the groups in {key.subject}, so no group is in two splits."
        else:
            drawn = carve_times(settings, key.values["train"], own, key.subject)
            origin = "in the order of time"
            note = f"Rows are split by the time in {key.subject}: the earliest are trained on, and the latest held out."
        _check_classes(settings, key, strata, classes, drawn)
    else:
        are_copies = has_equal_rows and not is_natural
        distinct = np.sort(np.unique(pool.x, return_index=True)[1]) if are_copies else np.arange(len(y))
        if draws:
            _ask(settings, structure, Evidence(structure.inputs, y, distinct))
        if are_copies:
            drawn = carve_groups(settings, strata, _by_first_row(pool.x), own, "distinct rows")
            origin += ", equal rows together"
            note = (
                f"{at_random}. Equal rows stay in one split: {len(y) - len(distinct):,} of {len(y):,} repeat another."
            )
        else:
            drawn = carve(settings, strata, own)
            note = f"{at_random}" + (", since no group or time shows in them." if structure.candidates() else ".")
            if is_natural:
                note += " The inputs have so few combinations that rows repeat by chance, and count as independent."
    note = _with_own(note, own, draws)

    # Copies can still cross a boundary that the source, a group or a time has set. They are not scored.
    kept: dict[str, np.ndarray] = {}
    earlier, test = pool.take(drawn["train"]), None
    for name in [name for name in ("val", "test") if name in drawn or name in own]:
        rows = drawn[name] if name in drawn else np.arange(len(hashes[name].x))
        held = (pool if name in drawn else hashes[name]).take(rows)
        if name in own:  # It is compared with all other rows, wherever the seed has put them.
            is_copy = held.copies_of(earlier + pool.take(drawn.get("test", rows[:0])))
        else:
            is_copy = held.copies_of(earlier) if key else np.zeros(len(rows), bool)
        if is_copy.all():
            raise InputError(
                f"{settings.source}: every {SPLIT_WORDS[name]} row has the inputs of a row in another split, so none "
                'is left to score. Give that split rows of its own, or set data.split = "random" to score the copies.'
            )
        if is_copy.any():
            rows = rows[~is_copy]
            (drawn if name in drawn else kept)[name] = rows
            note += f" {is_copy.sum():,} of the {SPLIT_WORDS[name]} rows repeat another split's, and are not scored."
        held = held.take(~is_copy)
        earlier += held
        if name == "test":
            test = key.values["train" if name in drawn else name][rows] if key else held.x
            if not key and (is_natural or not held.has_equal_rows or held.repeat_naturally):
                test = None

    if test is None:
        return Division(drawn, origin, note, kept)
    if key and key.kind == "time":
        return Division(drawn, origin, note, kept, time_blocks(test), "contiguous blocks of test rows in time")
    blocks = _by_first_row(test)
    warnings = []
    if key and (count := blocks.max() + 1) < _FEW_GROUPS:
        warnings.append(
            f"The test split has only {count} of the groups in {key.subject}, which is too few to show much about "
            "other groups. Raise data.test_fraction, or add groups."
        )
    unit = "whole groups of test rows" if key else "sets of equal test rows"
    return Division(drawn, origin, note, kept, blocks, unit, tuple(warnings))


def time_blocks(times: np.ndarray) -> np.ndarray:
    """Number contiguous blocks of rows in time, of about equal size. Equal times are in one block.

    n rows make about n^(1/3) blocks, and at least 5. Errors in time stay correlated for long, so few long blocks give
    a truer interval than many short ones.
    """
    count = max(5, round(len(times) ** (1 / 3)))
    blocks = np.searchsorted(np.sort(times), times) * count // len(times)
    return np.unique(blocks, return_inverse=True)[1].astype(np.int32)


def _by_first_row(values: np.ndarray) -> np.ndarray:
    """Number the distinct values in the order in which they first occur, which says nothing of the values."""
    _, first, codes = np.unique(values, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[codes].astype(np.int32)


def _with_own(note: str, own: Sequence[str], draws: bool) -> str:
    """Complete the note on the splits that are drawn with those that the source gives."""
    if not own:
        return note if draws else "Every row is trained on."
    names = " and ".join(SPLIT_WORDS[name] for name in reversed(own))
    return f"The {names} split{'s are' if len(own) > 1 else ' is'} the source's own." + (f" {note}" if draws else "")


def _ask(settings: DataSettings, structure: Structure, evidence: Evidence) -> None:
    """Stop with a question if a random split would leak through a group or a time."""
    candidates, noun = structure.candidates(), structure.noun
    time = evidence.time_among(candidates)
    group = evidence.group_among([each for each in candidates if each is not time])
    found = []
    if group:
        found.append(
            f"{noun} {group[0].name!r} looks like a group: it has {group[1]:,} values, and rows that share one are "
            "alike, so a random split would reward a model for recognising them."
        )
    if time:
        found.append(
            f"{noun.capitalize() if group else noun} {time.name!r} looks like a time: rows that are close in it have "
            "like targets, so a random split would let a model see the future."
        )
    if found:
        by_group = f'data.group = "{group[0].name}"' if group else f"data.group = {noun.upper()}"
        by_time = f'data.time = "{time.name}"' if time else f"data.time = {noun.upper()}"
        answers = [f"{by_group} to keep each group in one split", f"{by_time} to hold out the latest rows"]
        first, second = answers if group else reversed(answers)
        raise InputError(
            f"{settings.source}: {' '.join(found)} Set {first}, or {second}, or "
            'data.split = "random" if the rows are independent.'
        )


def _check_own(settings: DataSettings, key: Key, own: Sequence[str]) -> None:
    """Refuse held-out splits of the source's that share a group with another, or do not come after it in time."""
    names = [name for name in ("train", "val", "test") if name == "train" or name in own]
    for index, name in enumerate(names[1:], 1):
        ours, theirs = key.values[name], np.concatenate([key.values[other] for other in names[:index]])
        if key.kind == "group" and (shared := len(np.intersect1d(ours, theirs))):
            problem = f"shares {shared:,} of its groups with another split"
        elif key.kind == "time" and ours.min() <= theirs.max():
            problem = "does not come after the splits before it"
        else:
            continue
        raise InputError(
            f"{settings.source}: by {key.subject}, the {SPLIT_WORDS[name]} split {problem}. Give all rows as x and y "
            f'to have them split by {key.kind}, or unset data.{key.kind} and set data.split = "random" to keep these.'
        )


def _check_classes(
    settings: DataSettings, key: Key, strata: np.ndarray, classes: Sequence[str], drawn: Mapping[str, np.ndarray]
) -> None:
    """Refuse a split that lacks a class. A held-out split may lack one so rare that a random split could too."""
    sizes = np.bincount(strata)
    for name, rows in drawn.items() if classes else ():
        is_due = sizes * len(rows) >= 2 * len(strata) if name != "train" else sizes > 0
        if (lacking := is_due & (np.bincount(strata[rows], minlength=len(sizes)) == 0)).any():
            index = int(lacking.argmax())
            if key.kind == "group":
                count = len(np.unique(key.values["train"][strata == index]))
                cause = f"only {count:,} of the groups {'has' if count == 1 else 'have'} it"
                fix = "Add groups with that class" + (", try another data.split_seed" if count >= len(drawn) else "")
            else:
                cause = "all its rows lie at other times"
                fix = "Change data.val_fraction and data.test_fraction to move the boundaries"
            raise InputError(
                f"{settings.source}: splitting by {key.subject} leaves the {SPLIT_WORDS[name]} split without the "
                f"class {classes[index]!r}, because {cause}. {fix}, or merge or remove that class."
            )
