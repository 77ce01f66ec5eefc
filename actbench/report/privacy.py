"""What may leave the machine: an allowed set of fields, with stand-ins such as `<data>` for private text.

`FIELDS` has a rule for each field of each record and each setting. A field without one is left out, and fails a test
until it gets one. Equal texts get one stand-in and different texts get different ones, so arms stay apart and looks
still match their study.
"""

import ast
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from pydantic import BaseModel

from actbench.analysis.scores import Cell, ScoredArm, ScoreTable
from actbench.config import settings as sections
from actbench.config.fields import Table, checked_as
from actbench.records import Manifest, Study, looks, manifest, runs, spec, study, translation
from actbench.report.public_warnings import WITHHELD, public_warnings
from actbench.store import StudyFolder
from actbench.tasks.metrics import Columns

WORDS = frozenset(
    {"none", "batch", "layer", "rms", "flatten", "mean", "max", "true", "false"}
    | {"matched", "he", "lecun", "xavier", "critical", "siren", "uniform", "gpt2", "mup"}
)
"""The text arguments that actbench itself defines. Any other may be a path, a name or a key."""
SOURCES = (
    *("diabetes", "digits", "mnist1d"),
    *("bench_digits", "bench_letters", "bench_patches", "bench_photograph", "bench_speeches"),
)
_HUB_NAME = re.compile(r"\w[\w.-]*(?<!\.json)(/\w[\w.-]*(?<!\.json))?")
_FILES = ("data", "tokenizer", "plugin")
_PLAIN = (str, int, float, tuple, list, dict, type(None))
_DIGEST = re.compile(r"[0-9a-f]{16,64}")
_PATH = re.compile(r"""(?<![\w.)\]])(?:~|\.\.?|[A-Za-z]:|\w+:/)?[/\\][^\s'",)][^'",)]*""")


def _rules(keep: str = "", **rules: str) -> dict[str, str]:
    return {name: rule for rule, names in {"keep": keep, **rules}.items() for name in names.split()}


