"""Renders the Jinja templates of the HTML reports, with automatic escaping of their values."""

from functools import cache
from typing import Any

import jinja2

from actbench.report.table import Strong, printable


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("actbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.tests["strong"] = lambda entry: isinstance(entry, Strong)
    return environment


def fill(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)
