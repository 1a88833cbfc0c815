"""FlashAttention's padding, rotary and private functions."""

import pytest
import torch

from expectations import assert_attends, ints, offsets, paged_rows, shuffled_pages
from harness import BF16, FP32, accuracy, oracle
from harness.values import rotary_tables
from heedful.compat import _flash_attn_private as private
from heedful.compat import bert_padding, rotary

MASK = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 1]])


def assert_rotated(out, x, tables, positions, interleaved=False):
    exact = oracle.rotate(x, *tables, torch.as_tensor(positions, device=x.device), interleaved)
    assert out.dtype == x.dtype
    assert not accuracy.misrounded(out, exact).any()


@pytest.mark.parametrize("mask", [MASK, MASK.bool()], ids=["int", "bool"])
def test_unpadding_and_padding(mask):
    x = torch.randn(3, 4, 2, 5, requires_grad=True)
    tokens, indices, starts, longest, lengths = bert_padding.unpad_input(x, mask)
    assert torch.equal(tokens, x[MASK.bool()])
    assert (indices.tolist(), starts.tolist(), longest) == ([1, 2, 8, 9, 11], [0, 2, 2, 5], 3)
    assert (lengths.tolist(), lengths.dtype, starts.dtype) == ([2, 0, 3], torch.int32, torch.int32)
    padded, kept = bert_padding.pad_input(tokens, indices, 3, 4), MASK[..., None, None].float().expand_as(x)
    assert torch.equal(padded, x * kept)
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], kept)


def test_unused_tokens_take_room_but_do_not_count():
    unused = torch.tensor([[0, 0, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0]])
    tokens, _, starts, _, lengths = bert_padding.unpad_input(torch.arange(12).view(3, 4), MASK, unused)
    assert (tokens.tolist(), starts.tolist(), lengths.tolist()) == ([1, 2, 3, 4, 8, 9, 11], [0, 3, 4, 7], [2, 0, 3])


def test_rows_that_hold_several_sequences():
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, _, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(
        torch.arange(8).view(2, 4), lengths
    )
    assert (tokens.tolist(), starts.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


def test_indexing_with_a_residual():
    x = torch.arange(6).view(3, 2)
    rows, residual = bert_padding.index_first_axis_residual(x, torch.tensor([2, 0]))
    assert (rows.tolist(), residual.tolist()) == ([[4, 5], [0, 1]], x.tolist())


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("starts", [0, 7, [3, 11]], ids=str)
def test_rotation_from_an_offset(backend, starts, interleaved):
    x, tables = backend.random().normal(2, 9, 3, 64, dtype=BF16), rotary_tables(20, 32, BF16, backend.device)
    positions = torch.tensor(starts).view(-1, 1) + torch.arange(9)
    starts = ints(backend, starts) if isinstance(starts, list) else starts
    out = rotary.apply_rotary_emb(x, *tables, interleaved, False, starts)
    assert_rotated(out, x, tables, positions, interleaved)
    assert rotary.apply_rotary_emb(x, *tables, interleaved, True, starts) is x
    assert torch.equal(x, out)


def test_each_varlen_sequence_has_its_own_positions_and_conjugate_turns_back(backend):
    x, (cos, sin) = backend.random().normal(5, 3, 64, dtype=BF16), rotary_tables(20, 64, FP32, backend.device)
    out = rotary.apply_rotary(x, cos, sin, ints(backend, [4, 9, 1]), offsets(backend, [2, 0, 3]), 3, conjugate=True)
    assert_rotated(out, x, (cos, -sin), [4, 5, 1, 2, 3])


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotation_in_plain_pytorch(interleaved):
    x, tables = torch.randn(2, 9, 3, 16, dtype=torch.float64), rotary_tables(9, 8, torch.float64, "cpu")
    exact = oracle.rotate(x, *tables, torch.arange(9), interleaved)
    torch.testing.assert_close(rotary.apply_rotary_emb_torch(x, *tables, interleaved), exact)


@pytest.mark.parametrize("layout", ["stacked", "grouped", "apart"])
def test_the_module_rotates_q_and_k_in_place(layout):
    module, qkv = rotary.RotaryEmbedding(16).to(BF16), torch.randn(2, 5, 3, 2, 32)
    expected = qkv.clone()
    for part in expected.unbind(2)[:2]:
        part.copy_(oracle.rotate(part, *rotary_tables(305, 16, FP32, "cpu"), torch.arange(300, 305), False))
    module(qkv.clone())  # The tables must then grow.
    if layout == "stacked":
        assert module(qkv, seqlen_offset=300) is qkv
    elif layout == "grouped":
        module(
            qkv.flatten(2, 3), seqlen_offset=torch.tensor([300, 300], dtype=torch.int32), max_seqlen=305, num_heads_q=2
        )
    else:
        module(qkv[:, :, 0], qkv[:, :, 1:], 300)
    # An angle of 300 has an error of 2^-16 in FP32.
    torch.testing.assert_close(qkv, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("starts", [3, torch.tensor([3, 5], dtype=torch.int32)], ids=["int", "tensor"])
def test_a_rotation_in_place_compiles(starts):
    qkv, tables = torch.randn(2, 5, 3, 2, 32), rotary_tables(10, 16, FP32, "cpu")
    expected = rotary.apply_rotary_emb_qkv_(qkv.clone(), *tables, seqlen_offsets=starts)
    torch.compile(rotary.apply_rotary_emb_qkv_, fullgraph=True, backend="aot_eager")(
        qkv, *tables, seqlen_offsets=starts
    )
    assert torch.equal(qkv, expected)


def test_xpos_damps_a_score_by_its_distance():
    qkv = torch.ones(1, 6, 3, 1, 2)
    q, k, _ = rotary.RotaryEmbedding(2, scale_base=4)(qkv)[0, :, :, 0].unbind(1)
    distance = torch.arange(6.0)[:, None] - torch.arange(6.0)
    torch.testing.assert_close(q @ k.T, 2 * distance.cos() * (0.4 / 1.4) ** (distance / 4))


@pytest.mark.parametrize("inplace", [False, True])
def test_a_rotation_has_no_silent_gradient(inplace):
    x = torch.randn(1, 4, 2, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="heedful"):
        rotary.apply_rotary_emb(x * 2, *rotary_tables(4, 16, FP32, "cpu"), inplace=inplace).sum().backward()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x, *tables: rotary.apply_rotary(x[0], *tables), "x"),
        (lambda x, *tables: rotary.apply_rotary(x, *tables, 1), "cos"),
        (lambda x, *tables: rotary.apply_rotary(x, *tables, -1), "cos"),
        (lambda x, *tables: rotary.apply_rotary(x, *tables, torch.zeros(3, dtype=torch.int32)), "seqlen_offsets"),
        (rotary.apply_rotary_emb_qkv_, "qkv"),
        (rotary.apply_rotary_emb_kv_, "kv"),
        (lambda x, *_: rotary.RotaryEmbedding(16, pos_idx_in_fp32=False), "pos_idx_in_fp32"),
        (lambda x, *_: rotary.RotaryEmbedding(16)(x, seqlen_offset=torch.zeros(2)), "max_seqlen"),
    ],
)
def test_a_bad_rotation_names_its_argument(call, name):
    with pytest.raises(ValueError, match=f"^{name}: "):
        call(torch.randn(2, 4, 3, 16), *rotary_tables(4, 16, FP32, "cpu"))


