"""Makes the `Translation` of a PyTorch module or function, or says why it has none.

The original is traced in training mode, in evaluation mode, and at another shape. All three must give one graph.
"""

import contextlib
import keyword
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from actbench.activations.declare import FLAGS
from actbench.records.translation import COTANGENT, MOST_NODES, MOST_PARAMETERS, Halves, Parameter, Translation
from actbench.translation.expressions import ZERO, Entry, Expressions, Untranslatable
from actbench.translation.interpreter import REDUCTIONS
from actbench.translation.lifting import Lifted, Lifter
from actbench.translation.original import RANDOM, Maker, Original, isolated
from actbench.translation.shapes import Shape, accepted_shape, free_widths, sizes_in
from actbench.translation.tracer import Tracer, on_all_paths
from actbench.translation.verification import Slot, verify

_USUAL_WIDTH = 256
"""The width that a constructor gets if it needs one and the user gives none."""
_FEWEST_DRAWS = 64
"""The channels that a random start needs, so that the one sample which all sites and seeds share is like any other."""
_SWAPPED: dict[Halves | None, Halves] = {"first": "second", "even": "odd"}
Key = tuple[str, int]
"""A tensor's name, and the number of one of its elements, or of one of its rows of an element for each channel."""


class Graph(NamedTuple):
    """What one trace computes, as indices among the forms. A leaf ("knob", *key) stands for a part of a tensor."""

    value: int
    of_inputs: tuple[int, ...]
    of_parameters: dict[Key, int]
    gate: Halves | None


def translate(maker: Maker) -> Translation:
    """Translate and verify the original. An exception of its own code is passed on."""
    with isolated():
        maker.arguments()  # It raises for an argument that the constructor lacks.
        if len(missing := maker.missing()) == 1:
            # A lone argument without a default is often the number of channels, which each site decides.
            with contextlib.suppress(Exception):
                found = _translate(maker.changed(missing[0], _USUAL_WIDTH))
                if any(parameter.per_channel for parameter in found.parameters.values()):
                    return found
        if missing:
            raise Untranslatable(f"needs {' and '.join(missing)}. Give {', '.join(f'{name}=...' for name in missing)}")
        return _translate(maker)


