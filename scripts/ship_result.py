"""Replace a folder of results/ by a finished study, and make its figures.

    .venv/bin/python scripts/ship_result.py NAME runs/FOLDER
    .venv/bin/python scripts/write_results.py

The name `bench` takes the folder of `actbench bench`, and keeps only its tables and each run's score.

It uses only actbench's commands and its Python interface.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import actbench
from actbench.api import Results

ROOT = Path(__file__).resolve().parents[1]
EXPORTED = {
    "quickstart": {"differences": "*/differences-silu"},
    "mnist1d": {"learning-mlp": "mlp*/training", "learning-cnn": "cnn*/training"},
    "nanogpt": {"learning": "*/validation-swap"},
    "fashion_mnist": {"rates": "*/rates"},
    "rational": {"learning": "*/validation-swap"},
    "smooth_leaky_mlp": {"differences": "*/differences-silu", "rates": "*/rates"},
    "smooth_leaky_cnn": {"differences": "*/differences-relu", "rates": "*/rates"},
    "gated": {"differences": "*/differences-gelu"},
    "ladder": {"over-gelu": "*/speedup-compute-gelu", "over-swiglu": "*/speedup-compute-swiglu"},
    "sites": {"differences": "*/differences-swiglu"},
    "experts": {"differences": "*/differences-gelu"},
    "depth": {},
    "siren": {"rates": "*/rates"},
}
"""Which of the figures of `actbench export` each study keeps."""
BENCH_FORMATS = {"txt": "text", "md": "md", "tex": "latex", "csv": "csv"}
COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")


def command(*arguments: object) -> str:
    return subprocess.check_output([sys.executable, "-m", "actbench", *map(str, arguments)], text=True)


def depth_theory(study: Results) -> list[dict[str, object]]:
    """For each activation and initialisation of the deepest model: what is predicted, and what its last layer holds."""
    arms, config = study.arms, ROOT / "configs" / "depth.py"
    inspected = json.loads(command("inspect", *arms.activation.unique(), "--json"))
    probed = json.loads(command("probe", config, "--set", f"models={arms.model.unique()[-1]}", "--json"))
    last_sites = {(arm["activation"], arm["init"]): arm["sites"][-1] for arm in probed}
    return [
        {"activation": entry["activation"]}
        | {key: found[key] for key in ("init", "phase", "gradient_factor")}
        | {key: site[key] for key in ("predicted_second_moment", "second_moment")}
        for entry in inspected
        for found in entry["theory"]["inits"]
        if (site := last_sites.get((entry["activation"], found["init"])))
    ]


def depth_figure(study: Results) -> Figure:
    arms = study.arms.query("stage == 'tuned'").fillna({"ablation": "matched"})
    arms = arms.assign(depth=arms.model.str.extract(r"depth=(\d+)")[0].astype(int))
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    groups = figure.subplots(1, 3, sharey=True)
    for axes, (rule, rows) in zip(groups, arms.groupby("ablation", sort=False), strict=True):
        for colour, marker, (name, arm) in zip(COLOURS, "os^DvP", rows.groupby("activation", sort=False), strict=True):
            label = name if arm.init.iloc[0] == rule else f"{name} (own recipe)"
            half = arm.val_accuracy_high - arm.val_accuracy
            axes.errorbar(arm.depth, arm.val_accuracy, half, color=colour, marker=marker, markersize=4, label=label)
        axes.set(title=rule, xlabel="hidden layers", xscale="log", ylim=(0, None))
        axes.set_xticks(arms.depth.unique(), map(str, arms.depth.unique()))
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    groups[0].set_ylabel("validation accuracy, tuned")
    figure.legend(*groups[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure


def fitted_pictures(study: Results) -> Figure:
    """Each arm's first reported seed, beside the photograph."""
    pictures = {"photograph (danielbuechele, CC BY 2.0)": (photograph := load_sample_image("china.jpg")) / 255}
    grid = np.meshgrid(*(np.linspace(-1, 1, n, dtype=np.float32) for n in photograph.shape[:2]), indexing="ij")
    for run in study.runs.query("stage == 'tuned'").drop_duplicates("activation").itertuples():
        colours = np.asarray(study.model(run.id)(np.stack(grid, -1).reshape(-1, 2)))
        pictures[f"{run.activation}: {run.test_psnr:.1f} dB"] = (colours.reshape(photograph.shape) + 1) / 2
    figure = Figure(figsize=(12, 6), dpi=120, layout="constrained")
    for axes, (title, picture) in zip(figure.subplot_mosaic("abc;.de").values(), pictures.items(), strict=True):
        axes.imshow(picture.clip(0, 1))
        axes.set_title(title)
        axes.set_axis_off()
    return figure


def ship_bench(folder: Path, copy: Path) -> None:
    """Write a suite's main table in each format, each task's report, and a score for each run.

    Its records and per-example scores would take many times the room of all other results.
    """
    command("publish", folder, published := copy.with_name("published"), "--keep-names")
    suite = actbench.load(published)
    summary = json.loads(suite.report("json"))
    files = {f"report.{suffix}": suite.report(kind) for suffix, kind in BENCH_FORMATS.items()}
    files["report.json"] = json.dumps({key: summary[key] for key in summary if key != "tasks"}, indent=1) + "\n"
    for name, task in suite.tasks.items():
        metric = task.study.manifest.metric
        runs = task.runs.filter(
            ["stage", "activation", "learning_rate", "seed", "status", f"val_{metric}", f"test_{metric}"]
        )
        files |= {
            f"{name}/report.md": task.report("md"),
            f"{name}/runs.csv": runs.to_csv(index=False, float_format="%.6g"),
        }
    for name, text in files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_text(text, encoding="utf-8")


def ship_study(name: str, folder: Path, copy: Path) -> None:
    study, export = actbench.load(folder), copy.with_name("export")
    command("publish", folder, copy, "--keep-names")
    if EXPORTED[name]:
        command("export", copy, "--out", export, "--keep-names")
    for stem, pattern in EXPORTED[name].items():
        (figure,) = export.glob(f"figures/{pattern}.svg")
        shutil.copy(figure, copy / f"{stem}.svg")
    if name == "depth":
        (copy / "theory.json").write_text(json.dumps(depth_theory(study), indent=1) + "\n")
        depth_figure(study).savefig(copy / "depth.svg", metadata={"Date": None})
    if name == "siren":
        fitted_pictures(study).savefig(copy / "pictures.jpg", pil_kwargs={"quality": 90})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=[*EXPORTED, "bench"])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, "copy")
        if args.name == "bench":
            ship_bench(args.folder, copy)
        else:
            ship_study(args.name, args.folder, copy)
        shutil.rmtree(ROOT / "results" / args.name, ignore_errors=True)
        shutil.copytree(copy, ROOT / "results" / args.name, ignore=shutil.ignore_patterns(".*"))


if __name__ == "__main__":
    main()
