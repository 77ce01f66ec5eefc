"""This module makes PyTorch modules, or their source, from an activation's spelling and from a trained run's sites."""

import hashlib
import importlib
import linecache
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from actbench.activations import Activation, Definition, Knob
from actbench.activations.assignment import NORM
from actbench.analysis.cells import StageRun, finished
from actbench.analysis.state import stage_runs
from actbench.errors import InputError, brief, unknown
from actbench.models import Network, Weights
from actbench.models.network import shown_path
from actbench.models.structure import path_names
from actbench.records import Study
from actbench.resolve import resolve
from actbench.runtime import fixed_settings
from actbench.specs import parse_spec
from actbench.store import StudyFolder
from actbench.study.trained import restore_network, run_with_weights
from actbench.torch_export.printing import attribute_names, module_source

if TYPE_CHECKING:
    import torch

_MOST_CHANNELS = 2**20
_MOST_LISTED = 8


def to_torch(activation: str, channels: int | None = None) -> "torch.nn.Module":
    """Return an activation as a PyTorch module. `actbench to-torch` prints the same module's source.

    Args:
        activation: The activation as a config spells it, such as "xielu" or 'formula("z * tanh(exp(z))")'.
        channels: The size of the input's last axis. Only knobs for each channel need it, and code that depends on it.

    Returns:
        A module that is called with z of shape (..., channels), or with both projections if it is a gated unit. Its
            parameters are the knobs that a study would learn, at their initial values.

    Raises:
        InputError: The text is no activation, or the activation cannot be written in PyTorch.
    """
    found = resolve(activation)
    if found.per_channel and channels is None:
        raise InputError(f"{activation} has knobs for each channel. Give their number: channels=N.")
    return built(source_of(found, channels))


@fixed_settings()
def source_of(activation: Activation, channels: int | None = None) -> str:
    """Return the source of an untrained activation's module."""
    if channels is not None and not (type(channels) is int and 1 <= channels <= _MOST_CHANNELS):
        raise InputError(f"channels must be a whole number from 1 to {_MOST_CHANNELS:,}, not {channels!r}")
    return module_source(activation, channels)


def built(source: str) -> "torch.nn.Module":
    """Run a module's source, and return an instance. Tracebacks and `inspect.getsource` show that source."""
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise InputError(
            f"a PyTorch module needs the `torch` extra ({brief(error)}). Give scripts/actbench ACTBENCH_EXTRAS=torch, "
            "or run: pip install torch. `actbench to-torch` prints the module's source without it."
        ) from None
    name = f"actbench_activation_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    if name not in sys.modules:
        module = types.ModuleType(name)
        module.__file__ = file = f"{name}.py"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name].Activation()


@dataclass(frozen=True)
class TrainedSite:
    """One place in a trained model at which an activation is applied."""

    activation: Activation
    channels: int | None
    learned: Mapping[str, np.ndarray]
    """The unconstrained numbers of its learned knobs."""

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """The state of the activation's PyTorch module."""
        return {attribute: self.learned[name] for name, attribute in attribute_names(self.activation).items()}


def trained_sites(network: Network, weights: Weights) -> dict[str, TrainedSite]:
    """Return a model's sites by the paths of their knobs. Those of a stack of layers are numbered: `up[0]`."""
    named, sites = network.untied(weights), {}
    arrays = {tuple(path_names(path)): np.asarray(array) for path, array in named.items()}
    for path, site in network.structure.placed.items():
        activation, learned = site.activation, {name: arrays[*path, "knobs", name] for name in site.activation.learned}
        if site.kind == NORM:
            activation = _with_gain_and_bias(activation)
            learned |= zip(
                activation.learned[-2:], (arrays[*path[:-1], name] for name in ("scale", "bias")), strict=True
            )
        stacks = (a.shape[: a.ndim - len(activation.knob_shape(knob, 1))] for knob, a in learned.items())
        for index in np.ndindex(next(stacks, ())):
            name = (shown_path(path) or "site") + "".join(f"[{i}]" for i in index)
            own = {knob: np.asarray(array[index]) for knob, array in learned.items()}
            sites[name] = TrainedSite(activation, site.channels, own)
    return sites