FIELDS: dict[type[BaseModel], dict[str, str]] = {
    sections.Settings: _rules(
        "seeds",
        spelling="models activations baselines init",
        plugin="plugins",
        variants="ablations ladder",
        inner="data budget train tune decision profile probes execution cluster track search searched",
    ),
    # The columns and the marks of missing values that a config names are needed to read the data again.
    sections.DataSettings: _rules(
        "task target head val_fraction test_fraction max_held_out split group time split_seed scale layout ignore keep "
        "counts date_order categorical max_categories missing drop_unlabelled delimiter decimal encoding vocab_size "
        "text_field padding pixel_mean pixel_std image_size",
        source="source",
        tokenizer="tokenizer",
        spelling="metrics",
        omit="tfds_dir",
    ),
    sections.TrainSettings: _rules(
        "steps epochs tokens_per_param batch_size accumulate remat learning_rate momentum beta1 beta2 schedule "
        "warmup_steps warmup_fraction decay_fraction final_rate_fraction weight_decay decay_all clip label_smoothing "
        "dtype precision shuffle augment eval_every eval_examples score_examples eval_share select checkpoint_seconds "
        "patience milestones",
        spelling="optimizer loss select_metric",
    ),
    sections.TuneSettings: _rules(
        "learning_rates seeds trials extend max_seeds from_rung_below revision", by_spelling="knobs", dotted="recipe"
    ),
    sections.DecisionSettings: _rules("margin alpha max_time_ratio max_memory_ratio settle_at", spelling="metric"),
    sections.BudgetSettings: _rules("match adjust tolerance multiple_of"),
    sections.ProfileSettings: _rules("enabled"),
    sections.ProbeSettings: _rules("enabled"),
    sections.ExecutionSettings: _rules("packing stack_size workers deterministic cpu_optimizations"),
    sections.ClusterSettings: _rules(
        omit="workers cpus gpus memory_gb runs_per_task retries address resources minutes partition sbatch"
    ),
    sections.TrackSettings: _rules(omit="to"),
    sections.SearchSettings: _rules(
        "runs strategies seed seeds rungs reduction finalists population tournament brood units unary binary"
    ),
    sections.Searched: _rules("proposed candidates runs steps seconds seeds"),
    Manifest: _rules("format is_rung own_optimizer given", inner="settings data arms imports", warnings="warnings"),
    manifest.DataSummary: _rules(
        "task n_train n_val n_test fingerprint test_fingerprint tokens split test_unit",
        source="source",
        spelling="metrics",
        by_spelling="own_metrics",
        inner="constant_val",
    ),
    manifest.Arm: _rules(
        "ablation rung model_index model_key activation_key cost_key baseline reference in_shape out_dim width "
        "layer_widths params flops mismatch params_mismatch flops_mismatch steps passes init notes given_name forward "
        "function seed_counts timing tokens_per_step active_params",
        spelling="model activation",
        inner="swap trials shape formula parts",
        clause="fault",
    ),
    manifest.Trial: _rules("key learning_rate knobs signature spare widens ends", dotted="recipe"),
    manifest.Part: _rules("site name", inner="shape formula"),
    manifest.Shape: _rules("z value slope"),
    manifest.Formula: _rules("text latex mathml name knobs gated inputs"),
    # A translation is public as a formula is, so that a published study can be trained again.
    translation.Translation: _rules(
        "name inputs nodes value gradients gate has_random_start settings",
        spelling="spelling",
        inner="parameters",
        omit="files",
    ),
    translation.Parameter: _rules("start per_channel"),
    spec.RunSpec: _rules(
        "revision init data learning_rate treatments sources behaviour tracer",
        identity="model activation",
        identities="plugins metrics",
        written_arguments="model_arguments",
        training="train",
    ),
    looks.Look: _rules(
        "test_fingerprint margin alpha time number assumed until_found",
        spelling="metric",
        dotted="config",
        inner="arms constant elsewhere",
    ),
    looks.TestedArm: _rules(
        "stage ablation rung model_key activation_key baseline reference runs grid stops", spelling="model activation"
    ),
    looks.OtherLook: _rules("time same_question", study_name="folder"),
    runs.RunRecord: _rules(
        "id status seed learning_rate signature initial_loss final_loss selected_step diverged_step max_grad_norm "
        "initial_knobs spikes outputs_digest stopped_step",
        inner="environment val initial_val curves probes",
        withhold="error",
    ),
    runs.TestRecord: _rules("diverged", inner="scores"),
    runs.Scores: _rules("n", by_spelling="metrics"),
    runs.Curves: _rules("step train_loss knobs", by_spelling="val"),
    runs.Environment: _rules(
        "device backend dtype precision deterministic packing devices stack_size threads versions"
    ),
    runs.Probes: _rules(inner="initial final deployment peaks shapes"),
    runs.UsedShape: _rules("part lowest highest value slope"),
    runs.SiteProbe: _rules("site dead saturated sparse mean variance second_moment grad_norm lowest highest"),
    runs.Deployment: _rules("n unseen_sites loss int8_loss fp8_loss", inner="sites thresholded"),
    runs.Thresholded: _rules("level sparsity loss"),
    runs.Peaks: _rules("step largest"),
    runs.SiteOutputs: _rules("site sparsity largest kurtosis loads"),
    study.Profile: _rules("memory_method", inner="environment costs"),
    study.Forecast: _rules("on device devices memory_limit_bytes", inner="arms"),
    study.ArmForecast: _rules(
        "packing devices stack_size packs_at_once memory_bytes fits step_seconds communication_seconds compared_seconds"
    ),
    study.Cost: _rules(
        "step_seconds step_seconds_low step_seconds_high compile_seconds inference_seconds peak_bytes allocator_bytes "
        "timed_stack_size timed_devices examples_per_second tokens_per_second matrix_rate_share rounds untimed"
    ),
}
"""The rule of each field: `keep`, `omit`, or the method of `Redactor` that gives its public value.

Keep a field only if it holds numbers, digests, actbench's own words, or names from code that a report has to show.
"""
_SETTINGS = {
    kind.prefix + name: rule
    for kind, rules in FIELDS.items()
    if issubclass(kind, sections.Section)
    for name, rule in rules.items()
}


