"""The command that can settle a candidate, and the check before a look at the test set.

Commands name the study folder, which stands for the config that it last ran, so earlier overrides stay in force.
"""

import itertools
import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pydantic import JsonValue

from actbench.analysis.blocks import Block, Changes, blocks, is_valid, joined, keeps_design, moved_defaults, repairs
from actbench.analysis.comparisons import Comparison
from actbench.analysis.decisions import Decision
from actbench.analysis.luck import projected
from actbench.analysis.results import Analysis
from actbench.config import Settings
from actbench.errors import LookRefused
from actbench.records import Manifest, Study
from actbench.study.progress import Progress


class _Design(NamedTuple):
    """A cap of seeds, and a number of tuning seeds for every trial. 0 keeps what the study has."""

    seeds: int
    tuning_seeds: int


_FIRST = tuple(itertools.starmap(_Design, [(40, 0), (40, 8), (160, 0), (160, 8), (160, 32)]))
_SECOND = tuple(itertools.starmap(_Design, [(0, 8), (0, 32), (160, 0), (160, 8), (160, 32), (320, 64)]))
"""The designs to suggest before a look and after one. A design stops early, so a high cap beats a third look."""
_BLIND = _Design(160, 32)
"""The design to suggest where the present scores say little about the next: they are few, or of other trials."""
_FEW = 10
_FOUR_IN_FIVE = 0.84  # An estimate falls short by more than this many standard errors one time in five.


def next_command(results: Analysis, decision: Decision) -> str | None:
    """Return the command that can settle this candidate, or None if it is settled or no command can settle it.

    Before the look, all candidates get one command, because a look that one is ready for is spent for all.
    """
    study, state = results.study, results.state
    if study is None or state is None or study.folder is None:
        return None
    if not results.table.is_complete:
        return _command(study, "run", test=state.asked is not None)
    if results.split == "val":
        return _towards_the_look(results, study)
    if changes := _second_look(study.manifest, decision):
        return _command(study, "run", changes, test=True)
    is_waiting = decision.kinds == {"unmeasured"} and decision.on_scores == "wins"
    return _command(study, "profile") if is_waiting and _can_be_measured(study) else None


def is_second_look(results: Analysis, decision: Decision) -> bool:
    """Whether the candidate's next command would open the test set again."""
    is_tested = results.split == "test" and results.table.is_complete
    return bool(is_tested and results.study and _second_look(results.study.manifest, decision))


def may_look(progress: Progress, study: Study) -> bool:
    """Whether to take a new look, once the study has made its repairs.

    If a finding is still blocked by a design that the user chose, the user is warned, and asked at a terminal.

    Raises:
        LookRefused: If a finding is blocked although the defaults have extended tuning as far as they can.
    """
    results, manifest = Analysis(study), study.manifest
    found = _before_the_look(results, manifest)
    if refusing := _refusing(results, manifest, found):
        remedies = ". ".join(dict.fromkeys(block.remedy for block in refusing if block.remedy))
        raise LookRefused(
            f"the test set was not opened, because it could not decide every finding: {_causes(refusing)}, even with "
            f"tune.extend={manifest.settings.tune.extend}. All runs are kept. {remedies}. To look all the same, run: "
            f"{_command(study, 'run', {'tune.extend': manifest.settings.tune.extend}, test=True)}"
        )
    if not found:
        return True
    message = (
        f"Some findings cannot be decided as the study stands: {_causes(found)}. A look counts all the same, and a "
        "later change to the question makes its findings exploratory."
    )
    if study.folder and (changes := _valid(manifest.settings, joined(found))):
        message += f"\nFix it first with: {_command(study, 'run', changes)}"
    return progress.confirm(message, "Look at the test set all the same?")


def refuse_moved_defaults(study: Study) -> None:
    """Raise LookRefused if an addition to a tested study would make its findings exploratory, through its defaults."""
    if not (moved := moved_defaults(Analysis(study))):
        return
    listed = "; ".join(f"{key} from {was} to {now}" for key, (was, now) in moved.items())
    kept, taken = (shlex.join(_overrides({key: both[side] for key, both in moved.items()})) for side in (0, 1))
    # A recipe would override the setting that a rung or an ablation varies.
    keeping = "" if "tune.recipe" in moved else f", or keep the tested values by adding {kept}"
    raise LookRefused(
        "the test set was not opened. What you added moves defaults of the models that have been tested, which would "
        f"make their findings exploratory: {listed}. Run the larger study in another folder{keeping}. To look all the "
        f"same, add {taken}"
    )


def _causes(found: Sequence[Block]) -> str:
    return "; ".join(dict.fromkeys(block.cause for block in found))


def _before_the_look(results: Analysis, manifest: Manifest) -> list[Block]:
    """Return what validation shows to be in the way of any candidate's finding."""
    settings = manifest.settings
    found = [block for decision in results.decisions for block in blocks(manifest, decision)]
    if results.decisions and len(settings.seeds) == 1:
        found.append(Block("one seed gives no interval", _settings_for(settings, _FIRST[0], settings.seeds)))
    if not settings.profile.enabled and any("unmeasured" in decision.kinds for decision in results.decisions):
        found.append(Block("a cost has a limit, and is not measured", {"profile.enabled": True}))
    return found


def _refusing(results: Analysis, manifest: Manifest, found: Sequence[Block]) -> list[Block]:
    """Return the blocks for which a look is refused. There are none if the user's own settings chose the design."""
    settings, given = manifest.settings, set(manifest.given)
    is_fixed = len(settings.seed_counts) == 1 and given & {"seeds", "decision.settle_at"}
    is_chosen = is_fixed or "tune.extend" in given or keeps_design(results)
    return [] if is_chosen else [block for block in found if block.remedy]


