"""Write docs/reference/ from the code's docstrings, help strings, types and defaults.

.venv/bin/python scripts/write_reference.py

A docstring may have sections such as `Args:` or `Fields:`, whose indented entries are `name: text` or `a, b: text`.
"""

import ast
import functools
import inspect
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import actbench
from actbench import environ, errors
from actbench.activations import ACTIVATIONS, Claims, Recipe
from actbench.activations.declare import describe
from actbench.analysis.across import OverallRow, Pooled, TaskScore
from actbench.analysis.paired import Paired
from actbench.api import Results
from actbench.cli import help as layout
from actbench.cli import main
from actbench.cli.app import app
from actbench.config import Settings, fields
from actbench.config.defaults import DEFAULTS, KEYS, default_settings
from actbench.data import all_sources, dataset
from actbench.data.request import COMPRESSIONS
from actbench.models import MODELS, arguments
from actbench.models.act import Act
from actbench.models.init import RULES
from actbench.records import lab, runs, search
from actbench.report import overall
from actbench.report.commands.plan import plan_json
from actbench.report.document import Document
from actbench.report.rows import Rows
from actbench.report.shown import Answer, Picture
from actbench.report.suite import SuiteDocument
from actbench.resolve import resolve_arm
from actbench.study.trained import Predictions
from actbench.suites import SuiteResults, TasksFailed
from actbench.tasks import heads, metrics
from actbench.training import optimizers

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
MISSING = "**This has no description.**"
Blocks = Iterator[str]

JSON = {
    "report --format json": Document.summary,
    "A suite's report": SuiteDocument._summary,
    "Main table": Pooled,
    "A row of the main table": OverallRow,
    "A cell of the main table": TaskScore,
    "plan --json": plan_json,
    "data --json": dataset.describe,
    "check --json": lab.CheckReport,
    "inspect --json": lab.Inspection,
    "probe --json": runs.ArmView,
    "design --json": lab.Design,
    "search --json": search.Search,
}
"""The function whose docstring has the `Fields` of each piece of JSON, or the class whose attributes they are."""
TOPICS = {
    "Studies": ("bench", "default_config", "run", "load", "plan", "probe", "pool", "judge", "compare"),
    "Activations": ("activation", "get_activation", "check", "inspect", "from_torch", "to_torch"),
    "Plugins": ("model", "source", "optimizer", "loss", "metric"),
}
"""The order of the public functions. One that is not named here comes last under "Studies"."""
TASKS = {
    **{f"`{task.name}`": task for task in (heads.Classification, heads.Binary, heads.Regression, heads.Field)},
    "`language`, with a tokenizer": heads.TextTokens,
    "`language`, by characters": heads.Language,
    "`language`, on tokens of an unknown text": heads.Tokens,
}
CONDITIONS = {
    "given": "you set",
    "pretrained": "the weights are pretrained",
    "own_tokenizer": "the pretrained weights have a tokenizer",
    "other_metric": "`decision.metric` may prefer other weights than the task's main metric",
    "source": "the data is text or tokens",
}
FACTS = {"$pretrained": "the weights' own", "$vocabulary": "the weights' own", "$other_metric": "that metric"}
"""The words for the conditions and the values in `DEFAULTS` that do not speak for themselves."""


# Reading the code


def parsed(source: Any) -> tuple[list[str], dict[str, str]]:
    """Return the paragraphs of a docstring, and the text of each of its sections by heading."""
    paragraphs, sections = [], {}
    for block in re.split(r"\n\n+", inspect.cleandoc(source if isinstance(source, str) else source.__doc__ or "")):
        if found := re.match(r"([A-Z][\w ]+):\n(?= )", block):
            sections[found[1]] = textwrap.dedent(block[found.end() :])
        elif block:
            paragraphs.append(block)
    return paragraphs, sections


def entries(source: Any, heading: str) -> dict[str, str]:
    """Return the entries of one section of a docstring."""
    lines = (" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", parsed(source)[1].get(heading, "")))
    return {name: text for name, _, text in (line.partition(": ") for line in lines if line)}


