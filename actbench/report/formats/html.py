"""The full report as one self-contained HTML page, with no scripts and no network requests."""

import json
import re
from collections.abc import Iterator

from markupsafe import Markup, escape

from actbench.analysis.cautions import cautions
from actbench.analysis.results import Analysis
from actbench.config import Settings
from actbench.config.defaults import departures
from actbench.report import outline, wording
from actbench.report.figures import gallery
from actbench.report.figures.charts import Chart
from actbench.report.figures.drawing import draw
from actbench.report.figures.palette import styles
from actbench.report.formulas import formulas
from actbench.report.markup import fill
from actbench.report.methods import methods
from actbench.report.table import Table

_SECTIONS = (
    "Speed-ups",
    "Scores",
    "Paired differences",
    "Across models",
    "Learning",
    "Tuning",
    "Cost",
    "Stability",
    "Deployment",
    "Probes",
    "Learned knobs",
    "Shapes",
    "Ablations",
)


def render(results: Analysis, width: int) -> str:
    tables, plates = outline.tables(results), gallery.plates(results)
    return fill(
        "page.html",
        results=results,
        wording=wording,
        warnings=cautions(results),
        blocks=outline.blocks(results),
        rung_blocks=outline.rung_blocks(results),
        colours={name: style.colour for name, style in styles(results).items()},
        sections=[(name, plates.get(name, []), tables.get(name, [])) for name in _SECTIONS if name in tables | plates],
        svg=_svg,
        formulas=[(shown, Markup(shown.formula.mathml)) for shown in formulas(results.study.manifest)],
        methods=methods(results),
        config=None if results.is_imported else _config(results.study.manifest.settings),
        machines=_machines(results),
    )


def _svg(chart: Chart) -> Markup:
    """Render a chart as inline SVG that scales with its container.

    Group IDs and style sheets are removed, because they would clash between the charts of one page.
    """
    image = draw(chart, "svg", live_text=True).decode()
    box = re.findall(r'viewBox="[^"]*"', image)[0]
    body = re.sub(r'(?<=<g) id="[^"]*"|<style.*?</style>', "", image.partition("</metadata>")[2], flags=re.DOTALL)
    body = re.sub(r"\s*\n\s*", " ", body)
    return Markup(f'<svg {box} role="img" aria-label="{escape(chart.title)}">{body}')


def _config(settings: Settings) -> Table:
    """Tabulate the config. Most `data` keys apply to only one kind of file, so they are listed only if set."""
    shown = {
        "source",
        "val_fraction",
        "test_fraction",
        "split_seed",
        *departures(settings.data.model_dump(mode="json"), "data."),
    }
    unused = {"search"} if settings.searched.candidates else {"search", "searched"}
    values = settings.model_dump(exclude=unused) | {"data": settings.data.model_dump(include=shown)}
    return Table("Config", ["key", "value"], list(_settings(values)), labels=2)


def _settings(section: dict[str, object], prefix: str = "") -> Iterator[list[str]]:
    for key, value in section.items():
        if isinstance(value, dict) and not prefix and key not in ("ablations", "ladder"):
            yield from _settings(value, f"{key}.")
        else:
            yield [
                prefix + key,
                value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str),
            ]


def _machines(results: Analysis) -> Table:
    profile = results.study.profile
    places = [("training", found) for found in results.environments] + (
        [("profile", profile.environment)] if profile else []
    )
    rows = [
        [
            work,
            f"{found.device} ({found.backend})",
            f"{found.dtype}, {found.packing}, stack size {found.stack_size}, {found.threads} threads",
            ", ".join(f"{name} {version}" for name, version in found.versions.items()),
        ]
        for work, found in places
    ]
    return Table("Hardware and versions", ["work", "device", "execution", "versions"], rows, labels=4)
