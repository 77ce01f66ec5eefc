"""Estimates a compiled program's time on a card, kernel by kernel, from its optimised HLO.

A kernel takes the longer of two times, plus its launch: that of its bytes at a share of the memory's bandwidth, and
that of its FLOPs at a share of the peak. Collectives run on a stream of their own, in the order that XLA scheduled, and
cost only the time for which the other kernels wait for them. No constant is fitted to a step of this package.

An elementwise kernel takes 2 microseconds to launch, and runs at 80% of the bandwidth or 65% of the peak. A product or
a convolution takes 5, the time of the smallest product in XLA's own timings, and fused attention reaches 35% of the
peak. A collective takes 20, plus a ring's traffic at 80% of the link's bandwidth, which is taken to be uncontended. A
loop of unknown length, such as a line search, counts as one trip.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from actbench.cards import Card
from actbench.forecast.hlo import Array, Computation, Instruction, Module, parse

Kind = Literal["matmul", "attention", "convolution", "elementwise", "collective", "other"]
"""An elementwise kernel is any that XLA writes itself, so reductions, copies, gathers and scatters are among them."""

BANDWIDTH_SHARE = 0.8
PEAK_SHARE = 0.65
ATTENTION_PEAK_SHARE = 0.35
LAUNCH_SECONDS = 2e-6
PRODUCT_LAUNCH_SECONDS = 5e-6
"""The fixed cost of a matrix product or a convolution. The smallest in XLA's table of timed products take this long."""
COLLECTIVE_LAUNCH_SECONDS = 2e-5

_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "add-dependency"}
_NO_KERNEL |= {"partition-id", "replica-id", "opt-barrier"}
_NO_ARITHMETIC = _NO_KERNEL | {"broadcast", "reshape", "transpose", "copy", "slice", "dynamic-slice", "concatenate"}
_INSTRUCTIONS = {
    **dict.fromkeys(("divide", "remainder", "sqrt", "rsqrt", "exponential"), 8),
    **dict.fromkeys(("tanh", "logistic", "erf", "log", "log-plus-one", "exponential-minus-one", "cbrt"), 20),
    **dict.fromkeys(("sine", "cosine", "tan", "atan2", "power"), 40),
}
"""Roughly how many of a card's instructions one value of these operations takes. Any other takes one."""
_RING_PASSES = {"all-reduce": 2, "all-gather": 1, "reduce-scatter": 1, "all-to-all": 1, "ragged-all-to-all": 1}
_RING_PASSES |= {"collective-permute": 1, "collective-broadcast": 1}
"""How many times a collective sends the other cards' shares of its whole array."""


@dataclass(frozen=True)
class Kernel:
    """One kernel of a program. Its figures are totals over its calls in one step, on one card.

    Attributes:
        name: The instruction's name in the HLO.
        kind: What it computes.
        calls: How many times a step launches it. One outside the loop of steps has a fraction.
        bytes: The bytes that it reads and writes, or for a collective those that it sends.
        flops: Its floating-point operations, or for an elementwise kernel its instructions.
        seconds: Its estimated time, or for a collective the time that no other kernel hides.
        results: The types and shapes of its results.
        source: The JAX operation that it came from, with the scopes around that.
    """

    name: str
    kind: Kind
    calls: float
    bytes: float
    flops: float
    seconds: float
    results: str
    source: str

    def times(self, count: float) -> "Kernel":
        totals = {name: getattr(self, name) * count for name in ("calls", "bytes", "flops", "seconds")}
        return replace(self, **totals)


def read_kernels(text: str, card: Card, steps: int = 1) -> list[Kernel]:
    """Return the kernels of one step, in the order in which they run.

    Args:
        text: The optimised HLO, from `jax.stages.Compiled.as_text`.
        card: The card that runs it.
        steps: The number of steps in one call of the program. An outermost loop whose length is an argument is taken
            to have that many trips, and any other loop of unknown length to have one.
    """
    module = parse(text)
    return [kernel.times(1 / steps) for kernel in _of_computation(module, module.entry, card, steps)]