def attributes(kind: type) -> dict[str, str]:
    """Return the docstring under each annotated attribute of a class, and that of each computed field."""
    found = {}
    for base in (base for base in reversed(kind.__mro__) if base.__module__.startswith("actbench")):
        for node, after in pairwise([*ast.parse(inspect.getsource(base)).body[0].body, None]):
            if isinstance(node, ast.AnnAssign) and not re.search("ClassVar|exclude=True", ast.unparse(node)):
                found[node.target.id] = after.value.value if isinstance(after, ast.Expr) else ""
    return found | {name: getattr(kind, name).__doc__ or "" for name in getattr(kind, "model_computed_fields", ())}


def members(kind: type) -> dict[str, Any]:
    """Return the public methods and properties of a class and of its bases in the package."""
    bases = (base for base in reversed(kind.__mro__) if base.__module__.startswith("actbench"))
    found = {name: getattr(kind, name) for base in bases for name in vars(base) if name[0] != "_"}
    return {name: member for name, member in found.items() if callable(member) or is_property(member)}


def is_property(member: Any) -> bool:
    return isinstance(member, property | functools.cached_property)


def type_of(annotation: Any, limits: Sequence[Any] = ()) -> str:
    """Describe the type of a setting, with its choices or its range."""
    origin, inner = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return type_of(inner[0], [limit for each in inner[1:] for limit in getattr(each, "metadata", ())])
    if origin is Literal:
        return ", ".join(map(code, inner))
    if origin in (tuple, list):
        return f"list of {type_of(inner[0])}"
    if origin is dict:
        return "dict"
    if origin:
        return " or ".join(map(type_of, inner))
    bounds = {name: getattr(each, name) for each in limits for name in ("gt", "ge", "lt", "le") if hasattr(each, name)}
    signs = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
    shown = [f"{signs[name]} {bound:,}" for name, bound in bounds.items() if bound < 2**31]
    return "`None`" if annotation is type(None) else f"{annotation.__name__} {', '.join(shown)}".strip()


# Writing Markdown


def code(text: Any) -> str:
    return f"`{text}`"


def names(text: str) -> str:
    """Format an entry's name, which may list several."""
    return ", ".join(map(code, text.split(", "))) if re.fullmatch(r"[\w*, ]+", text) else code(text)


def prose(text: str) -> str:
    """Join the lines of a text, and escape what Markdown would take for emphasis or a tag."""
    parts = " ".join(text.split()).split("`")
    return "`".join(part if index % 2 else re.sub(r"\*|<(?=\w)", r"\\\g<0>", part) for index, part in enumerate(parts))


def meaning(text: str | None) -> str:
    return prose(text or "") or MISSING


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def listed(header: str, described: Mapping[str, str]) -> str:
    return table([header, "Meaning"], ([names(name), meaning(text)] for name, text in described.items()))


def paragraphs(source: Any) -> Blocks:
    """Yield the paragraphs of a docstring. Those that are indented or are a doctest become code."""
    for block in parsed(source)[0] or [""]:
        yield textwrap.indent(textwrap.dedent(block), "    ") if block.startswith((" ", ">>>")) else meaning(block)


def value(default: Any) -> str:
    if isinstance(default, list) and len(default) > 5 and isinstance(default[0], int):
        is_range = default == list(range(default[0], default[-1] + 1))
        return code(range(default[0], default[-1] + 1) if is_range else default)
    return FACTS.get(str(default)) or code(repr(default).replace("'", '"'))


# The pages


