"""The activations that a user brings to the standard suite: their checks, their names, and the tasks they can enter."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from actbench import activity
from actbench.activations import Assignment
from actbench.config import Config
from actbench.config.suite import folder_name, in_task
from actbench.errors import InputError
from actbench.lab import check
from actbench.plugins import load_plugins, own_names
from actbench.records import digest
from actbench.report.privacy import Redactor
from actbench.report.table import listing
from actbench.resolve import resolve, resolve_arm, spelled_parts
from actbench.runtime import fixed_settings
from actbench.standard.tasks import SUITE, Task
from actbench.study.plan import make_plan
from actbench.study.progress import Progress
from actbench.translation import Imports

_FORMULAS = {"relu": "relu(z)", "gelu": "gelu(z)", "silu": "silu(z)", "swiglu": "silu(g) * u"}
"""Each baseline as a formula. A study cannot have one arm twice, so that stands for a baseline under another name."""
_MOST_IN_NAME = 3


@dataclass(frozen=True)
class Candidates:
    """Activations that have passed their checks, with all that a config needs in order to name them."""

    spellings: tuple[str, ...]
    plugins: tuple[str, ...]
    imports: Imports

    @classmethod
    @fixed_settings()
    def checked(cls, spellings: Sequence[str], plugins: Sequence[Path], progress: Progress) -> "Candidates":
        """Load the plugins, and check each function of each activation.

        Raises:
            InputError: A spelling is no activation, a function has a fault, or a plugin hides a part of the suite.
        """
        load_plugins(plugins)
        if hidden := sorted(own_names() & SUITE.names):
            raise InputError(
                f"your code defines {listing(hidden)}, which would replace a part of the standard suite. Give it "
                f"another name, such as my_{hidden[0]}."
            )
        imports, baselines = Imports(Path.cwd()), {name: resolve(name).identity for name in _FORMULAS}

        def respelled(text: str) -> str:
            arm = resolve_arm(text, imports)
            same = next((name for name, identity in baselines.items() if identity == arm.identity), None)
            return f'formula("{_FORMULAS[same]}", name={arm.name!r})' if same and arm.name else same or text.strip()

        spellings = tuple(dict.fromkeys(map(respelled, spellings)))
        parts = dict.fromkeys(part for text in spellings for part in spelled_parts(text) if part not in baselines)
        for part in parts:
            with activity.doing(f"checking {part}"):
                _check(part, imports, progress)
        return cls(spellings, tuple(map(str, plugins)), imports)

    def config(self, task: Task, spellings: Sequence[str] | None = None) -> Config:
        """Return a task's config with these candidates, or with all. PyTorch code is not translated again."""
        config = SUITE.config(task, self.spellings if spellings is None else spellings, self.plugins)
        return replace(config, imports=self.imports.used)

    def refusals(self, name: str, task: Task) -> dict[str, str]:
        """Return the reason for each candidate that cannot enter this task. An error of the task itself is raised."""
        try:
            make_plan(self.config(task))
        except InputError:
            with in_task(name):
                make_plan(self.config(task, ()))
            return dict(self._refusals(task))
        return {}

    def _refusals(self, task: Task) -> Iterator[tuple[str, str]]:
        for text in self.spellings:
            try:
                make_plan(self.config(task, [text]))
            except InputError as error:
                reason = str(error).removeprefix(f"{text} in {task.model}: ").replace(text, public_name(text))
                reason = reason.partition(". ")[0].rstrip(".")  # The rest is advice on a config.
                # A reason is published with the table, so it names no file.
                yield text, "it cannot be built into this model" if re.search(r"[/\\]|\.py\b", reason) else reason

    @property
    def folder(self) -> Path:
        """The suite's folder, unless the user names one. Other candidates get another."""
        arms = [Assignment.of(resolve_arm(text, self.imports)) for text in self.spellings]
        names = [folder_name(arm.name or arm.hidden[0].definition.name) for arm in arms[:_MOST_IN_NAME]]
        names += [digest(sorted(self.spellings))[:6]] * (tuple(names) != self.spellings)
        return Path("runs", "-".join(["bench", *names]))


def public_name(spelling: str) -> str:
    """Return an activation's spelling without the user's paths, in which `torch("mine.py:QELU")` is `QELU`."""
    imported = r"""torch\(['"][^'"]*:([\w.]+)['"](?:, )?"""
    return re.sub(imported, r"\1(", Redactor().spelling(spelling)).replace("()", "")


def _check(spelling: str, imports: Imports, progress: Progress) -> None:
    report = check(resolve(spelling, imports), spelling)
    if faults := [f"\n  {each.what}. {each.cause}" for each in report.findings if each.level == "fault"]:
        raise InputError(f"{report.label} fails `actbench check`, so nothing was trained:{''.join(faults)}")
    for finding in report.findings:
        if finding.level == "warning":
            progress.warn(f"{report.label}: {finding.what}. {finding.cause}")
