"""The reader of optimised HLO, on small modules whose bytes, FLOPs and times are worked out by hand."""

import dataclasses

import pytest

from actbench.cards import CARDS
from actbench.forecast.kernels import read_kernels, total_seconds

CARD = dataclasses.replace(CARDS["h100"], bandwidth=1.25e12, link_bandwidth=1.25e11, bfloat16_flops=1e15 / 0.65)
"""At the reader's shares it moves 1e12 bytes a second, sends 1e11, and multiplies at 1e15 FLOPs a second."""


def read(entry, *others, steps=1, partitions=1):
    """Each of `others` is a computation's name and its lines. The last line of a computation is its root."""

    def computation(header, lines):
        *first, last = (line.strip() for line in lines.strip().splitlines())
        return "\n".join([f"{header} () -> f32[] {{", *(f"  {line}" for line in first), f"  ROOT {last}", "}"])

    parts = [computation(f"%{name}", lines) for name, lines in others] + [computation("ENTRY %main", entry)]
    text = "\n\n".join([f"HloModule m, is_scheduled=true, num_partitions={partitions}", *parts])
    return {kernel.name: kernel for kernel in read_kernels(text, CARD, steps)}


def fused(body):
    entry = "%a = f32[] parameter(0)\n%k = f32[] fusion(%a), kind=kLoop, calls=%body"
    return read(entry, ("body", body))["k"]


def test_an_elementwise_kernel_reads_each_operand_once_and_writes_its_results():
    kernel = fused("""
        %x = bf16[1000,1000]{1,0} parameter(0)
        %b = f32[1000]{0} parameter(1)
        %wide = f32[1000,1000]{1,0} broadcast(%b), dimensions={1}
        %y = f32[1000,1000]{1,0} convert(%x)
        %sum = f32[1000,1000]{1,0} add(%y, %wide)
        %sign = pred[1000,1000]{1,0} compare(%y, %sum), direction=GT
        %both = (f32[1000,1000]{1,0}, pred[1000,1000]{1,0}) tuple(%sum, %sign)
    """)
    assert (kernel.kind, kernel.bytes, kernel.flops) == ("elementwise", 2e6 + 4e3 + 4e6 + 1e6, 3e6)
    assert kernel.seconds == pytest.approx(2e-6 + 7.004e-6)


def test_a_function_of_many_instructions_is_bound_by_them_and_not_by_its_bytes():
    sines = "\n".join(f"%x{i + 1} = f32[1000000]{{0}} sine(%x{i})" for i in range(20))
    kernel = fused(f"%x0 = f32[1000000]{{0}} parameter(0)\n{sines}")
    instructions_per_second = 132 * 128 * 1.98e9
    assert kernel.seconds == pytest.approx(2e-6 + 20 * 40e6 / (0.65 * instructions_per_second))


@pytest.mark.parametrize(
    ("line", "touched"),
    [
        ("f32[10,100]{1,0} dynamic-slice(%whole, %i, %i), dynamic_slice_sizes={10,100}", 4000 + 4000 + 4),
        ("f32[10,100]{1,0} gather(%whole, %rows), slice_sizes={1,100}", 4000 + 4000 + 40),
        ("f32[5000,100]{1,0} dynamic-update-slice(%whole, %part, %i, %i)", 4000 + 4000 + 4),
        ("f32[5000,100]{1,0} scatter(%whole, %rows, %part), to_apply=%add", 4000 + 2 * 4000 + 40),
    ],
)
def test_slices_and_updates_in_place_count_only_what_they_touch(line, touched):
    arrays = {"whole": "f32[5000,100]{1,0}", "part": "f32[10,100]{1,0}", "rows": "s32[10]{0}", "i": "s32[]"}
    parameters = "\n".join(f"%{name} = {kind} parameter({i})" for i, (name, kind) in enumerate(arrays.items()))
    assert fused(f"{parameters}\n%result = {line}").bytes == pytest.approx(touched)


@pytest.mark.parametrize(
    ("dtype", "precision", "rate"),
    [("bf16", "DEFAULT", 1e15), ("f32", "DEFAULT", 0.5e15), ("f32", "HIGHEST", 0.65 * 2 * 132 * 128 * 1.98e9)],
)
def test_a_product_takes_its_flops_at_the_rate_of_its_precision(dtype, precision, rate):
    config = f'{{"lhs_contracting_dimensions":["0"],"precision_config":{{"operand_precision":["{precision}"]}}}}'
    call = f'custom-call(%a, %b), custom_call_target="__cublas$lt$matmul", backend_config={config}'
    kernel = read(f"""
        %a = {dtype}[30000,10000]{{1,0}} parameter(0)
        %b = {dtype}[30000,20000]{{1,0}} parameter(1)
        %k = ({dtype}[10000,20000]{{1,0}}, s8[33554432]{{0}}) {call}
    """)["k"]
    assert (kernel.kind, kernel.flops) == ("matmul", 1.2e13)
    assert kernel.bytes == 1.1e9 * (2 if dtype == "bf16" else 4), "The workspace is not traffic."
    assert kernel.seconds == pytest.approx(5e-6 + 1.2e13 / rate)


def test_loops_count_by_their_trips_and_a_conditional_by_its_dearest_branch():
    def copying(name, size):
        return f"%x = f32[{size}]{{0}} parameter(0)\n%{name} = f32[{size}]{{0}} copy(%x)"

    step = """
        %x = f32[] parameter(0)
        %w = f32[] while(%x), condition=%c, body=%layer, backend_config={"known_trip_count":{"n":"3"}}
        %u = f32[] while(%x), condition=%c, body=%open
        %if = f32[] conditional(%x, %x, %x), branch_computations={%cheap, %dear}
    """
    bodies = [(name, copying(name, size)) for name, size in (("layer", 10), ("open", 10), ("cheap", 1), ("dear", 99))]
    entry = copying("once", 10) + "\n%w = f32[] while(%x), condition=%c, body=%step"
    kernels = read(entry, *bodies, ("step", step), steps=50)
    calls = {name: kernel.calls for name, kernel in kernels.items()}
    assert calls == pytest.approx({"once": 1 / 50, "layer": 3, "open": 1, "dear": 1})
    assert kernels["layer"].bytes == pytest.approx(3 * 80)


@pytest.mark.parametrize(("opcode", "sent"), [("all-reduce", 7e6), ("all-gather", 28e6), ("reduce-scatter", 3.5e6)])
@pytest.mark.parametrize("beside", [0, 1_000_000, 100_000_000])
def test_a_collective_costs_the_time_that_no_kernel_hides(opcode, sent, beside):
    kernels = read(
        f"""
        %x = f32[1000000]{{0}} parameter(0)
        %y = f32[{beside}]{{0}} parameter(1)
        %start = f32[] {opcode}-start(%x), channel_id=1
        %work = f32[{beside}]{{0}} copy(%y)
        %done = f32[] {opcode}-done(%start)
        """,
        partitions=8,
    )
    assert (kernels["start"].kind, kernels["start"].bytes) == ("collective", sent)
    assert total_seconds(kernels.values()) == pytest.approx(max(2e-5 + sent / 1e11, 2e-6 + 8 * beside / 1e12))


def test_other_text_is_refused_and_not_read_as_a_free_program():
    with pytest.raises(ValueError, match="HLO"):
        read_kernels("module @jit_f {\n}", CARD)