def config() -> Blocks:
    yield "# Config keys"
    yield (
        "A config is a Python file whose `get_config()` returns what `actbench.default_config()` gave, with your "
        "changes, or for a suite a dictionary of those by task name. Paths are relative to the file, and the "
        "[catalogue](catalogue.md) has the built-in names. A default marked † [depends on the study]"
        "(#defaults-by-recipe), and `actbench plan` shows what yours gets."
    )
    usual, recipes = default_settings(DEFAULTS), {name: row for name, row in DEFAULTS.items() if name != "all"}
    sections = {name: field.annotation for name, field in Settings.model_fields.items() if name not in KEYS}
    for title, section in {"Arms": Settings, **sections}.items():
        rows = [
            [
                code(key),
                type_of(inspect.get_annotations(section)[name]),
                value(usual[key]) + " †" * any(key in row for row in recipes.values()),
                meaning(text),
            ]
            for name, text in attributes(section).items()
            if (key := section.prefix + name) in KEYS
        ]
        yield from (f"## {title}", *paragraphs(section), table(["Key", "Type", "Default", "Meaning"], rows))
    yield "## Defaults by recipe"
    yield "A later row replaces the values of an earlier one. A value that you set always holds."
    changes = ("<br>".join(f"`{key}`: {value(each)}" for key, each in row.items()) for row in recipes.values())
    yield table(["If", "Then"], zip(map(condition, recipes), changes, strict=True))
    yield "## Overrides"
    yield "`--set KEY=VALUE` overrides any key. In a shell, put quotes around one that has brackets or spaces."
    yield listed("Example", entries(fields, "Overrides"))


def condition(name: str) -> str:
    """Put the name of a row of `DEFAULTS` into words."""

    def clause(subject: str, relation: str, choices: str) -> str:
        if relation in ("<", ">"):
            return f"the data has {'under' if relation == '<' else 'over'} {int(choices):,} {subject} or tokens"
        start = f"the {subject} is" if relation and subject != "given" else CONDITIONS.get(subject, MISSING)
        return f"{start} {' or '.join(map(code, filter(None, choices.split(','))))}".strip()

    return ", and ".join(clause(*parts) for parts in re.findall(r"(\w+)([=<>]?)(\S*)", name))


def commands() -> Blocks:
    groups = typer.main.get_command(app).grouped()
    yield "# Commands"
    yield (
        "`actbench COMMAND --help` prints a command's part of this page, and `actbench --version` the version. Results "
        "go to standard output, and progress to standard error."
    )
    links = {heading: ", ".join(f"[{name}](#{name})" for name in own) for heading, own in groups.items()}
    links["For scripts"] = "[exit codes](#exit-codes), [environment variables](#environment-variables), [JSON](#json)"
    yield "\n".join(f"- **{heading}:** {text}" for heading, text in links.items())
    for name, command in (pair for own in groups.values() for pair in own.items()):
        yield from (f"## {name}", " ".join(["    actbench", name, *layout.usage(command)]))
        yield from map(as_typed, paragraphs(command.help or ""))
        sections = layout.entries(command)
        first = [*sections.pop("Arguments", ()), *sections.pop("Options", ())]
        for heading, own in ({"Argument": first} | sections).items():
            yield table([heading, "Meaning"], ([code(each.term), option(each)] for each in own))
    yield from ("## Exit codes", listed("Code", entries(main, "Exit codes")))
    yield from ("## Environment variables", listed("Variable", entries(environ, "Variables")))
    yield "## JSON"
    yield (
        "Numbers have full precision, and what is unknown is null. A figure with an interval has `mean`, `low` and "
        "`high`. The main table is what `pool --format json` prints. `inspect` and `probe` print a list."
    )
    for title, source in JSON.items():
        described = attributes(source) if isinstance(source, type) else entries(source, "Fields")
        yield from (f"### {title}", listed("Field", described or {"": ""}))
    yield "## Rows"
    yield (
        "A report's rows are lists in its JSON, CSV files in an export, and [DataFrames](python.md#results) in Python. "
        "In the last two, nested fields become columns such as `test_loss` and `test_loss_low`. Only they have "
        "`curves`, `scores` and `overall`. Most kinds of rows have these fields:"
    )
    yield listed("Field", entries(Rows, "Fields"))
    for name, method in (members(Rows) | {"overall": overall.rows}).items():
        if name != "all":
            summary = re.sub(r"^(?:Yield|Return) (.)", lambda found: found[1].upper(), next(paragraphs(method)))
            yield from (f"### {name}", summary, listed("Field", entries(method, "Fields") or {"": ""}))


def option(entry: layout.Entry) -> str:
    return as_typed(meaning(entry.meaning)) + "".join(
        f" *{each[0].upper()}{prose(each[1:])}.*" for each in entry.remarks
    )


def as_typed(text: str) -> str:
    """Set the options in a help text as code."""
    return re.sub(r"(?<![\w`-])--[a-z][a-z-]*", lambda found: code(found[0]), text)


