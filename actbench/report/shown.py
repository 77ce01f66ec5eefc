"""Results that show themselves in a terminal and in a notebook: a command's answer, and a picture."""

import base64
import html
import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from actbench.errors import InputError, local_path, unknown
from actbench.report.charts import Panels
from actbench.report.rows import flat

_WIDTH = 110
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'
"""Keeps a notebook from typesetting what stands between two dollar signs in a user's names."""
_PICTURE_FORMATS = (".png", ".svg", ".pdf")


@dataclass(frozen=True, repr=False)
class Picture:
    """Rows of charts with their caption. A notebook displays it, whatever Matplotlib's backend and settings are."""

    rows: Sequence[Panels]
    caption: str = ""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the charts, without the caption, to a `path` whose name ends in .png, .svg or .pdf."""
        file = picture_path(path)
        image = self._drawn(file.suffix.lower().lstrip("."))
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(image)
        except OSError as error:
            raise InputError(f"cannot write the figure {path}: {error.strerror}") from None

    def _drawn(self, format: str, on_screen: bool = False) -> bytes:
        from actbench.report.drawing import draw

        return draw(self.rows, format, on_screen=on_screen)

    @cached_property
    def _png(self) -> bytes:
        return self._drawn("png", on_screen=True)

    def _repr_png_(self) -> bytes:
        return self._png

    def _repr_html_(self) -> str:
        encoded = base64.b64encode(self._png).decode()
        image = f'<img src="data:image/png;base64,{encoded}" alt="{html.escape(repr(self))}">'
        return f"<figure {_NO_MATH}>{image}<figcaption>{html.escape(self.caption)}</figcaption></figure>"

    def __repr__(self) -> str:
        titles = "; ".join(chart.title for row in self.rows for chart in row.charts)
        return f"<Picture of {titles}>"


def picture_path(path: str | os.PathLike[str]) -> Path:
    """Return the file that a picture would go to, and refuse a path that it cannot go to."""
    file = local_path(path)
    if file.suffix.lower() not in _PICTURE_FORMATS:
        raise InputError(f"the name of the figure {path} must end in {', '.join(_PICTURE_FORMATS)}")
    if file.is_dir():
        raise InputError(f"the figure cannot go to {path}, which is a folder")
    return file


Render = Callable[[str, int], str]
"""A function that returns an answer in a format, within so many columns. It knows at least `text` and `json`."""


def text_or_json(text: Callable[[int], str], as_json: Callable[[], str]) -> Render:
    """Join the renderers of an answer that has only these two formats. `text` takes the number of columns."""

    def render(format: str, width: int) -> str:
        if format not in ("text", "json"):
            raise unknown("format", format, ("text", "json"))
        return (text(width) if format == "text" else as_json()) + "\n"

    return render


def as_html(text: str) -> str:
    """Return a terminal's text for a notebook."""
    return f"<pre {_NO_MATH}>{html.escape(text)}</pre>"


class Answer:
    """The result of `plan`, `check`, `inspect`, `probe` or `pool`, which displays as the command prints it.

    Each field of the command's JSON is an attribute, and JSON that is a list is the attribute `rows`.

    Args:
        render: Writes the answer.
        frames: The fields that are lists of rows. They become DataFrames, with nested fields as columns.
        values: Further attributes, such as a `figure`.
    """

    def __init__(self, render: Render, frames: Collection[str], **values: Any) -> None:
        self._render, self._frames, self._values = render, frames, values

    def report(self, format: str = "text", width: int = _WIDTH) -> str:
        """Return the answer as the command prints it in this `format`, within `width` columns."""
        return self._render(format, width)

    @cached_property
    def _fields(self) -> dict[str, Any]:
        found = json.loads(self.report("json"))
        return ({"rows": found} if isinstance(found, list) else found) | self._values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._fields:
            raise AttributeError(f"this answer has no {name!r}. It has: {', '.join(self._fields)}")
        if name not in self._frames:
            return self._fields[name]
        import pandas as pd

        return pd.DataFrame(map(flat, self._fields[name]))

    def __dir__(self) -> list[str]:
        return ["report", *self._fields]

    def __repr__(self) -> str:
        return self.report().rstrip()

    def _repr_html_(self) -> str:
        return as_html(repr(self))