def _translate(maker: Maker) -> Translation:
    original, forms = maker.make(), Expressions()
    widths = free_widths(original)
    sizes = sorted(sizes_in(original) | {each for each in maker.arguments().values() if type(each) is int and each > 1})
    shape = accepted_shape(original, [widths[0], *sizes, *(2 * size for size in sizes)])
    is_sized = shape.input_width != widths[0]
    if is_sized:
        rebuilt = _rebuilt(maker, shape)
    else:
        rebuilt = [(original, shape), (original, shape.larger(widths[1] * shape.width // widths[0]))]
    (first, small), (second, large) = rebuilt or [(original, shape), (original, shape.larger(shape.width))]

    graph = _graph(first, small, forms, is_sized)
    differences = [
        ((first, small, True), RANDOM.format("computes something else in each call")),
        ((first, small, False), "differs between training and evaluation mode, and an activation has only one mode"),
        ((second, large, True), "depends on the shape of its input, which differs between sites and batches"),
    ]
    if any(_graph(each, at, forms, is_sized, mode) != graph for (each, at, mode), _ in differences[1:]):
        for (each, at, mode), cause in differences:
            if _graph(each, at, forms, is_sized, mode) != graph:
                raise Untranslatable(cause)
    if not rebuilt and _mixes(forms, [graph.value, *graph.of_inputs]):
        raise Untranslatable(
            f"mixes its {shape.width} channels, and cannot be built at another width. Name its class, with the number "
            "of channels as an argument"
        )

    shape = replace(shape, gate=graph.gate)
    drawn = _differing_tensors(original, maker.make(seed=1)) if maker.is_class else []
    slots = _slots(original, shape, is_sized)
    if not drawn:
        _check_starts(original, slots, first, _slots(first, replace(small, gate=graph.gate), is_sized))
    translation, knobs = _finished(maker.name, original, slots, forms, graph)
    _check_draws(drawn, slots)
    verify(translation, original, shape, knobs)
    return translation.model_copy(update={"has_random_start": bool(drawn)})


def _rebuilt(maker: Maker, shape: Shape) -> list[tuple[Original, Shape]]:
    """Build a module of a fixed width at two small ones, if an argument of its constructor sets that width."""
    for name, value in maker.arguments().items():
        if type(value) is int and value in (shape.width, shape.input_width):
            with contextlib.suppress(Exception):
                built = [(maker.changed(name, size).make(), size * shape.input_width // value) for size in (14, 22)]
                (first, small), (second, large) = ((each, accepted_shape(each, [width])) for each, width in built)
                return [(first, small), (second, large.larger(large.width))]
    return []


def _slots(original: Original, shape: Shape, is_sized: bool) -> dict[Key, Slot]:
    """Divide the learned tensors, and those with an axis of channels, into scalars and rows of channels."""
    slots: dict[Key, Slot] = {}
    for name, tensor in original.tensors.items():
        elements = np.arange(tensor.numel()).reshape(tensor.shape)
        axes = [at for at, size in enumerate(tensor.shape) if is_sized and size in (shape.width, shape.input_width)]
        if axes:
            rows = np.moveaxis(elements, axes[-1], -1).reshape(-1, tensor.shape[axes[-1]])
            parts = [row[part] for row in rows for part in (shape.parts() if len(row) > shape.width else [slice(None)])]
        else:
            parts = list(elements.reshape(-1, 1)) if name in original.learned else []
        slots |= {(name, number): Slot(name, part) for number, part in enumerate(parts)}
    if len(slots) > MOST_PARAMETERS:
        raise Untranslatable(
            f"has {len(slots):,} scalar or per-channel parameters, and the limit is {MOST_PARAMETERS}. "
            "A layer's weights belong to the model"
        )
    return slots


def _graph(original: Original, shape: Shape, forms: Expressions, is_sized: bool, training: bool = True) -> Graph:
    """Trace the original at one shape, forwards and backwards."""
    traced, named = Expressions(), {name for name, _ in _slots(original, shape, is_sized)}

    def run(tracer: Tracer) -> list[np.ndarray]:
        inputs = [(shape.sample(shape.input_width) + number).requires_grad_() for number in range(original.inputs)]
        cotangent = shape.sample(shape.width)
        with original.borrowed(training):
            for name, tensor in (*enumerate(inputs), (COTANGENT, cotangent)):
                tracer.name(tensor, "input", name)
            for name, tensor in original.tensors.items():
                tracer.protect(tensor, name)
                if name in named:
                    tracer.name(tensor, "knob", name)
            with original.unchanging():
                with tracer:
                    result = original(*inputs)
                value = tracer.expressions(result)
                with tracer:
                    gradients = original.gradients(result, inputs, cotangent)
            return [value, *map(tracer.expressions, gradients)]

    results, read = on_all_paths(traced, run)
    for name in sorted(read & {name for _, name, _ in traced.leaves(results[0].ravel().tolist(), "knob")}):
        raise Untranslatable(f"reads {name} as a Python number, which would not follow it as it is learned")
    if results[0].shape != shape.of(shape.width):
        raise Untranslatable(f"changes the shape, from {shape.of(shape.input_width)} to {results[0].shape}")

    def lifted(gate: Halves | None) -> Graph:
        at = replace(shape, gate=gate)
        return _lifted(original, at, _slots(original, at, is_sized), traced, results, forms)

    if not shape.gate:
        return lifted(None)
    try:
        graph = lifted("first")
    except Untranslatable as error:
        try:
            graph = lifted("even")
        except Untranslatable:
            raise error from None
    # The gate is the half that the output is not simply proportional to, which in PyTorch's own GLU is the second.
    in_g, in_u = (forms.is_linear(graph.value, forms.entry("input", name)) for name in "gu")
    return lifted(_SWAPPED[graph.gate]) if in_g and not in_u else graph


def _lifted(
    original: Original,
    shape: Shape,
    slots: Mapping[Key, Slot],
    traced: Expressions,
    results: list[np.ndarray],
    forms: Expressions,
) -> Graph:
    """Lift a trace's output and gradients, given in that order, and refuse gradients that forward mode cannot have."""
    count, names = math.prod(shape.examples), "gu" if shape.gate or original.inputs == 2 else "z"
    # Each input of the translation is some channels of one of the original's.
    sources = {
        name: (number % original.inputs, shape.parts()[number % len(shape.parts())])
        for number, name in enumerate(names)
    }
    places = [(frozenset([example]), channel) for example in range(count) for channel in range(shape.width)]

    leaves: dict[Entry, Lifted] = {}
    for name, (tensor, channels) in {**sources, COTANGENT: (COTANGENT, np.arange(shape.width))}.items():
        width = shape.width if name == COTANGENT else shape.input_width
        elements = shape.rows(np.arange(count * width).reshape(shape.of(width)))[:, channels].ravel().tolist()
        form = forms.entry("input", name)
        leaves |= {("input", tensor, each): Lifted(form, *place) for each, place in zip(elements, places, strict=True)}
    for key, slot in slots.items():
        for channel, element in enumerate(slot.elements.tolist()):
            place = channel if slot.per_channel else None
            leaves["knob", slot.tensor, element] = Lifted(forms.entry("knob", *key), channel=place)

    lifter = Lifter(traced, forms, leaves.__getitem__, shape.width)
    value = lifter.common_form("output", shape.rows(results[0]).ravel().tolist(), places)
    if not forms.leaves([value], "input"):
        raise Untranslatable("returns values that cannot be traced to its input, as when they pass through NumPy")
    of_inputs = [
        lifter.common_form("gradient", shape.rows(results[1 + tensor])[:, channels].ravel().tolist(), places)
        for tensor, channels in sources.values()
    ]
    gradients = dict(zip(original.learned, results[1 + original.inputs :], strict=True))
    of_parameters, used = {}, {leaf[1:] for leaf in forms.leaves([value, *of_inputs], "knob")}
    for key, slot in slots.items():
        if slot.tensor in gradients:
            everywhere = [
                (frozenset(range(count)), at if slot.per_channel else None) for at in range(len(slot.elements))
            ]
            form = lifter.common_form("gradient", gradients[slot.tensor].ravel()[slot.elements].tolist(), everywhere)
            if not slot.per_channel and not _mixes(forms, [value, *of_inputs]):
                # Each element then has a derivative of its own, and JAX does the summing.
                (form,) = forms.rewritten([form], lambda index, new: new[0] if forms[index][0] == "sum" else None)
            of_parameters[key] = form
    used |= {leaf[1:] for leaf in forms.leaves(of_parameters.values(), "knob")}
    of_parameters = {key: form for key, form in of_parameters.items() if key in used or form != ZERO}

    found = [value, *of_inputs, *of_parameters.values()]
    if not all(forms.is_linear(form, forms.entry("input", COTANGENT)) for form in found[1:]):
        raise Untranslatable(
            "has a backward pass that is not linear in the gradient that it receives, as when it clips that. Such a "
            "rule is no derivative, so forward mode and second derivatives could not follow it"
        )
    if _mixes(forms, found):
        by_value = _functions_of_width(forms, shape.width)
        found = forms.rewritten(found, lambda index, _: by_value.get(index))
    parameters = dict(zip(of_parameters, found[1 + len(names) :], strict=True))
    return Graph(found[0], tuple(found[1 : 1 + len(names)]), parameters, shape.gate)


def _mixes(forms: Expressions, results: list[int]) -> bool:
    return any(forms[index][0] in REDUCTIONS for index in forms.needed(results))


def _functions_of_width(forms: Expressions, size: int) -> dict[int, int]:
    """Return the constants that means and variances over this many channels have, each with its form for any width."""
    width, found = forms.entry("width"), {}
    for number, form in ((size, width), (size - 1, forms.apply("sub", width, forms.constant(1)))):
        found[forms.constant(number)] = form
        found |= {forms.constant(top / number): forms.apply("div", forms.constant(top), form) for top in (1, 2)}
    return found | {forms.constant(size**p): forms.apply("pow", width, forms.constant(p)) for p in (0.5, -0.5)}


def _differing_tensors(one: Original, other: Original) -> list[str]:
    pairs = zip(one.tensors.items(), other.tensors.values(), strict=True)
    return [name for (name, ours), theirs in pairs if not torch.equal(ours, theirs)]


def _check_draws(drawn: list[str], slots: Mapping[Key, Slot]) -> None:
    """Refuse a tensor that starts from so few random numbers that their luck would be part of every run's score."""
    for name in drawn:
        channels = len(slots[name, 0].elements) if (name, 0) in slots else 1
        if channels < _FEWEST_DRAWS:
            more = f"Build it with {_USUAL_WIDTH} channels" if channels > 1 else "Give it a fixed start"
            raise Untranslatable(
                f"draws {name} at random, and every site and seed would share the luck of that one draw. {more}, or "
                "choose a start by giving a built module to actbench.from_torch"
            )


def _check_starts(one: Original, slots: Mapping[Key, Slot], other: Original, others: Mapping[Key, Slot]) -> None:
    """Refuse a parameter whose common initial value is another at another width."""
    for key in sorted(slots.keys() & others.keys()):
        ours, theirs = set(slots[key].values(one).tolist()), set(others[key].values(other).tolist())
        if ours != theirs and 1 in (len(ours), len(theirs)):
            raise Untranslatable(f"starts {key[0]} at a value that depends on the width, which differs between sites")


def _finished(
    name: str, original: Original, slots: Mapping[Key, Slot], forms: Expressions, graph: Graph
) -> tuple[Translation, dict[str, Slot]]:
    """Give the graph's leaves their names and values. Returns the translation, and where each of its knobs lies."""
    results = [graph.value, *graph.of_inputs, *graph.of_parameters.values()]
    keys: list[Any] = [*graph.of_parameters, *(leaf[1:] for leaf in forms.leaves(results, "knob"))]
    parameters, knobs, replacements = {}, {}, {}
    for key in dict.fromkeys(keys):
        if key not in slots:
            raise Untranslatable(f"has a tensor, {key[0]}, whose axes other than the channels depend on the width")
        slot, values = slots[key], slots[key].values(original).tolist()
        if not all(map(math.isfinite, values)):
            raise Untranslatable(f"has a tensor, {key[0]}, that is not finite")
        is_even = len(set(values)) == 1
        form = forms.constant(values[0]) if is_even else forms.entry("profile", *values)
        if key in graph.of_parameters:
            # Channels that start apart keep their starts as constants, and learn their distances from those.
            wanted = "_".join([key[0], *[str(key[1])] * ((key[0], 1) in slots), *["shift"] * (not is_even)])
            knob = next(each for each in _spellings(wanted) if each not in knobs)
            parameters[knob] = Parameter(start=_shortest(values[0]) if is_even else 0, per_channel=slot.per_channel)
            form = forms.apply("add", ZERO if is_even else form, forms.entry("knob", knob))
            knobs[knob] = slot
        replacements[forms.entry("knob", *key)] = form
    nodes, (value, *gradients) = forms.listing(forms.rewritten(results, lambda index, _: replacements.get(index)))
    inputs: Any = ("g", "u") if len(graph.of_inputs) == 2 else ("z",)
    if len(nodes) > MOST_NODES:
        raise Untranslatable(f"takes {len(nodes):,} operations for each element, and the limit is {MOST_NODES:,}")
    if len(inputs) == 2 and any(node[0] in (*REDUCTIONS, "profile") for node in nodes):
        raise Untranslatable(
            "is a gated unit that mixes its channels, or starts them at different values. Import the function of the "
            "gate alone, inside gated(...)"
        )
    translation = Translation(
        name=name,
        inputs=inputs,
        nodes=nodes,
        value=value,
        gradients=dict(zip([*inputs, *parameters], gradients, strict=True)),
        parameters=parameters,
        gate=graph.gate,
    )
    return translation, knobs


def _spellings(wanted: str) -> Iterator[str]:
    """Yield the names that a knob could have, from the nearest to the parameter's own."""
    name = re.sub(r"^(?=\d)", "p", re.sub(r"\W", "_", wanted))
    while True:
        if name not in (*FLAGS, "name", "z", "g", "u", COTANGENT) and not keyword.iskeyword(name):
            yield name
        name += "_"


def _shortest(value: float) -> float:
    """Return the shortest decimal that is the same float32, such as 0.1 for 0.10000000149."""
    return float(str(np.float32(value)))
