"""The layout of `--help`, which groups the commands and long lists of options. The reference shows the same entries."""

import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

GROUPS = {
    "Start here": ("bench", "run", "plan", "check", "report", "judge"),
    "Follow and finish a study": ("data", "status", "test", "profile"),
    "Examine and design activations": ("list", "inspect", "probe", "design", "search"),
    "Compare and share results": ("export", "publish", "pool", "diff", "tensorboard", "to-torch"),
}
"""Every command, in the order in which the help and the reference list them."""


class Entry(NamedTuple):
    """An argument or an option: how it is typed, and what it means."""

    term: str
    meaning: str
    remarks: tuple[str, ...]
    """Whether it is required or may be repeated, and its default."""


def entries(command: Any) -> dict[str, list[Entry]]:
    """Return a command's arguments and options by their heading, which an option names with `rich_help_panel`."""
    found: dict[str, list[Entry]] = {}
    for param in (param for param in command.params if not param.hidden):
        heading = "Arguments" if _is_argument(param) else param.rich_help_panel or "Options"
        found.setdefault(heading, []).append(Entry(_term(param), param.help or "", tuple(_remarks(param))))
    return found


def usage(command: Any) -> list[str]:
    """Return what follows a command's name: its arguments, the options that it requires, and a mark for the others."""
    shown = [param for param in command.params if not param.hidden]
    arguments = [_term(param) if param.required else f"[{_term(param)}]" for param in filter(_is_argument, shown)]
    options = [param for param in shown if not _is_argument(param)]
    required = [_term(option) for option in options if option.required]
    return [*arguments, *required, *["[OPTIONS]"] * (len(options) > len(required))]


def _is_argument(param: Any) -> bool:
    return param.param_type_name == "argument"


def _term(param: Any) -> str:
    if _is_argument(param):
        return param.metavar or param.name.upper()
    names = ", ".join([*param.opts, *param.secondary_opts])
    return names if param.is_flag else f"{names} {param.metavar or 'VALUE'}"


def _remarks(param: Any) -> Iterator[str]:
    if _is_argument(param):
        return
    if param.required:
        yield "required"
    if param.multiple:
        yield "repeatable"
    if isinstance(param.show_default, str):
        yield f"default: {param.show_default}"
    elif param.show_default and not param.is_flag and param.default not in (None, ""):
        yield f"default: {param.default}"


def _write_section(formatter: Any, heading: str, rows: list[tuple[str, str]], indent: int) -> None:
    """Write terms and their meanings. All sections share one `indent`, and no line breaks at an option's hyphen."""
    formatter.write(f"\n{heading}:\n")
    for term, meaning in rows:
        start = f"  {term}".ljust(indent)
        if len(term) + 4 > indent:
            formatter.write(f"  {term}\n")
            start = " " * indent
        text = textwrap.fill(
            meaning, formatter.width, initial_indent=start, subsequent_indent=" " * indent, break_on_hyphens=False
        )
        formatter.write(f"{text or start}\n")


class Command(TyperCommand):
    """A command whose help has a section for each group of options."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return usage(self)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = entries(self)
        indent = 4 + min(24, max((len(entry.term) for own in sections.values() for entry in own), default=0))
        for heading, own in sections.items():
            rows = [(term, meaning + f" [{'; '.join(remarks)}]" * bool(remarks)) for term, meaning, remarks in own]
            _write_section(formatter, heading, rows, indent)


class Commands(TyperGroup):
    """The top level, whose help lists the commands under the headings of `GROUPS`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["COMMAND [ARGUMENTS]"]

    def grouped(self) -> dict[str, dict[str, Any]]:
        """Return the commands by heading and name."""
        return {
            heading: {name: self.commands[name] for name in names if name in self.commands}
            for heading, names in GROUPS.items()
        }

    def format_options(self, ctx: Any, formatter: Any) -> None:
        indent = 4 + max(map(len, self.commands))
        for heading, own in self.grouped().items():
            rows = [(name, " ".join(command.help.partition("\n\n")[0].split())) for name, command in own.items()]
            _write_section(formatter, heading, rows, indent)
        options = [(entry.term, entry.meaning) for entry in entries(self)["Options"]]
        _write_section(
            formatter, "Options", [*options, ("--help", "Show this help, or after a command its own.")], indent
        )


class App(typer.Typer):
    """A Typer application with this layout."""

    def __init__(self) -> None:
        super().__init__(
            cls=Commands,
            add_completion=False,
            no_args_is_help=True,
            pretty_exceptions_enable=False,
            rich_markup_mode=None,
        )

    def command(self, name: str | None = None, **options: Any) -> Any:
        return super().command(name, cls=Command, **options)