def _towards_the_look(results: Analysis, study: Study) -> str | None:
    """Return the look itself, unless a setting that it will not repair should change first."""
    manifest, settings = study.manifest, study.manifest.settings
    if moved_defaults(results):
        return None
    can_look = manifest.data.test_fingerprint is not None
    found, repaired = _before_the_look(results, manifest), repairs(results) if can_look else {}
    changes = {key: value for key, value in joined(found).items() if key not in repaired}
    if len(settings.seed_counts) == 1:
        needed = [_needed(settings, each, _FIRST) for each in results.decisions if not projected(each.comparisons)]
        if designs := list(filter(None, needed)):
            changes |= _settings_for(settings, _Design(*map(max, zip(*designs, strict=True))), settings.seeds)
    if _valid(settings, changes):
        return _command(study, "run", changes)
    return _command(study, "test") if can_look and (repaired or not _refusing(results, manifest, found)) else None


def _second_look(manifest: Manifest, decision: Decision) -> Changes:
    """Return the changes to the config that can still settle a candidate after the look."""
    if decision.finding != "unsettled" or decision.lacks_examples:
        return {}
    settings, found = manifest.settings, list(blocks(manifest, decision))
    if not all(block.fix for block in found):
        return {}
    changes, has_new_trials = joined(found), bool(decision.kinds & {"edge", "own edge", "baseline invalid", "untuned"})
    is_enough = projected(decision.comparisons, len(decision.cell.seeds))
    if not is_enough or (has_new_trials and len(settings.seed_counts) == 1):
        # The first look's scores led to this second one, so it takes fresh seeds.
        designs = [design for design in _SECOND if design.seeds or not has_new_trials]
        if design := _needed(settings, decision, designs):
            is_blind = has_new_trials or (len(decision.cell.seeds) < _FEW and not settings.ladder)
            changes |= _settings_for(settings, max(design, _BLIND) if is_blind else design)
        elif has_new_trials or (len(settings.seeds) == 1 and not settings.ladder):
            changes |= _settings_for(settings, _BLIND)
        else:
            return {}
    if changes and "unmeasured" in decision.kinds:
        changes["profile.enabled"] = True
    return _valid(settings, changes)


def _needed(settings: Settings, decision: Decision, designs: Sequence[_Design]) -> _Design | None:
    """Return the first of these designs under which the scores would very likely give a finding, if there is one.

    Half of what it adds must give one four times in five. That leaves room for the error of the present estimates, and
    for the correction that a second look brings.
    """
    count = len(decision.cell.seeds)
    for seeds, tuning_seeds in designs if decision.comparisons else ():
        if (seeds and (settings.ladder or seeds <= count)) or 0 < tuning_seeds <= len(settings.tune.seeds):
            continue
        comparisons = list(map(_unscreened, decision.comparisons)) if tuning_seeds else decision.comparisons
        assumed = seeds // 2 or decision.cell.stops[-1]
        shift = _FOUR_IN_FIVE * math.sqrt(count / assumed)
        if all(projected(comparisons, assumed, tuning_seeds // 2 or None, by) for by in (-shift, 0, shift)):
            return _Design(seeds, tuning_seeds)
    return None


def _unscreened(comparison: Comparison) -> Comparison:
    """Return the comparison under the rules of a study in which every trial gets every tuning seed."""
    rules = replace(comparison.candidate.rules, screening_seeds=None)
    candidate, baseline = (replace(cell, rules=rules) for cell in (comparison.candidate, comparison.baseline))
    return replace(comparison, candidate=candidate, baseline=baseline)


def _settings_for(settings: Settings, design: _Design, kept: Sequence[int] = ()) -> dict[str, JsonValue]:
    """Return the settings of a design, whose seeds begin with `kept`. A ladder's rungs keep their own seeds."""
    changes: dict[str, JsonValue] = {}
    added = [] if settings.ladder else settings.unused_seeds(max(0, design.seeds - len(kept)))
    if added:
        fewest = min(settings.seed_counts[0], design.seeds // 4)
        counts = [count for count in (5, 10, 20, 40, 80, 160) if fewest <= count < design.seeds]
        changes |= {"seeds": [*kept, *added], "decision.settle_at": [*counts]}
    if design.tuning_seeds > len(settings.tune.seeds):
        taken = {*settings.seeds, *added, *settings.searched.seeds}
        free = itertools.islice((seed for seed in itertools.count() if seed not in taken), design.tuning_seeds)
        changes |= {"tune.seeds": [*free], "tune.max_seeds": None}
    return changes


def _valid(settings: Settings, changes: Changes) -> Changes:
    return changes if changes and is_valid(settings, changes) else {}


def _can_be_measured(study: Study) -> bool:
    """Whether the profile lacks an arm's time. Where it has all, this device cannot give the figure that is missing."""
    return not study.profile or not all(study.profile.has_timed(arm.cost_key) for arm in study.manifest.arms)


def _spelled(value: JsonValue) -> str:
    if not (isinstance(value, list) and value):
        return str(value).lower() if isinstance(value, bool) else str(value)
    first = value[0]
    is_range = len(value) > 2 and isinstance(first, int) and value == list(range(first, first + len(value)))
    return f"range({first},{first + len(value)})" if is_range and isinstance(first, int) else ",".join(map(str, value))


def _overrides(changes: Changes) -> list[str]:
    return [part for key, value in changes.items() for part in ("--set", f"{key}={_spelled(value)}")]


def _command(study: Study, name: str, changes: Changes | None = None, test: bool = False) -> str:
    folder, overrides = study.folder or "", _overrides(changes or {})
    return shlex.join(["actbench", name, "./" * folder.startswith("-") + folder, *overrides, *["--test"] * test])
