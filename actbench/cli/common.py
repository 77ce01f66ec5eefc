"""Arguments that several commands take."""

import io
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A Python file with get_config(), or a study folder to continue.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A study folder.")]
Out = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="The study folder.", show_default="runs/<config's stem>")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def study_folder(config: Path, out: Path | None) -> Path:
    return out or (config if config.is_dir() else Path("runs", config.stem))


def print_report(text: str, format: str = "text") -> None:
    """Print `text` in the terminal's encoding, replacing what that cannot show. Other formats are always UTF-8.

    A launcher that is not on the PATH names itself in ACTBENCH_COMMAND, so that the next command can be pasted.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if format == "text" else "utf-8", errors="replace")
    sys.stdout.write(as_launched(text) if format == "text" else text)


def as_launched(text: str) -> str:
    launcher = shlex.quote(os.environ.get("ACTBENCH_COMMAND") or "actbench")
    return re.sub(r"(?m)(?:(?<=^  Next: )|(?<=^Mend it first with: ))actbench", lambda _: launcher, text)
