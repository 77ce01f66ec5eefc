"""Shows that every element of a traced output is the same function of its own inputs, and returns that function.

Each traced expression is split into a form, which says what is computed, and a place: the examples and the channel that
it belongs to. An operation on two different places mixes examples or channels, and is refused unless it is a reduction
over all channels of one example, or the sum of a parameter's gradient.

A parameter becomes a learned knob, and a vector of coefficients becomes `a_0`, `a_1` and so on. A parameter for each
channel follows the site's width: channels that start at different values keep those starts, stretched to the width,
plus a learned `a_shift`, and a random start for 64 channels or more is drawn once for all sites and seeds. In an output
with half the channels, g is the first half or the even channels, unless the output is proportional to those alone.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from actbench.translation.expressions import CHOSEN, Entry, Expressions, Untranslatable
from actbench.translation.interpreter import REDUCTIONS

BATCH = "depends on the batch: one example's {} uses the other examples, or other pixels or tokens"
CHANNELS = (
    "mixes channels in its {}, other than as a gate does or by a sum, mean, amax or amin over all of them, so it has "
    "no meaning at another width"
)
POSITION = (
    "computes its {} differently at each position, as a layer with weights does, or code that leaves PyTorch for NumPy"
)
_MASKS = "combines in its {} the elements that two different masks select. Index all of them with the same mask"
_PAIRWISE = {"sum": "add", "amax": "maximum", "amin": "minimum", "any": "logical_or", "all": "logical_and"}
Place = tuple[frozenset[int], int | None]


class Lifted(NamedTuple):
    """An expression without its position.

    Attributes:
        form: Its index among the forms.
        examples: The examples that it uses. If there are several, it is the sum of the form over them.
        channel: The channel that it belongs to, or None if it is the same for all.
    """

    form: int
    examples: frozenset[int] = frozenset()
    channel: int | None = None


class Lifter:
    """Lifts the expressions of one trace. `leaf` lifts an input or a parameter, and `width` counts the channels."""

    def __init__(self, traced: Expressions, forms: Expressions, leaf: Callable[[Entry], Lifted], width: int) -> None:
        self._traced, self._forms, self._leaf, self._width = traced, forms, leaf, width
        self._lifted: dict[int, Lifted] = {}

    def common_form(self, subject: str, indices: Sequence[int], places: Sequence[Place]) -> int:
        """Return the one form of several expressions, each of which may use only the place that is given for it.

        `subject` is what a refusal calls them.
        """
        try:
            for index in self._traced.needed(indices):
                if index not in self._lifted:
                    self._lifted[index] = self._lift(index)
            found = [self._lifted[index] for index in indices]
            for each, (examples, channel) in zip(found, places, strict=True):
                if each.examples and each.examples != examples:
                    raise Untranslatable(BATCH)
                if each.channel not in (None, channel):
                    raise Untranslatable(CHANNELS)
            if len({each.form for each in found}) > 1:
                raise Untranslatable(POSITION)
        except Untranslatable as error:
            raise Untranslatable(str(error).format(subject)) from None
        return found[0].form

    def _lift(self, index: int) -> Lifted:
        operator, operands = self._traced[index][0], [self._lifted[each] for each in self._traced.operands(index)]
        if operator == "const":
            return Lifted(self._forms.entry(*self._traced[index]))
        if operator == CHOSEN:
            raise Untranslatable(_MASKS)
        if not operands:
            return self._leaf(self._traced[index])
        return self._reduced(operator, operands) if operator in _PAIRWISE else self._applied(operator, *operands)

    def _applied(self, operator: str, *operands: Lifted) -> Lifted:
        examples = [each.examples for each in operands if each.examples]
        channels = {each.channel for each in operands} - {None}
        # Sums over examples may be added. Their product would hold terms of two examples.
        is_additive = operator in ("add", "sub") or (operator == "where" and not operands[0].examples)
        if len(set(examples)) > 1 or (len(examples) > 1 and len(examples[0]) > 1 and not is_additive):
            raise Untranslatable(BATCH)
        if len(channels) > 1:
            raise Untranslatable(CHANNELS)
        form = self._forms.apply(operator, *(each.form for each in operands))
        return Lifted(form, examples[0] if examples else frozenset(), channels.pop() if channels else None)

    def _reduced(self, operator: str, operands: Sequence[Lifted]) -> Lifted:
        combined = functools.partial(functools.reduce, functools.partial(self._applied, _PAIRWISE[operator]))
        by_place: dict[Place, list[Lifted]] = {}
        for each in operands:
            by_place.setdefault((each.examples, each.channel), []).append(each)
        groups = {examples for examples, _ in by_place} - {frozenset()}
        channels = {channel for _, channel in by_place} - {None}
        if len(groups) <= 1 and len(channels) <= 1:
            return combined(operands)
        forms = {combined(each).form for each in by_place.values()}
        is_regular = len(forms) == 1 and len(by_place) == max(1, len(groups)) * max(1, len(channels))
        if len(groups) > 1 and not (operator == "sum" and is_regular):
            raise Untranslatable(BATCH)
        examples = frozenset().union(*groups)
        if len(channels) <= 1:
            return Lifted(forms.pop(), examples, channels.pop() if channels else None)
        if not (is_regular and len(channels) == self._width and operator in REDUCTIONS):
            raise Untranslatable(CHANNELS)
        return Lifted(self._forms.entry(operator, forms.pop()), examples)
