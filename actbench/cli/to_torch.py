"""The `to-torch` command, which prints an activation as a PyTorch module."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from actbench.cli.streams import print_report
from actbench.errors import InputError, local_path


def to_torch(
    activation: Annotated[str, typer.Argument(metavar="ACTIVATION", help="An activation as a config spells it.")],
    study: Annotated[
        Path | None,
        typer.Option("--from", metavar="DIR", help="Take its tuned and learned parameters from this study."),
    ] = None,
    run: Annotated[
        str | None,
        typer.Option(
            metavar="ID", help="With --from: the run to take them from.", show_default="the last stage's first seed"
        ),
    ] = None,
    site: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With --from: the site to take them from.", show_default="the first"),
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a new file instead of printing.")] = None,
    channels: Annotated[
        int | None,
        typer.Option(metavar="N", help="The size of the input's last axis, if the activation depends on it."),
    ] = None,
    plugins: Annotated[
        list[Path] | None,
        typer.Option("--plugin", metavar="FILE", help="A Python file that defines activations."),
    ] = None,
) -> None:
    """Print an activation as a PyTorch module.

    The class is named Activation, and needs only PyTorch.
    """
    if study is None and (run or site):
        raise InputError("--run and --site choose within a study. Name its folder with --from DIR.")
    if study is not None and (channels is not None or plugins):
        raise InputError("a study knows its channels and its plugins. Leave out --channels and --plugin, or --from.")
    if out and ((out := local_path(out, "--out")).exists() or out.is_symlink()):
        raise InputError(f"--out {out}: that exists, and nothing is overwritten. Name a new file.")
    from actbench.plugins import load_plugins
    from actbench.resolve import resolve
    from actbench.store import StudyFolder, write_bytes
    from actbench.torch_export.modules import source_of, source_of_run

    if study is None:
        load_plugins(plugins or ())
        source = source_of(resolve(activation), channels)
    else:
        source, note = source_of_run(StudyFolder(study), activation, run, site)
        print(note, file=sys.stderr)
    if not out:
        print_report(source, "python")
        return
    try:
        write_bytes(out, source.encode())
    except OSError as error:
        raise InputError(f"--out {out}: {error.strerror}") from None
    print(f"Wrote {out}, which defines Activation.", file=sys.stderr)