def _with_gain_and_bias(activation: Activation) -> Activation:
    """Return a function at the norm site as the whole layer, whose gain and bias are its last two learned knobs."""
    inner = activation.definition
    weight, bias = (f"outer_{name}" if name in activation.keywords else name for name in ("weight", "bias"))

    def function(z: jax.Array, **keywords: Any) -> jax.Array:
        gain, shift = keywords.pop(weight), keywords.pop(bias)
        return gain * inner.function(z, **keywords) + shift

    definition = Definition(
        f"{inner.name}_norm",
        function,
        {**inner.knobs, weight: Knob(1.0), bias: Knob(0.0)},
        inner.options,
        inner.kind,
        doc=f"{weight} * f(z) + {bias}, with f(z) = {inner.formula or inner.name}",
        revision=repr(activation.identity),
        scalars=tuple(name for name in inner.knobs if not activation.knob_shape(name, 1)),
    )
    knobs, learned = {**activation.knobs, weight: 1.0, bias: 0.0}, (*activation.learned, weight, bias)
    return Activation(definition, knobs, False, learned, True, activation.options, activation.name)


def _sites_of_run(folder: StudyFolder, study: Study, run_id: str) -> dict[str, TrainedSite]:
    if not (sites := trained_sites(*restore_network(folder, study, run_id))):
        raise InputError(f"the model of run {run_id} has no activation")
    return sites


@fixed_settings()
def modules_of_run(folder: StudyFolder, study: Study, run_id: str) -> "dict[str, torch.nn.Module]":
    """Return a module for each site of a run, with the parameters that the run learned there."""
    modules, sources = {}, {}
    for name, site in _sites_of_run(folder, study, run_id).items():
        if (key := (repr(site.activation.identity), site.channels)) not in sources:
            sources[key] = module_source(site.activation, site.channels)
        modules[name] = module = built(sources[key])
        tensor = importlib.import_module("torch").tensor
        module.load_state_dict({attribute: tensor(array) for attribute, array in site.parameters.items()})
    return modules


@fixed_settings()
def source_of_run(
    folder: StudyFolder, activation: str, run_id: str | None = None, site: str | None = None
) -> tuple[str, str]:
    """Return the source of a study's activation as it was trained, and a note on which run and site that is.

    Args:
        folder: The study.
        activation: The arm, as the config spells or names it.
        run_id: One of the arm's runs. The default is the first seed of its last stage, in the first model's last rung.
        site: The site's name. The default is the first.
    """
    study = folder.read()
    runs = _reported_runs(study, activation)
    run = run_with_weights(folder, study, run_id) if run_id else runs[0]
    if run.id not in [own.id for own in runs]:
        raise InputError(f"run {run.id} is of {run.arm.name}, not of {activation}")
    run = next(own for own in runs if own.id == run.id)
    sites = _sites_of_run(folder, study, run.id)
    if (site := site or next(iter(sites))) not in sites:
        raise unknown("site", site, sites)
    found = sites[site]
    origin = f"run {run.id} (the {run.stage} stage, seed {run.seed})"
    if found.learned:
        origin = f"The parameters are those learned at the site {site} of {origin}."
    else:
        at = f"at the site {site} " * any(each.activation != found.activation for each in sites.values())
        origin = f"It is the activation {at}of {origin}, which learns no parameters."
    note = [f"{run.arm.label}: {origin}"]
    if others := [
        name for name in sites if name != site and (found.learned or sites[name].activation != found.activation)
    ]:
        note.append(f"--site chooses another site: {_listed(others)}")
    if others := [*dict.fromkeys(own.id for own in runs if own.id != run.id)]:
        note.append(f"--run chooses another run: {_listed(others)}")
    return module_source(found.activation, found.channels, found.learned, origin), "\n".join(note)


def _reported_runs(study: Study, activation: str) -> list[StageRun]:
    """Return an arm's runs that have weights, with the default first. No score has a say in that order."""
    arms = [arm for arm in study.manifest.arms if not arm.reference]
    own = [arm for arm in arms if activation in (arm.activation, arm.name)]
    if not (own := own or [arm for arm in arms if parse_spec(arm.activation) == parse_spec(activation)]):
        names = ", ".join(dict.fromkeys(arm.name for arm in arms))
        raise InputError(f"the study has no activation {activation!r}. It has: {names}.")
    rungs = [*dict.fromkeys(arm.rung for arm in own)]

    def preference(run: StageRun) -> tuple[Any, ...]:
        arm, seed = run.arm, study.manifest.settings.seeds.index(run.seed)
        return arm.ablation is not None, arm.model_index, -rungs.index(arm.rung), run.stage != "tuned", seed

    reported = (run for run in stage_runs(study) if run.stage != "tune" and any(run.arm is arm for arm in own))
    if not (runs := [run for run in reported if (record := finished(study, run.id)) and record.status == "done"]):
        raise InputError(f"no run of {activation} has finished with weights. `actbench status` shows the study's runs.")
    return sorted(runs, key=preference)


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + f" and {more:,} more" * (more > 0)
