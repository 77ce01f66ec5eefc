"""What `list` prints."""

import json
from collections.abc import Mapping

from actbench.report import terminal

Names = Mapping[str, Mapping[str, str]]
"""Maps each kind, such as activations or models, to its names and their one-line descriptions."""


def names_json(names: Names) -> str:
    return json.dumps(names, indent=2)


def names_text(names: Names, width: int) -> str:
    sections = []
    for kind, entries in names.items():
        if not entries:
            continue
        column = max(map(len, entries)) + 4
        lines = [
            terminal.paragraph(f"  {name}".ljust(column) + about, width, " " * column)
            for name, about in entries.items()
        ]
        sections.append("\n".join([kind.capitalize(), *lines]))
    return "\n\n".join(sections)
