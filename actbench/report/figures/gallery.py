"""Which figures a full report holds, with their captions."""

from collections.abc import Sequence
from dataclasses import dataclass

from actbench.analysis.ladder import Ladder
from actbench.analysis.results import Analysis
from actbench.report import ladder as ladder_report
from actbench.report import numbers
from actbench.report.figures.charts import Chart, Charts
from actbench.report.figures.sizes import size_charts


@dataclass(frozen=True)
class Plate:
    """Charts that share a caption."""

    subject: str
    """The name of the model that the charts show, or an empty string if they do not depend on a model."""
    caption: str
    charts: Sequence[Chart]


def plates(results: Analysis) -> dict[str, list[Plate]]:
    """Return the report's figures by section title. Empty plates and sections are left out."""
    charts, level = Charts(results), numbers.level(results.alpha)
    written, ablated = results.written, results.ablated
    thin = (
        ", and thin bars the interval over seeds and test examples" if results.look and not results.is_imported else ""
    )
    paired = f"Ticks are seeds and the grey band is the margin. Thick bars are the {level} interval over seeds"
    parts = {
        "Paired differences": (charts.differences, written, f"{paired}{thin}."),
        "Learning": (charts.learning, written, f"Means over the runs that did not diverge, with {level} intervals."),
        "Tuning": (
            charts.tuning,
            written,
            "Means over the tuning seeds. The expected best score is that of the winner among so many trials, drawn "
            "at random from those run: an arm that leads only on the right owes its lead to tuning.",
        ),
        "Cost": (charts.cost, written, f"Bars are {level} intervals over seeds."),
        "Probes": (charts.probes, written, "Sites in the order of the forward pass, as means over the reported seeds."),
        "Learned knobs": (charts.knobs, written, f"Means over channels and seeds, with {level} intervals over seeds."),
        "Ablations": (charts.effects, ablated, f"Each arm under the ablation, against itself as written. {paired}."),
    }
    sections = {
        name: [Plate(group.setting, caption, list(make(group))) for group in groups]
        for name, (make, groups, caption) in parts.items()
    }
    sections["Speed-ups"] = [_ladder_plate(results, ladder) for ladder in results.ladders]
    sections["Shapes"] = [
        Plate("", "Knobs are as written. A gated unit shows its gate, or f(z, 1).", list(charts.shapes()))
    ]
    filled = {name: [plate for plate in found if plate.charts] for name, found in sections.items()}
    return {name: found for name, found in filled.items() if found}


def _ladder_plate(results: Analysis, ladder: Ladder) -> Plate:
    drawn = [(caption, charts) for caption, charts in size_charts(results, ladder) if charts]
    caption = " ".join(f"{charts[0].title.partition(' over ')[0]}: {text}" for text, charts in drawn)
    return Plate(ladder_report.title(ladder), caption, [chart for _, charts in drawn for chart in charts])
