"""Streams, graphs and allocators of the libraries on a GPU."""

import numpy as np
import pytest
import torch

import heedful
from libraries import assert_attends, on_libraries

Q, KV = (2, 1, 2, 64), (2, 4096, 2, 64)
SPLIT = {"splits": 8}  # so that the call needs a workspace


@on_libraries("torch", device="cuda")
def test_a_torch_graph_owns_its_workspace_and_converted_indices(library):
    q, k, v = library.normal(Q, KV, KV)
    lengths = library.array(np.array([9, 9], np.int64))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        out = heedful.attention(q, k, v, seqlens_k=lengths, leftpad_k=2, **SPLIT)
    bystanders = [torch.zeros(2**size, dtype=torch.uint8, device="cuda") for size in range(2, 22)]
    lengths.fill_(3000)
    graph.replay()
    assert_attends(library, out, q, k[:, 2:3000], v[:, 2:3000])
    assert not any(bystander.any() for bystander in bystanders)


@on_libraries("torch", device="cuda")
def test_a_list_is_refused_during_capture(library):
    q, k, v = library.normal(Q, KV, KV)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        heedful.attention(q, k, v)  # PyTorch warns about an empty graph
        with pytest.raises(ValueError, match=r"^seqlens_k: a list cannot be captured"):
            heedful.attention(q, k, v, seqlens_k=[1, 2])


@on_libraries("cupy")
def test_a_cupy_graph_owns_its_workspace_and_converted_indices(library):
    cupy = library.module
    with cupy.cuda.Stream(non_blocking=True) as stream:
        q, k, v = library.normal(Q, KV, KV)
        lengths = library.array(np.array([9, 9], np.int64))
        heedful.attention(q, k, v, seqlens_k=lengths, leftpad_k=2, **SPLIT)  # CuPy compiles its kernels at first use
        stream.begin_capture()
        out = heedful.attention(q, k, v, seqlens_k=lengths, leftpad_k=2, **SPLIT)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(2**size, cupy.uint8) for size in range(2, 22)]
        lengths.fill(3000)
        graph.launch(stream)
        assert_attends(library, out, q, k[:, 2:3000], v[:, 2:3000])
        assert not any(bystander.get().any() for bystander in bystanders)


@on_libraries("torch", "cupy", "jax", device="cuda")
def test_bad_index_data_waits_in_the_record_until_it_is_checked(library):
    q, k, v = library.normal(Q, KV, KV)
    out = library.values(heedful.attention(q, k, v, seqlens_k=[5, 5000]))
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()
    with pytest.raises(ValueError, match="seqlens_k"):
        heedful.check_errors()
    heedful.check_errors()


@on_libraries("torch", device="cuda")
def test_arrays_from_elsewhere_are_refused(library):
    q, k, v = library.normal(Q, KV, KV)
    with pytest.raises(TypeError, match=r"^seqlens_k: .*same library"):
        heedful.attention(q, k, v, seqlens_k=np.array([1, 2]))
    with pytest.raises(ValueError, match=r"^k: .*one device"):
        heedful.attention(q, k.cpu(), v)
