"""Estimates what each candidate of the standard suite would cost on a GPU.

The suite's own models are so small that a card would spend its time launching kernels. So the estimate is for a Llama
of a size at which memory traffic and matrix products count, which is compiled and never run.
"""

from dataclasses import replace

from actbench.config import default_config, load_config
from actbench.errors import ActbenchError
from actbench.forecast.arms import Costing
from actbench.records.study import ArmForecast
from actbench.report import numbers
from actbench.runtime import fixed_settings, on_cpu
from actbench.standard.candidates import Candidates, public_name
from actbench.study.plan import make_plan
from actbench.study.progress import Progress
from actbench.target import Target, compiler_versions

CARD, REFERENCE = "h100", "swiglu"
MODEL = "llama(width=1024, depth=4, heads=16, context=1024)"
SETTINGS = {"data.vocab_size": 8192, "train.batch_size": 16, "train.dtype": "bfloat16", "execution.packing": "solo"}


def estimate(candidates: Candidates, progress: Progress) -> str | None:
    """Return a paragraph with each candidate's step time and memory over SwiGLU's. It is None without the compiler."""
    try:
        compiler_versions()
    except ActbenchError:
        return None
    progress.stage("estimating the cost on a GPU")
    try:
        _, reference = _cost(candidates, REFERENCE)
    except ActbenchError as error:
        progress.warn(f"The cost on a GPU is not estimated: {error}")
        return None
    sentences = [
        f"Estimated for one H100 by compiling, and not measured: a training step of {MODEL} on "
        f"{SETTINGS['train.batch_size']} sequences in bfloat16 takes {numbers.seconds(reference.step_seconds)} and "
        f"{numbers.size(reference.memory_bytes)} with {REFERENCE}."
    ]
    for text in (text for text in candidates.spellings if text != REFERENCE):
        try:
            name, found = _cost(candidates, text)
        except ActbenchError as error:
            progress.warn(f"The cost of {text} on a GPU is not estimated: {error}")
            sentences.append(f"There is no estimate for {public_name(text)}.")
            continue
        time, memory = found.step_seconds / reference.step_seconds, found.memory_bytes / reference.memory_bytes
        sentences.append(f"With {name} it takes {time:.2f} times as long, and {memory:.2f} times the memory.")
    return " ".join(sentences)


def _cost(candidates: Candidates, spelling: str) -> tuple[str, ArmForecast]:
    """Return an activation's public name and its cost, at the number of parameters that the model is written with."""
    config = default_config()
    config.update_from_flattened_dict({**SETTINGS, "tune.learning_rates": []})
    config.models, config.activations, config.plugins = [MODEL], [spelling], list(candidates.plugins)
    loaded, target = replace(load_config(config), imports=candidates.imports.used), Target.of(CARD)
    with on_cpu(), fixed_settings():
        (arm,) = Costing(make_plan(loaded, target=target, needs_data=False)).arms([0])
    return arm.subject.arm.given_name or public_name(spelling), arm.forecast
