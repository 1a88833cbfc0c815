"""The sparse options and records through the custom ops and torch.compile."""

import pytest
import torch

import heedful
import heedful.integrations.torch
from compiling import assert_compiles, assert_refused_in_one_graph
from harness import FP32, V3_2, V4, BlockMaskCase, Case, ExtraCacheCase, ListsCase, MlaCase, RangesCase

ATTENTION = Case([(3, 130)] * 2, heads=4, kv_heads=2, dim=64)
MLA = MlaCase([(2, 40)] * 2, heads=4)
APPENDING = MLA.but(appended=[2, 2])
EXTRA = ExtraCacheCase(ListsCase(9, counts=True))
CASES = {
    "key_ranges": ATTENTION.but(key_ranges=RangesCase()),
    "block_mask": ATTENTION.but(block_mask=BlockMaskCase(axes="bh")),
    "full_squares": ATTENTION.but(block_mask=BlockMaskCase(128, axes="h", patterns=None)),
    "key_lists": ATTENTION.but(key_lists=ListsCase(5, 4, head_axis="h", counts=True), appended=[1, 1]),
    "slots": MLA.but(key_lists=ListsCase(20, slots=True), causal=False, extra_cache=EXTRA),
    "no_rope": MLA.but(dim=0, window=(9, 0), sink_logits=FP32, extra_cache=EXTRA),
    "no_rope_append": APPENDING.but(dim=0),
    V3_2: APPENDING.but(cache_format=V3_2, key_lists=ListsCase(20)),
    V4: APPENDING.but(dim=0, cache_format=V4, extra_cache=EXTRA),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_format = pytest.mark.parametrize("case", [CASES[V3_2], CASES[V4]], ids=[V3_2, V4])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def own_copy(value):
    """Without NaN, which is unequal to itself, and in memory that no other argument shares."""
    if isinstance(value, tuple):
        parts = map(own_copy, value)
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if not torch.is_tensor(value):
        return value
    return value.nan_to_num() if value.is_floating_point() else value.clone()


def op_and_arguments(call):
    """An op has one argument for each field of a tuple."""
    options = {name: own_copy(value) for name, value in call.options.items()}
    appended = options.pop("append", ())
    for name, value in list(options.items()):
        if isinstance(value, tuple):
            fields = getattr(options.pop(name), "_fields", ("left", "right"))
            options |= {f"{name}_{field}": part for field, part in zip(fields, value, strict=True)}
    op = getattr(torch.ops.heedful, call.attend.__name__ + ("_append" if appended else ""))
    return op.default, own_copy(call.tensors) + appended, options


@each_case
def test_it_compiles_to_the_right_result(backend, case):
    def step(*tensors, **options):
        return attend(*tensors, **options, return_lse=True)

    call = backend.prepare(case)
    attend = call.attend
    results = torch.compile(step, fullgraph=True, backend="aot_eager")(*call.tensors, **call.options)
    for target, result in zip((call.out, call.lse), results, strict=True):
        target.copy_(result)
    call.verify()


@each_case
def test_opcheck(backend, case):
    assert set(torch.library.opcheck(*op_and_arguments(backend.prepare(case))).values()) == {"SUCCESS"}


@each_format
def test_append_records_compiles(backend, case):
    def append(records, latent, rope, slots):
        heedful.append_records(records, latent, rope, slots=slots, cache_format=case.cache_format, backend=backend.name)

    call = backend.prepare(case)
    compiled = torch.compile(append, fullgraph=True, backend="aot_eager")
    compiled(call.tensors[2], *call.options["append"], call.appended_slots())
    call.verify_append()


@each_format
def test_opcheck_of_append_records(backend, case):
    call = backend.prepare(case)
    operands = own_copy((call.tensors[2], *call.options["append"]))
    options = {"slots": call.appended_slots(), "cache_format": case.cache_format, "backend": backend.name}
    assert set(torch.library.opcheck(torch.ops.heedful.append_records.default, operands, options).values()) == {
        "SUCCESS"
    }


def test_an_indexer_and_its_attention_compile_once_for_all_lengths(backend):
    def attend(q, k, scores):
        lists = heedful.KeyLists(scores.topk(8).indices, counts=7)
        return heedful.attention(q, k, k, key_lists=lists, first_key=2, causal=True)

    def draw(length):
        random = backend.random()
        return *random.normal(2, 3, length, 2, 64, dtype=backend.half), random.normal(3, length, length)

    compiled = assert_compiles(attend, *(tensor.clone() for tensor in draw(33)), dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        longer = [tensor.clone() for tensor in draw(70)]
        assert torch.equal(compiled(*longer), attend(*longer))


@pytest.mark.parametrize("name", ["block_mask", "key_lists"])
def test_a_bare_tensor_is_refused_in_one_graph(name):
    def attend(x):
        return heedful.attention(x, x, x, **{name: x})

    assert_refused_in_one_graph(attend, torch.ones(1, 9, 2, 16), message=f"{name}: got Tensor")