def test_the_extensions_forward(backend):
    q, k, v, given = backend.random().normal(4, 2, 20, 2, 64, dtype=backend.half)
    out, lse, _, _ = private.flash_attn_gpu.fwd(q, k, v, given, None, 0.0, 0.1, True, 9, -1, 2.0, False, None)
    assert out is given
    assert_attends(out, lse.mT, q, k, v, scale=0.1, causal=True, window=(9, None), softcap=2.0)


@pytest.mark.parametrize("paged", [False, True])
def test_the_extensions_varlen_forward_reads_only_the_used_keys(backend, paged):
    random, used = backend.random(), [19, 30]
    q, (k, v) = random.normal(7, 2, 64, dtype=backend.half), random.normal(2, 4, 16, 2, 64, dtype=backend.half)
    table = shuffled_pages(backend, 2, 2) if paged else torch.arange(4).view(2, 2)
    keys = (k, v) if paged else (k.flatten(0, 1), v.flatten(0, 1))
    places = offsets(backend, [3, 4]), offsets(backend, [32, 32]), ints(backend, used), None, table if paged else None
    rest = None, 4, 32, 0.0, 0.1, False, True, -1, -1, 0.0, False, None
    out, lse, _, _ = private.flash_attn_gpu.varlen_fwd(q, *keys, None, *places, *rest)
    assert_attends(out, lse.T, q.split([3, 4]), *(paged_rows(x, table, used) for x in (k, v)), scale=0.1, causal=True)


@pytest.mark.parametrize("option", [{"leftpad_k": torch.zeros(1)}, {"zero_tensors": True}, {"return_softmax": True}])
def test_what_the_private_functions_refuse(option):
    q, starts = torch.randn(4, 2, 16), torch.tensor([0, 4], dtype=torch.int32)
    with pytest.raises(ValueError, match=f"^{next(iter(option))}: "):
        private._flash_attn_varlen_forward(q, q, q, starts, starts, 4, 4, 0.0, 0.25, False, **option)


def test_the_backward_functions_say_what_to_do():
    with pytest.raises(RuntimeError, match="install the real one to train"):
        private._wrapped_flash_attn_backward()