class Redactor:
    """Makes the public form of records. Records that belong together must go through the same one.

    Attributes:
        stand_ins: The stand-in of each private text so far, by its kind and then by the text.
    """

    def __init__(self, keep_names: bool = False) -> None:
        """With `keep_names`, a file keeps its name without its folders, and an argument stays unless it has a slash."""
        self.stand_ins: dict[str, dict[str, str]] = {}
        self._keep_names = keep_names
        self._roots: Sequence[Path] = ()
        self._labels: set[str | None] = set()
        self._spellings: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def study(self, found: Study) -> Study:
        """Return the study as others may see it. It gives the same figures and findings."""
        self._roots = StudyFolder(found.folder).roots() if found.folder else [Path.cwd()]
        self._labels |= {arm.given_name for arm in found.manifest.arms}
        self._labels |= {part.name for arm in found.manifest.arms for part in arm.parts}
        self.inner(found.manifest.settings)  # Stand-ins are numbered in the order of the config.
        self._names = self._names_in(found.manifest)

        def examples(fingerprint: str, run_id: str) -> Columns | None:
            columns = found.manifest.metric_definition.needed(found.test_examples(fingerprint, run_id))
            return columns and {self._column(name): values for name, values in columns.items()}

        return Study(
            manifest=self.inner(found.manifest),
            looks=self.inner(found.looks),
            runs=self.inner(found.runs),
            profile=self.inner(found.profile),
            forecast=self.inner(found.forecast),
            tests=self.inner(found.tests),
            test_examples=examples,
            damaged=found.damaged,
            missing_looks=found.missing_looks,
            unknown_looks=found.unknown_looks,
        )

    def table(self, found: ScoreTable) -> ScoreTable:
        """Return a user's table of scores as others may see it. Its names stay, apart from any path in them."""

        def label(text: Any) -> Any:
            self._names[text or ""] = text and _PATH.sub(lambda path: self._stand_in("private", path[0]), text)
            return self._names[text or ""]

        def named(arm: ScoredArm) -> ScoredArm:
            names = {name: label(getattr(arm, name)) for name in ("name", "activation", "model", "written_model")}
            return dataclasses.replace(arm, group_key=arm.group_key._replace(rung=label(arm.rung)), **names)

        def public(cell: Cell) -> Cell:
            own = {seed: rows[id(row)] for seed, row in cell.rows.items()}
            lacks = frozenset(map(label, cell.lacks_seeds_of))
            choice = cell.choice and cell.choice.renamed(label)
            return dataclasses.replace(cell, arm=named(cell.arm), rows=own, lacks_seeds_of=lacks, choice=choice)

        rows = {id(row): dataclasses.replace(row, arm=named(row.arm)) for row in found.rows}
        return ScoreTable(
            source=self._file("data", found.source),
            rules=found.rules,
            metrics=found.metrics,
            splits=found.splits,
            constant=found.constant,
            is_complete=found.is_complete,
            seed_names=_each(label, found.seed_names),
            rows=tuple(rows.values()),
            groups=tuple(group.mapped(public) for group in found.groups),
            warnings=self.warnings(found.warnings),
        )

    def inner(self, value: Any) -> Any:
        """Return a record with only its allowed fields, or the same for each record of a tuple or a dictionary."""
        if not isinstance(value, BaseModel):
            return _each(self.inner, value) if isinstance(value, tuple | Mapping) else None
        kind = type(value)
        rules = {name: rule for name, rule in FIELDS[kind].items() if rule != "omit" and name in kind.model_fields}
        allowed = {name: self._apply(rule, getattr(value, name)) for name, rule in rules.items()}
        if isinstance(value, sections.Section):
            return kind.model_validate({}).model_copy(update=allowed)
        return kind.model_construct(**allowed)

    def _apply(self, rule: str, value: Any) -> Any:
        return value if rule == "keep" or value is None else getattr(self, rule)(value)

    # Names with arguments

    def spelling(self, text: Any) -> Any:
        """Return a name with its arguments, or each of several, with stand-ins for the arguments that are text."""
        if not isinstance(text, str):
            return _each(self.spelling, text) if isinstance(text, tuple | list) else text
        if text not in self._spellings:
            try:
                tree = ast.parse(text.strip(), mode="eval").body
                before, after = ast.unparse(tree), ast.unparse(self._call(tree))
                has_comment = text.count("#") > before.count("#")
                self._spellings[text] = after if after != before or has_comment else text
            except (SyntaxError, ValueError):
                self._spellings[text] = self._stand_in("private", text)
        return self._spellings[text]

    def by_spelling(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {self.spelling(name): value for name, value in values.items()}

    def _call(self, node: ast.expr) -> ast.expr:
        """Redact `name(...)`, or a list of such. A formula, an arm's label and the names of knobs are public."""
        match node:
            case ast.Name() | ast.Call(func=ast.Name(id="formula")):
                return node
            case ast.Constant(value=str() as text):
                return ast.Constant(self.spelling(text))
            case ast.Tuple(elts=items) | ast.List(elts=items):
                node.elts = [self._call(item) for item in items]
            case ast.Call(func=ast.Name(id="sites" | "layers")):
                node.args = list(map(self._call, node.args))
                for keyword in node.keywords:
                    is_function = keyword.arg != "name" and getattr(keyword.value, "value", "") is not None
                    keyword.value = self._call(keyword.value) if is_function else self._argument(keyword.value, "name")
            case ast.Call(func=ast.Name(id=name)):
                first = {"gated": self._call, "torch": self._original}.get(name, self._argument)
                node.args = [*map(first, node.args[:1]), *map(self._argument, node.args[1:])]
                for keyword in node.keywords:
                    keyword.value = self._argument(keyword.value, keyword.arg)
            case _:
                raise ValueError
        return node

    def _original(self, node: ast.expr) -> ast.expr:
        """Redact the "mine.py:QELU" of `torch(...)`. The name in the file is public, and so is a module of PyTorch."""
        place, _, name = str(getattr(node, "value", "")).rpartition(":")
        if not (place and re.fullmatch(r"[\w.]+", name)):
            return self._argument(node)
        is_public = re.fullmatch(r"torch(\.\w+)*(?<!\.py)|<plugin \d+>", place)
        return node if is_public else ast.Constant(f"{self._file('plugin', place)}:{name}")

    def _argument(self, node: ast.expr, keyword: str | None = None) -> ast.expr:
        match node:
            case ast.Name(id=text) | ast.Constant(value=str() as text):
                return node if (public := self._value(text, keyword)) == text else ast.Constant(public)
            case ast.Constant(value=int() | float() | None) | ast.UnaryOp(operand=ast.Constant(value=int() | float())):
                return node
            case ast.Tuple(elts=items) | ast.List(elts=items):
                node.elts = [self._argument(item, keyword) for item in items]
                return node
            case ast.Dict(keys=keys, values=values):
                return ast.Dict([key and self._argument(key) for key in keys], list(map(self._argument, values)))
        return self._call(node) if isinstance(node, ast.Call) else ast.Constant(self._value(ast.unparse(node)))

    def _value(self, value: Any, keyword: str | None = None) -> Any:
        """Return the value of an argument, with a stand-in for each text in it that is not known to be public."""
        if isinstance(value, Mapping):
            return {self._value(key): self._value(inner) for key, inner in value.items()}
        if not isinstance(value, str):
            return _each(lambda item: self._value(item, keyword), value) if isinstance(value, tuple | list) else value
        is_public = {
            "learn": value.isidentifier(),
            "name": value in self._labels or f"gated({value})" in self._labels,
            "pretrained": keyword == "pretrained" and self._is_on_hub(value),
        }.get(keyword or "")
        is_wanted = self._keep_names and not re.search(r"[/\\<]", value)
        return value if is_public or is_wanted or value in WORDS else self._stand_in("private", value)

    def _is_on_hub(self, name: str) -> bool:
        return bool(_HUB_NAME.fullmatch(name)) and not any((root / name).exists() for root in self._roots)

    # Files

    def source(self, text: str) -> str:
        if text in SOURCES or re.fullmatch(r"tfds:[\w./:+-]+", text):
            return text
        return self.spelling(text) if re.fullmatch(r"\w+ *\(.*\)", text, re.DOTALL) else self._file("data", text)

    def tokenizer(self, text: str) -> str:
        if text == "bytes" or re.fullmatch(r"bpe *(\(.*\))?", text, re.DOTALL):
            return self.spelling(text)
        return text if self._is_on_hub(text) else self._file("tokenizer", text)

    def plugin(self, paths: Sequence[str]) -> tuple[str, ...]:
        return tuple(self._file("plugin", path) for path in paths)

    def study_name(self, name: str) -> str:
        return self._stand_in("study", name)

    def _file(self, kind: str, path: str) -> str:
        known, name = self.stand_ins.setdefault(kind, {}), PurePath(path).name
        if self._keep_names and name and name not in known.values():
            known.setdefault(path, name)
        return self._stand_in(kind, path)

    def _stand_in(self, kind: str, text: str) -> str:
        known = self.stand_ins.setdefault(kind, {})
        is_alone = kind in ("data", "tokenizer") and not known
        return known.setdefault(text, f"<{kind}>" if is_alone else f"<{kind} {len(known) + 1}>")

    # Settings by their dotted keys

    def dotted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings of a look, a recipe, a rung or an ablation. The last two may nest their keys."""
        found = {}
        for key, value in values.items():
            section, _, name = key.partition(".")
            rule = "keep" if key == looks.TRAINING_DATA else _SETTINGS.get(key, "omit")
            if name and section in ("ablations", "ladder"):
                found[key] = self.dotted(value)
            elif name and section in ("models", "model"):
                found[key] = self._value(value, name)
            elif isinstance(value, Mapping) and (rule == "inner" or key in ("models", "model")):
                found[key] = self._within(key, value)
            elif rule == "dotted" and isinstance(value, str):  # It is a dictionary as `--set` writes it.
                found[key] = self.dotted(checked_as(Table[Any], value))
            elif rule != "omit":
                found[key] = self._apply(rule, value)
        return found

    def variants(self, named: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        return _each(self.dotted, named)

    def training(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return self._within("train", values)

    def _within(self, section: str, values: Mapping[str, Any]) -> dict[str, Any]:
        found = self.dotted({f"{section}.{key}": value for key, value in values.items()})
        return {key.partition(".")[2]: value for key, value in found.items()}

    # The parts of a run's spec

    def identity(self, parts: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """Return the identity of a model, an activation or a plugin."""

        def public(key: str, value: Any) -> Any:
            if key == "parts":
                return _each(self.identity, value)
            if key in ("arguments", "options"):
                return self.written_arguments(value) if key == "arguments" else _each(self._value, value)
            return value if key in ("name", "version", "knobs", "learn") else self._value(value)

        return None if parts is None else {key: public(key, value) for key, value in parts.items()}

    def identities(self, named: Mapping[str, Any]) -> dict[str, Any]:
        return self.by_spelling(_each(self.identity, named))

    def written_arguments(self, arguments: Mapping[str, str]) -> dict[str, str]:
        """Return arguments that are written as in Python. Pretrained weights are there as their digest."""

        def public(name: str, text: str) -> str:
            try:
                value = ast.literal_eval(text)
            except (SyntaxError, ValueError):
                return repr(self._stand_in("private", text))
            if name == "pretrained" and _DIGEST.fullmatch(str(value)):
                return text
            return repr(self._value(value if isinstance(value, _PLAIN) else text, name))

        return {name: public(name, text) for name, text in arguments.items()}

    # Prose

    def withhold(self, text: str) -> str:
        return WITHHELD

    def warnings(self, warnings: Iterable[str]) -> tuple[str, ...]:
        return public_warnings(warnings, self._names)

    def clause(self, text: str) -> str:
        """Return a clause of actbench's own, which may name a file or an arm of the config."""
        private = {name: public for name, public in self._names.items() if name != public}
        either = "|".join(map(re.escape, sorted(private, key=len, reverse=True)))
        return re.sub(rf"(?<!\w)(?:{either})(?!\w)", lambda name: private[name[0]], text) if private else text

    def _names_in(self, found: Manifest) -> dict[str, str]:
        """Return each name that a sentence about the study may use, with its public spelling."""
        settings = found.settings
        spelled = [text for arm in found.arms for text in (arm.model, arm.activation)] + [settings.train.loss or ""]
        labels = [*settings.ablations, *settings.ladder, *self._labels, (settings.train.loss or "").partition("(")[0]]
        return {
            **{label: label for label in labels if label},
            **{text: self.spelling(text) for text in spelled if text},
            **{text: public for kind in _FILES for text, public in self.stand_ins.get(kind, {}).items()},
            settings.data.source: self.source(settings.data.source),
        }

    def _column(self, name: str) -> str:
        """Return the name of a column of per-example scores. That of a user's metric holds the metric's spelling."""
        prefix, dot, metric = name.partition(".")
        return f"{prefix}.{self.spelling(metric)}" if dot else name


def legend(redactor: Redactor) -> str:
    """Tell the user what each stand-in stands for. This is for the terminal, and never for a file."""
    pairs = [(public, text) for known in redactor.stand_ins.values() for text, public in known.items()]
    lines = [f"  {public} stands for {text!r}\n" for public, text in pairs if public != text]
    return "".join(["In these files:\n", *lines]) if lines else ""


def _each(change: Callable[[Any], Any], items: Any) -> Any:
    """Apply a change to each item of a list or a tuple, or to each value of a dictionary."""
    if isinstance(items, Mapping):
        return {key: change(value) for key, value in items.items()}
    return type(items)(map(change, items))
