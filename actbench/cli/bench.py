"""The `bench` command, which compares activations with the usual ones on the standard suite."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer


def bench(
    activations: Annotated[
        list[str],
        typer.Argument(
            metavar="ACTIVATION...",
            help="""A name, 'formula("z * tanh(softplus(z))")' or 'torch("mine.py:QELU")'. Several share one table.""",
        ),
    ],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The suite's folder.", show_default="runs/bench-<activation>")
    ] = None,
    test: Annotated[
        bool, typer.Option("--test", help="Also score on the test sets. Every such look is counted.")
    ] = False,
    tasks: Annotated[
        str | None,
        typer.Option(metavar="NAME,...", help="Some of mlp, cnn, regression, field and llama.", show_default="all"),
    ] = None,
    plugins: Annotated[
        list[Path] | None,
        typer.Option("--plugin", metavar="FILE", help="A Python file that defines activations."),
    ] = None,
) -> None:
    """Try an activation on five standard tasks, with no config.

    It checks the function, tunes and trains it as it does ReLU, GELU and SiLU, and SwiGLU in the Llama, and ends with
    the main table. The baselines train once on a machine, and serve every later candidate. The same command continues
    after an interruption. Without --test, the findings are provisional.
    """
    from actbench.cli.progress import print_results
    from actbench.cli.streams import launcher
    from actbench.standard import running

    folder = print_results(
        lambda shown: running.bench(activations, out, test, tasks=tasks, plugins=plugins or (), progress=shown)
    ).path
    print(f"The full report is {folder / 'report.html'}", file=sys.stderr)
    command = f"{launcher()} report {shlex.quote(str(folder))} --format latex"
    print(f"For the table in LaTeX, run: {command}", file=sys.stderr)