def total_seconds(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def held_bytes(compiled: Any) -> int:
    """Return the memory on one card of a compiled program's arguments, results and temporaries, less their aliases."""
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
    return held - sizes.alias_size_in_bytes


def _of_computation(module: Module, name: str, card: Card, unknown_trips: int = 1) -> Iterator[Kernel]:
    now = links_free = 0.0
    in_flight: dict[Instruction, tuple[Kernel, float]] = {}
    for each in module.computations[name].instructions:
        opcode, found = each.opcode.removesuffix("-start"), []
        if opcode in _RING_PASSES:
            kernel = _collective(each, opcode, module.partitions, card)
            links_free = max(now, links_free) + kernel.seconds
            in_flight[each] = kernel, links_free
        if opcode.endswith("-done") or each.opcode in _RING_PASSES:
            if started := in_flight.pop(each if each in in_flight else each.operands[0], None):
                found = [replace(started[0], seconds=max(0.0, started[1] - now))]
        elif opcode == "while":
            trips = int(each.find(r'"known_trip_count": ?\{"n": ?"(\d+)"') or unknown_trips)
            found = [kernel.times(trips) for kernel in _of_computation(module, each.called("body")[0], card)]
        elif opcode == "conditional":
            branches = each.called("branch_computations", "true_computation", "false_computation")
            found = max((list(_of_computation(module, branch, card)) for branch in branches), key=total_seconds)
        elif opcode in ("call", "async"):
            found = list(_of_computation(module, each.called("to_apply", "calls")[0], card, unknown_trips))
        elif opcode not in _NO_KERNEL and opcode not in _RING_PASSES:
            found = [_computing(module, each, opcode, card)]
        now += total_seconds(found)
        yield from found


def _kernel(each: Instruction, kind: Kind, moved: float, flops: float, seconds: float) -> Kernel:
    results = " ".join(map(str, _without_workspace(each)))
    return Kernel(each.name, kind, 1, moved, flops, seconds, results, each.find(r'op_name="([^"]*)"'))


def _collective(each: Instruction, opcode: str, cards: int, card: Card) -> Kernel:
    whole = sum(operand.nbytes for operand in each.operands) * (cards if opcode == "all-gather" else 1)
    sent = whole * _RING_PASSES[opcode] * (cards - 1) / cards
    seconds = COLLECTIVE_LAUNCH_SECONDS + sent / (BANDWIDTH_SHARE * card.link_bandwidth)
    return _kernel(each, "collective", sent, 0, seconds)


def _computing(module: Module, each: Instruction, opcode: str, card: Card) -> Kernel:
    if opcode == "fusion":
        body = module.computations[each.called("calls")[0]]
    else:  # It is read as a fusion of itself alone.
        parameters = [replace(operand, opcode="parameter", operands=[]) for operand in each.operands]
        alone = replace(each, opcode=opcode, operands=parameters)
        body = Computation([*parameters, alone], alone)
    moved, instructions = _traffic(body)
    kind: Kind = "other" if opcode == "custom-call" else "elementwise"
    # An instruction fills the place of a fused multiply-add, which counts as two FLOPs of the peak.
    flops, rate = instructions, card.peak_flops("float32") / 2
    if products := [(inner, *found) for inner in body.instructions if (found := _product(inner))]:
        first, kind, _ = products[0]
        flops, rate = sum(count for _, _, count in products), card.peak_flops(_precision(first))
    rate *= ATTENTION_PEAK_SHARE if kind == "attention" else PEAK_SHARE
    launch = PRODUCT_LAUNCH_SECONDS if products else LAUNCH_SECONDS
    seconds = launch + max(moved / (BANDWIDTH_SHARE * card.bandwidth), flops / rate)
    return _kernel(each, kind, moved, flops, seconds)


def _traffic(body: Computation) -> tuple[float, float]:
    """Return the bytes that a kernel reads and writes, and its instructions.

    It follows the share of each array that is needed back from the results, so a slice or a gather reads only what it
    takes, and an update in place touches only what it changes.
    """
    needed: dict[Instruction, float] = defaultdict(float)
    moved = instructions = 0.0
    for result in body.root.operands if body.root.opcode == "tuple" else [body.root]:
        while result.opcode == "bitcast":
            result = result.operands[0]
        if result.opcode in ("dynamic-update-slice", "scatter"):
            is_scatter = result.opcode == "scatter"  # It adds to what is there, so it reads that too.
            update = result.operands[-1 if is_scatter else 1]
            moved += (1 + is_scatter) * result.nbytes * update.size / max(result.size, 1)
            needed.update(dict.fromkeys(result.operands[1:], 1.0))
        else:
            moved += sum(array.nbytes for array in _without_workspace(result))
            needed[result] = 1.0
    for each in reversed(body.instructions):
        share = min(1.0, needed[each])
        if each.opcode == "parameter":
            moved += share * each.nbytes
        elif each.opcode not in _NO_ARITHMETIC and each.opcode != "custom-call":
            values = each.operands[0].size if each.opcode == "reduce" else each.size
            instructions += share * values * _INSTRUCTIONS.get(each.opcode, 1)
        for index, operand in enumerate(each.operands):
            is_sliced = index == 0 and each.opcode in ("slice", "dynamic-slice", "gather")
            needed[operand] += share * (each.size / max(operand.size, 1) if is_sliced else 1)
    return moved, instructions


def _without_workspace(each: Instruction) -> list[Array]:
    """Return the results of an instruction, without the scratch memory that is the last result of a library's call."""
    has_workspace = each.opcode == "custom-call" and len(each.results) > 1 and each.results[-1].dtype in ("s8", "u8")
    return each.results[:-1] if has_workspace else each.results


def _product(each: Instruction) -> tuple[Kind, float] | None:
    """Return the kind and the FLOPs of a matrix product, a convolution or attention, and None for anything else."""
    target = each.find(r'custom_call_target="([^"]*)"') if each.opcode == "custom-call" else ""
    if each.opcode == "dot" or target.startswith("__cublas"):
        summed = each.numbers("lhs_contracting_dim(?:ension)?s")
        return "matmul", 2 * each.results[0].size * math.prod(each.operands[0].results[0].shape[i] for i in summed)
    if "__cudnn$fmha" in target:
        scores, width = math.prod(each.numbers('"dimensions')), each.operands[0].results[0].shape[-1]
        # The forward pass has two products of this size, and the backward pass five. A causal mask skips half of each.
        products = 5 if "Backward" in target else 2
        return "attention", 2 * products * scores * width / (2 if "CAUSAL" in each.attributes else 1)
    if each.opcode == "convolution" or target.startswith("__cudnn$conv"):
        first, second, result = each.operands[0].results[0], each.operands[1].results[0], each.results[0]
        by_target = {"__cudnn$convBackwardInput": (first, second), "__cudnn$convBackwardFilter": (second, result)}
        outputs, filters = by_target.get(target, (result, second))
        features = filters.shape[each.find(r"dim_labels=\w+_(\w+)->").index("o")]
        return "convolution", 2 * outputs.size * filters.size / features
    return None


def _precision(product: Instruction) -> str:
    if product.operands[0].results[0].dtype not in ("f32", "f64"):
        return "bfloat16"
    return "float32" if product.find(r'(?i)operand_precision"?[=:] ?[\[{]"?(highest)') else "tf32"
