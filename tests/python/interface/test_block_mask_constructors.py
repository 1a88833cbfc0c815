"""BlockMask's constructors, against the dense masks that they stand for and against FlexAttention."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex

import heedful
import heedful.integrations.torch
from heedful import BlockMask, _squares

LEN_Q, LEN_K = 300, 450
ROWS, COLUMNS = 3, 4
DOCUMENTS = torch.arange(LEN_K) // torch.tensor([[170], [100]])


def expanded(mask):
    """The dense mask, by the definition in docs/semantics.md."""
    size, indices = mask.block_size, np.asarray(mask.indices)
    dense = np.zeros((*indices.shape[:3], size, -(-mask.len_k // size), size), bool)
    for row in np.ndindex(indices.shape[:3]):
        columns = indices[row][: int(mask.counts[row])]
        assert (np.diff(columns, prepend=-1) > 0).all()
        for place, column in enumerate(columns):
            pattern = -1 if mask.patterns is None else int(mask.pattern_indices[row][place])
            words = np.full((size, size // 32), -1) if pattern == -1 else np.asarray(mask.patterns[pattern])
            dense[row][:, column] = (words[:, :, None] >> np.arange(32) & 1).reshape(size, size)
    by_token = dense.reshape(*indices.shape[:2], indices.shape[2] * size, dense.shape[4] * size)
    return by_token[..., : mask.len_q, : mask.len_k]


def by_token(squares, size=128):
    return np.asarray(squares).repeat(size, -2).repeat(size, -1)[..., :LEN_Q, :LEN_K]


def mixed_mask(*leading):
    """It has hidden, full and partial squares of either size."""
    random = np.random.default_rng(0)
    share = by_token(random.choice([0, 0.5, 1], (*leading, ROWS, COLUMNS)))
    return random.random(share.shape) < share


def operands(backend):
    generator = torch.Generator().manual_seed(0)
    shapes = [(2, length, 2, 64) for length in (LEN_Q, LEN_K, LEN_K)]
    return [torch.randn(shape, generator=generator).to(backend.device, torch.float16) for shape in shapes]


def assert_attends_as(out, expected):
    assert (out.cpu().float() - expected).norm() <= 6e-4 * expected.norm()


def assert_attends_under(out, qkv, visible):
    q, k, v = (x.cpu().float().transpose(1, 2) for x in qkv)
    scores = (q @ k.mT / 8).masked_fill(~torch.as_tensor(visible), -torch.inf)
    assert_attends_as(out, (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("block_size", [64, 128])
@pytest.mark.parametrize("leading", [(), (2,), (2, 1), (2, 3)])
def test_from_dense_keeps_the_mask(monkeypatch, convert, block_size, leading):
    monkeypatch.setattr(_squares, "SLAB_ELEMENTS", 2 * 128 * 512)
    dense = mixed_mask(*leading)
    mask = BlockMask.from_dense(convert(dense), block_size)
    assert type(mask.indices) is type(mask.patterns) is type(convert(dense))
    np.testing.assert_array_equal(expanded(mask), np.array(dense, ndmin=4), strict=True)


@pytest.mark.parametrize("block_size", [64, 128])
def test_a_call_takes_a_mask_from_dense(backend, block_size):
    dense, qkv = torch.from_numpy(mixed_mask(2, 2)), operands(backend)
    mask = BlockMask.from_dense(dense.to(backend.device), block_size)
    assert_attends_under(heedful.attention(*qkv, block_mask=mask), qkv, dense)


def test_expanded_axes_stay_broadcast():
    dense = mixed_mask(2, 1)
    for mask in (np.broadcast_to(dense, (2, 5, LEN_Q, LEN_K)), torch.from_numpy(dense).expand(2, 5, -1, -1)):
        np.testing.assert_array_equal(expanded(BlockMask.from_dense(mask)), dense, strict=True)


def test_equal_patterns_are_stored_once_and_whole_squares_need_none():
    causal = BlockMask.from_dense(np.tri(1024, dtype=bool)[None].repeat(2, 0))
    assert (len(causal.patterns), causal.counts[0, 1].tolist()) == (1, [1, 2, 3, 4, 5, 6, 7, 8])
    with_edges = BlockMask.from_dense(by_token(np.eye(ROWS, COLUMNS, 1, bool)))
    assert (with_edges.patterns, with_edges.indices.tolist()) == (None, [[[[1], [2], [3]]]])


@pytest.mark.parametrize("shape", [(0, 200), (200, 0), (200, 200)])
def test_a_mask_may_be_empty_or_hide_everything(shape):
    assert expanded(BlockMask.from_dense(torch.zeros(shape, dtype=torch.bool))).shape == (1, 1, *shape)
    assert not BlockMask.from_dense(np.zeros(shape, bool)).counts.any()


def test_from_dense_makes_no_large_temporary(monkeypatch):
    monkeypatch.setattr(_squares, "SLAB_ELEMENTS", 2**18)
    dense = np.tri(4096, dtype=bool)
    tracemalloc.start()
    BlockMask.from_dense(dense)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < dense.nbytes / 8


def causal(b, h, q, k):
    return k <= q + LEN_K - LEN_Q


def same_document(b, h, q, k):
    return DOCUMENTS.to(q.device)[b, q] == DOCUMENTS.to(q.device)[b, k]


def window_by_head(b, h, q, k):
    return (q - k).abs() < 200 + 30 * h


def flex_mask(mask_mod, batch=None, heads=None, block_size=128, device="cpu"):
    return flex.create_block_mask(mask_mod, batch, heads, LEN_Q, LEN_K, device, block_size)


@pytest.mark.parametrize("block_size", [64, 128, 256, (128, 64), (192, 384)])
@pytest.mark.parametrize(
    ("mask_mod", "batch", "heads"),
    [
        (flex.noop_mask, 1, 1),
        (flex.or_masks(flex.and_masks(causal)), 1, 1),
        (same_document, 2, 1),
        (flex.and_masks(same_document, window_by_head), 2, 3),
    ],
)
def test_from_flex_keeps_the_mask(monkeypatch, mask_mod, batch, heads, block_size):
    monkeypatch.setattr(_squares, "SLAB_ELEMENTS", 5 * 128**2)
    mask = BlockMask.from_flex(flex_mask(mask_mod, batch, heads, block_size), heads=3)
    dense = flex.create_mask(mask_mod, batch, heads, LEN_Q, LEN_K, "cpu").numpy()
    np.testing.assert_array_equal(expanded(mask), dense, strict=True)
    assert mask.block_size == (128 if block_size in (128, 256) else 64)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_a_call_agrees_with_flex_attention(backend):
    mask_mod, qkv = flex.and_masks(causal, same_document, window_by_head), operands(backend)
    mask = BlockMask.from_flex(flex_mask(mask_mod, 2, 2, device=backend.device))
    expected = flex.flex_attention(*(x.cpu().float().transpose(1, 2) for x in qkv), None, flex_mask(mask_mod, 2, 2))
    assert_attends_as(heedful.attention(*qkv, block_mask=mask), expected.transpose(1, 2))


def hand_made(partial, full=None, mask_mod=causal):
    """One list of each sort for every row of blocks."""
    lists = [(torch.full((1, 1, ROWS), len(x)), torch.tensor(x).expand(1, 1, ROWS, -1)) for x in (partial, full) if x]
    arrays = [array for pair in lists for array in pair] + [None] * (8 - 2 * len(lists))
    return flex.BlockMask((LEN_Q, LEN_K), *arrays, (128, 128), mask_mod)


@pytest.mark.parametrize(
    ("mask_mod", "name"),
    [
        (same_document, "batch"),
        (flex.and_masks(causal, window_by_head), "heads"),
        (lambda b, h, q, k: k % 2 == b, "batch"),
        (lambda b, h, q, k: torch.where(q < k, other=h, input=q) > 0, "heads"),
    ],
)
def test_a_mask_mod_that_reads_a_broadcast_axis_needs_its_size(mask_mod, name):
    lists = hand_made([2, 0], [3], mask_mod)
    with pytest.raises(ValueError, match=f"^{name}: mask_mod reads that index"):
        BlockMask.from_flex(lists)
    dense = flex.create_mask(mask_mod, *((2, 1) if name == "batch" else (1, 2)), LEN_Q, LEN_K, "cpu").numpy()
    column = np.arange(LEN_K) // 128
    expected = (dense & (column % 2 == 0)) | (column == 3)
    np.testing.assert_array_equal(expanded(BlockMask.from_flex(lists, **{name: 2})), expected, strict=True)


def test_200k_tokens_need_no_dense_mask():
    blocks = torch.arange(1600, dtype=torch.int32)
    ones = torch.ones(1, 1, len(blocks), dtype=torch.int32)
    lists = ones, blocks.view(1, 1, -1, 1), (blocks > 0).int().view(1, 1, -1), 0 * ones[..., None]
    mask = BlockMask.from_flex(
        flex.BlockMask((204_800,) * 2, *lists, *[None] * 4, (128, 128), lambda b, h, q, k: k <= q)
    )
    assert (mask.indices[0, 0, -1].tolist(), mask.pattern_indices[0, 0, -1].tolist()) == ([0, 1599], [-1, 0])
    assert len(mask.patterns) == 1


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("has_counts", [False, True])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3)])
def test_from_indices_sorts_and_drops_repeats(convert, has_counts, leading):
    random = np.random.default_rng(0)
    indices = random.integers(-1, COLUMNS, (*leading, ROWS, 5))
    counts = random.integers(0, 6, (*leading, ROWS)) if has_counts else np.full((*leading, ROWS), 5)
    indices[np.arange(5) >= counts[..., None]] = -(2**40)
    mask = BlockMask.from_indices(convert(indices), LEN_Q, LEN_K, convert(counts) if has_counts else None)
    listed = (indices[..., None] == np.arange(COLUMNS)).any(-2)
    np.testing.assert_array_equal(expanded(mask), np.array(by_token(listed), ndmin=4), strict=True)


def attend_to_top_squares(q, k, v, scores):
    mask = BlockMask.from_indices(scores.topk(2).indices, q.shape[1], k.shape[1])
    return heedful.attention(q, k, v, block_mask=mask)


def top_squares(scores):
    return by_token((scores >= scores.topk(2).values[..., 1:]).cpu())


@pytest.mark.parametrize("dynamic", [False, True])
def test_from_indices_compiles_whole(backend, dynamic):
    qkv, scores = operands(backend), torch.randn(2, 2, ROWS, COLUMNS, device=backend.device)
    torch.compiler.reset()
    compiled = torch.compile(attend_to_top_squares, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_attends_under(compiled(*qkv, scores), qkv, top_squares(scores))


def test_from_indices_is_replayed_in_a_graph(gpu_backend):
    qkv, scores = operands(gpu_backend), torch.randn(2, 2, ROWS, COLUMNS, device=gpu_backend.device)
    outs = []
    replay = gpu_backend.capture(lambda: outs.append(attend_to_top_squares(*qkv, scores)))
    scores.neg_()
    replay()
    assert_attends_under(outs[-1], qkv, top_squares(scores))


@pytest.mark.parametrize(
    ("entry", "count"), [(COLUMNS, 3), (-2, 3), (2**31 - 1, 3), (2**32, 3), (2**32 - 1, 3), (0, 4), (0, -1), (0, 2**32)]
)
def test_what_is_out_of_range_stays_bad_index_data(backend, entry, count):
    indices = torch.tensor([[entry, 1, entry]] * ROWS, device=backend.device)
    mask = BlockMask.from_indices(indices, LEN_Q, LEN_K, torch.tensor([count] * ROWS, device=backend.device))
    backend.expect_bad_index_data(lambda: heedful.attention(*operands(backend), block_mask=mask), "^block_mask")


LISTS = torch.zeros(ROWS, 2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: BlockMask.from_dense([[True]]), TypeError, "mask: got list"),
        (lambda: BlockMask.from_dense(np.ma.ones((2, 2), bool)), TypeError, "mask: got MaskedArray"),
        (lambda: BlockMask.from_dense(torch.ones(2, 2)), TypeError, "mask: got torch.float32"),
        (lambda: BlockMask.from_dense(np.ones(2, bool)), ValueError, "mask: got shape"),
        (lambda: BlockMask.from_dense(np.ones((2, 2), bool), 32), ValueError, "block_size: got 32"),
        (lambda: BlockMask.from_flex(LISTS), TypeError, "flex_block_mask: got Tensor"),
        (lambda: BlockMask.from_flex(flex_mask(causal, block_size=32)), ValueError, "flex_block_mask.BLOCK_SIZE"),
        (lambda: BlockMask.from_flex(flex_mask(causal, 2), batch=3), ValueError, "batch: got 3; expected 2"),
        (lambda: BlockMask.from_flex(flex_mask(causal), heads=0), ValueError, "heads: got 0"),
        (lambda: BlockMask.from_flex(hand_made([1], [1])), ValueError, "flex_block_mask: it lists a block twice"),
        (lambda: BlockMask.from_flex(hand_made([COLUMNS])), ValueError, "flex_block_mask.kv_indices"),
        (
            lambda: BlockMask.from_flex(hand_made([0], None, lambda b, h, q, k: q)),
            TypeError,
            "flex_block_mask.mask_mod",
        ),
        (lambda: BlockMask.from_indices(LISTS.float(), LEN_Q, LEN_K), TypeError, "indices: got torch.float32"),
        (lambda: BlockMask.from_indices(LISTS, LEN_Q, LEN_K, block_size=64), ValueError, "indices: .* make 5 rows"),
        (lambda: BlockMask.from_indices(LISTS, LEN_Q, -1), ValueError, "len_k: got -1"),
        (lambda: BlockMask.from_indices(LISTS, LEN_Q, LEN_K, LISTS), ValueError, "counts: got shape"),
        (lambda: BlockMask.from_indices(LISTS, LEN_Q, LEN_K, np.ones(ROWS, int)), ValueError, "counts: .* library"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, error, message):
    with pytest.raises(error, match=f"^{message}"):
        make()


def test_numpy_masks_need_no_pytorch():
    program = (
        "import heedful, numpy, sys; heedful.BlockMask.from_dense(numpy.tri(9) > 0); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