def function(name: str, source: Any, title: str | None = None) -> Blocks:
    """Describe a function. An argument needs an entry in `Args`, or a mention in backticks."""
    given = inspect.signature(source.__init__ if isinstance(source, type) else source).parameters
    parameters = [each for each in given.values() if each.name != "self"]
    bare = [each.replace(annotation=each.empty) for each in parameters]
    signature = re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(bare)).replace("'", '"'))
    wrapped = textwrap.wrap(name + signature, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
    yield from (f"### {title or name}", "\n".join(wrapped), *paragraphs(source))
    described = entries(source, "Args")
    known = set(re.findall(r"\w+", " ".join([*described, *(source.__doc__ or "").split("`")[1::2]])))
    described |= {each.name: "" for each in parameters if each.name not in known and each.kind != each.VAR_KEYWORD}
    if described:
        yield listed("Argument", described)
    for heading, text in parsed(source)[1].items():
        if heading != "Args":
            yield textwrap.indent(text, "    ") if heading == "Example" else f"**{heading}:** {prose(text)}"


def instance(name: str, kind: type, described: Mapping[str, str] | None = None) -> Blocks:
    """Describe the attributes and the methods of an object."""
    own = members(kind)
    described = dict(described or {}) | {key: each.__doc__ or "" for key, each in own.items() if is_property(each)}
    if described:
        yield listed("Attribute", described)
    for key, method in own.items():
        if not is_property(method) and key not in ("finish", "at"):  # Only the package calls these two.
            yield from function(f"{name}.{key}", method)


def python() -> Blocks:
    yield "# Python"
    yield "These are the public names of `actbench`, and of the objects that its functions return."
    functions = [name for name in actbench.__all__ if not isinstance(getattr(actbench, name), type)]
    others = tuple(name for name in functions if not any(name in own for own in TOPICS.values()))
    for heading, own in (TOPICS | {"Studies": TOPICS["Studies"] + others}).items():
        yield f"## {heading}"
        yield ", ".join(f"[{name}](#actbench{name})" for name in own)
        for name in own:
            yield from function(f"actbench.{name}", getattr(actbench, name))
        for kind in (Claims, Recipe) * (heading == "Activations"):
            yield from (
                f"### actbench.activations.{kind.__name__}",
                *paragraphs(kind),
                listed("Field", attributes(kind)),
            )
    yield from ("## Results", *paragraphs(Results))
    yield (
        "[Rows](commands.md#rows) describes the columns of the DataFrames. The result of `actbench.judge` has the same "
        "attributes, and the methods that need no trained model."
    )
    yield from instance("results", Results)
    yield from ("## SuiteResults", *paragraphs(SuiteResults))
    yield "`run` and `load` return it for a suite. It has the DataFrames, reports and figures of `Results`, and:"
    yield listed("Attribute", {name: getattr(SuiteResults, name).__doc__ for name in ("tasks", "path")})
    for kind in (Answer, Picture, Paired, Predictions):
        yield from (f"## {kind.__name__}", *paragraphs(kind))
        yield from instance(kind.__name__.lower(), kind, attributes(kind) if kind in (Paired, Predictions) else None)
    yield "## act"
    for block in parsed(Act)[0]:
        yield "\n".join(map(prose, re.split(r"\n(?=- )", block)))
    yield from (*function("act", Act.__call__, "act(channels)"), *instance("act", Act))
    yield from ("## Errors", "The first two are also in `actbench` itself.")
    kinds = [each for each in vars(errors).values() if isinstance(each, type) and issubclass(each, Exception)]
    described = {f"{kind.__module__}.{kind.__name__}": kind.__doc__ for kind in (*kinds, TasksFailed)}
    yield listed("Error", described)


def catalogue() -> Blocks:
    yield "# Catalogue"
    yield "These are the built-in names. `actbench list` prints them too, with those that your own files define."
    yield from ("## Activations", "In the formulas, `s` is the sigmoid and `Phi` the normal distribution function.")
    yield table(["Name", "Kind", "Formula", "Knobs", "Notes"], map(activation, ACTIVATIONS.builtin.values()))
    yield from ("### Spelling an arm", listed("Spelling", entries(resolve_arm, "Spellings")))
    yield listed("Keyword of any activation", entries(resolve_arm, "Keywords"))
    yield "## Models"
    yield "A family's sites are the places where `sites(...)` can put a function. Families also take these:"
    shared = entries(arguments, "Args")
    yield listed("Argument", {name: shared[name] for name in ("init", "base_width")})
    for name, family in sorted(MODELS.builtin.items()):
        *about, last = paragraphs(family.build)
        described = shared | entries(family.build, "Args")
        rows = [
            [code(key), type_of(each.annotation), value(each.default), meaning(described.get(key))]
            for key, each in family.parameters_under(DEFAULTS).items()
        ]
        yield from (f"### {name}", *about, last + f" Budget matching varies `{family.adjusts}`." * family.has_sites)
        yield table(["Argument", "Type", "Default", "Meaning"], rows)
    yield "## Initialisations"
    yield "`init` takes these. Weights are normal and biases zero unless a rule says otherwise."
    yield listed("Rule", RULES)
    yield from ("## Optimisers", "`train.optimizer` takes these. All read `train.weight_decay` and `train.clip`.")
    own = ((name, [code(f"train.{key}") for key in keys]) for name, keys in optimizers.BUILTIN.items())
    rows = [[code(name), meaning(optimizers.DESCRIPTIONS.get(name)), ", ".join(keys)] for name, keys in own]
    yield table(["Name", "Meaning", "Also reads"], rows)
    yield from ("## Metrics", table(["Name", "Better", "Default margin", "Meaning"], map(metric, metrics.METRICS)))
    yield "A task's first metric decides, unless `decision.metric` names another."
    rows = [
        [name, *(", ".join(map(code, own)) for own in (task.metrics, task.optional_metrics))]
        for name, task in TASKS.items()
    ]
    yield table(["Task", "Metrics", "`data.metrics` may add"], rows)
    yield "## Data sources"
    yield f"`data.source` takes these. Tables and text may be compressed as {', '.join(map(code, COMPRESSIONS))}."
    by_loader: dict[Any, list[str]] = {}
    for name, loader in sorted(all_sources().items(), key=lambda pair: pair[0].startswith(".")):
        by_loader.setdefault(loader, []).extend([name.replace(":", ":NAME")] * (not name.endswith((*COMPRESSIONS,))))
    yield table(["Source", "Meaning", "Tasks", "Its own `data` keys"], map(source, by_loader.items()))


def activation(definition: Any) -> list[str]:
    found, notes = describe(definition), prose(" ".join(parsed(definition.doc)[0][1:]))
    if recipe := definition.recipe.init:
        notes += f" It always gets `{recipe}` weights{' and alpha dropout' * definition.recipe.alpha_dropout}."
    formula = code(found["formula"]) if found["formula"] else MISSING
    return [code(found["name"]), found["kind"], formula, found["knobs"], notes.strip()]


def metric(name: str) -> list[str]:
    tasks = [task.name for task in TASKS.values() if name in (*task.metrics, *task.optional_metrics)]
    margins = {task: default_settings(DEFAULTS, {"metric": name, "task": task})["decision.margin"] for task in tasks}
    usual = margins[tasks[0]]
    margin = "; ".join([f"{usual}", *(f"{own} for `{task}`" for task, own in margins.items() if own != usual)])
    better = "higher" if metrics.METRICS[name].higher_is_better else "lower"
    return [code(name), better, margin, meaning(metrics.DESCRIPTIONS.get(name))]


def source(pair: tuple[Any, list[str]]) -> list[str]:
    loader, own = pair
    about = re.sub(r"^Load (.)", lambda found: found[1].upper(), next(paragraphs(loader.load)))
    return [", ".join(map(code, own)), about, ", ".join(loader.tasks), ", ".join(map(code, loader.keys))]


def pages() -> dict[Path, str]:
    """Return the text of each page."""
    note = "<!-- scripts/write_reference.py writes this page from the code. Do not edit it. -->"
    return {
        FOLDER / f"{page.__name__}.md": "\n\n".join([note, *page()]) + "\n"
        for page in (config, commands, python, catalogue)
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8", newline="\n")
