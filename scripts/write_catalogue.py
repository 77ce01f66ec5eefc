"""Write the table of built-in activations in docs/activations.md from the registry.

.venv/bin/python scripts/write_catalogue.py
"""

from pathlib import Path

from actbench.activations import ACTIVATIONS, Definition
from actbench.activations.declare import describe

PAGE = Path(__file__).parents[1] / "docs" / "activations.md"
START, END = "<!-- written by scripts/write_catalogue.py -->\n", "<!-- end of the catalogue -->\n"


def row(definition: Definition) -> str:
    found = describe(definition)
    notes = " ".join(definition.doc.partition("\n")[2].split())
    if recipe := definition.recipe.init:
        notes += f" Recipe: `{recipe}` weights{' and alpha dropout' * definition.recipe.alpha_dropout}."
    cells = f"`{found['name']}`", found["kind"], f"`{found['formula']}`", found["knobs"], notes.strip()
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def current(page: str) -> str:
    """The page with today's table."""
    header = "| Name | Kind | Formula | Knobs | Notes |\n|---|---|---|---|---|\n"
    table = header + "".join(map(row, ACTIVATIONS.builtin.values()))
    return page[: page.index(START)] + f"{START}\n{table}\n" + page[page.index(END) :]


if __name__ == "__main__":
    PAGE.write_text(current(PAGE.read_text()))
