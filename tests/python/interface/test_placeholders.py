"""Plans and explanations from shapes, as the metadata builders of serving engines need them."""

import numpy as np
import pytest
import torch

import heedful
from heedful import Placeholder


def ints(backend, values):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


def described(tensors, like):
    return [Placeholder(tensor.shape, tensor.dtype, like) for tensor in tensors]


def paged_step(backend, lens_q, lens_k):
    starts = ints(backend, np.cumsum([0, *lens_q]).tolist())
    table = ints(backend, [[0, 1], [2, 3], [4, 5]][: len(lens_q)])
    return {"causal": True, "cu_seqlens_q": starts, "seqlens_k": ints(backend, lens_k), "page_table": table}


def assert_plan_serves(function, tensors, plan, step):
    torch.testing.assert_close(function(*tensors, plan=plan, **step), function(*tensors, **step), atol=2e-2, rtol=0)
    heedful.check_errors()


@pytest.fixture
def qkv(backend):
    random = backend.random()
    return random.normal(9, 4, 64, dtype=backend.half), *random.normal(6, 64, 2, 128, dtype=backend.half).chunk(2, -1)


def test_a_plan_from_shapes_follows_its_lengths(backend, qkv):
    step = paged_step(backend, [1, 7, 1], [100, 7, 30])
    shapes = described(qkv, step["seqlens_k"])
    assert heedful.explain(*shapes, **step) == heedful.explain(*qkv, **step)
    plan = heedful.plan(*shapes, **step)
    assert_plan_serves(heedful.attention, qkv, plan, step)
    step["seqlens_k"] += 9
    plan.update()
    assert_plan_serves(heedful.attention, qkv, plan, step)


def test_an_update_takes_the_next_steps_shapes_and_arrays(backend, qkv):
    first, second = paged_step(backend, [1, 7, 1], [100, 7, 30]), paged_step(backend, [1, 1], [101, 8])
    plan = heedful.plan(*described(qkv, first["seqlens_k"]), **first)
    plan.update(q=Placeholder((2, 4, 64), backend.half, second["seqlens_k"]), **second)
    with pytest.raises(ValueError, match=r"^seqlens_k: "):
        plan.update(seqlens_k=first["seqlens_k"])
    with pytest.raises(TypeError, match=r"^lengths: attention has no such argument"):
        plan.update(lengths=first["seqlens_k"])
    second["seqlens_k"] += 1
    plan.update()
    assert_plan_serves(heedful.attention, (qkv[0][:2], *qkv[1:]), plan, second)


def test_an_update_does_not_grow_a_plan(backend):
    def shapes(batch):
        lengths = ints(backend, [1] * batch)
        return dict.fromkeys("qkv", Placeholder((batch, 1, 2, 64), backend.half, lengths)) | {"seqlens_k": lengths}

    plan = heedful.plan(**shapes(1))
    with pytest.raises(ValueError, match=r"^plan: got \d+ bytes"):
        plan.update(**shapes(5000))


def test_an_mla_plan_with_an_append(backend):
    random, step = backend.random(), paged_step(backend, [1, 2], [100, 7]) | {"scale": 0.04}
    q, cache, new = (random.normal(*shape, 576, dtype=backend.half) for shape in ((3, 16), (4, 64), (2, 1)))
    tensors, append = (*q.split([512, 64], -1), *cache.split([512, 64], -1)), new.split([512, 64], -1)
    like = step["seqlens_k"]
    plan = heedful.plan_mla(*described(tensors, like), append=described(append, like), **step)
    assert_plan_serves(heedful.mla_decode, tensors, plan, step | {"append": append})


def test_numpy_and_types_by_name():
    x = np.ones((2, 3, 2, 16), np.float32)
    plan = heedful.plan(*[Placeholder(list(x.shape), "float32", np.zeros(0))] * 3, seqlens_k=2)
    np.testing.assert_allclose(heedful.attention(x, x, x, seqlens_k=2, plan=plan), x, rtol=1e-6)


@pytest.mark.parametrize("name", "qk")
@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"shape": 5}, TypeError),
        ({"shape": (1, 2.0, 2, 16)}, TypeError),
        ({"shape": ()}, ValueError),
        ({"shape": (1, 1, 1, 1, 16)}, ValueError),
        ({"shape": (1, -3, 2, 16)}, ValueError),
        ({"shape": (1, 3, 2, 2**70)}, ValueError),
        ({"dtype": "float64"}, TypeError),
        ({"dtype": "uint8"}, TypeError),
        ({"like": None}, TypeError),
    ],
)
def test_a_bad_placeholder_is_refused_by_name(name, changes, error):
    good = Placeholder((1, 3, 2, 16), "float32", np.zeros(0))
    with pytest.raises(error, match=f"^{name}: "):
        heedful.plan(**dict.fromkeys("qkv", good) | {name: good._replace(**changes)})


def test_a_placeholder_stands_for_records():
    q_latent, q_rope = torch.zeros(2, 1, 4, 576).split([512, 64], -1)
    records = torch.zeros(2, 64, 656, dtype=torch.uint8)
    options = {"scale": 0.1, "cache_format": "deepseek_v3.2"}
    real = heedful.explain_mla(q_latent, q_rope, records, None, **options)
    absent = Placeholder(records.shape, records.dtype, records)
    assert heedful.explain_mla(q_latent, q_rope, absent, None, **options) == real


def test_whatever_is_read_must_be_real():
    x = np.ones((1, 3, 2, 16), np.float32)
    absent = Placeholder(x.shape, x.dtype, x)
    for name in ("q", "v", "out"):
        with pytest.raises(TypeError, match=f"^{name}: got Placeholder"):
            heedful.attention(**dict.fromkeys("qkv", x) | {name: absent})
    with pytest.raises(TypeError, match=r"^seqlens_k: "):
        heedful.plan(x, x, x, seqlens_k=Placeholder((1,), "int32", x))
