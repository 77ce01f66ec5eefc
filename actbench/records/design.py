"""What `design` makes of a slope."""

from pydantic import Field, computed_field

from actbench.records.base import Record
from actbench.records.lab import Anatomy, CheckReport, Gaussian


class Requirement(Record):
    asked: str
    holds: bool
    found: str


class Design(Record):
    slope: str
    formula: str
    latex: str
    activation: str
    """The text that a config or `get_activation` takes."""
    closed_form: bool
    knobs: dict[str, float]
    anatomy: Anatomy
    gaussian: Gaussian
    check: CheckReport
    requirements: tuple[Requirement, ...] = ()
    notes: tuple[str, ...] = ()
    plugin: str | None = Field(default=None, exclude=True)
    """The source of a plugin file."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.check.passed and all(requirement.holds for requirement in self.requirements)
