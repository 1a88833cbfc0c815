"""The binding's table of options agrees with the public signatures and with heedful.h, and no option is dropped."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import heedful
from heedful import _native

HEADER = Path(__file__).parents[3] / "include" / "heedful" / "heedful.h"

# The structs of heedful.h whose every field a function must offer. MLA and append_kv share only some of the batching.
STRUCTS = {
    "attention": ["attention_args", "batching", "masking", "key_ranges", "scoring", "scales", "append", "scheduling"],
    "mla_decode": ["mla_decode_args", "mla_append", "scheduling"],
    "attention_packed": ["attention_packed_args", "masking"],
    "pack_q": ["pack_q_args"],
    "pack_kv": ["pack_kv_args"],
    "append_kv": ["append_kv_args", "append"],
    "append_records": ["append_records_args"],
    "apply_rotary": ["apply_rotary_args"],
    "merge_states": ["merge_states_args"],
}
# The argument that fills each field of another name.
FILLED_BY = {
    **dict.fromkeys(("window_left", "window_right"), "window"),
    **dict.fromkeys(("packed", "packed_k", "packed_v"), "out"),
    **dict.fromkeys(("latent", "rope"), "append"),
    "splits_per_sequence": "splits",
    "count": "outs",
}
# The binding takes each of these values, and the library refuses it.
BAD_VALUES = {
    "integer": -1,
    "splits": -1,
    "window": (-1, None),
    "real": float("nan"),
    "factor": float("nan"),
    "tensor": np.zeros((3,) * 5, np.int32),
    "indices": np.zeros((3,) * 5, np.int32),
}
ROWS = [(function, name, kind) for function in STRUCTS for name, kind in _native.parameters(function).items()]


def fields_of(struct):
    body = re.search(rf"struct heedful_{struct} {{(.*?)}}", HEADER.read_text(), re.DOTALL)[1]
    return set(re.findall(r"(\w+)(?:\[\w+\])?;", re.sub(r"/\*.*?\*/", "", body, flags=re.DOTALL))) - {"struct_size"}


def good_arguments(function, option=None):
    """A valid call, with the shapes that it needs if it is to take `option`."""

    def ones(name):
        varlen = {"cu_seqlens_q": "q", "cu_seqlens_k": "k v", "cu_seqlens_new": "new"}.get(option, "")
        return np.ones((10, 2, 16) if name in varlen.split() else (2, 5, 2, 16), np.float16)

    q, k, v, new = map(ones, ("q", "k", "v", "new"))
    appends = option == "cu_seqlens_new"
    match function:
        case "attention":
            return {"q": q, "k": k, "v": v} | ({"append": (new, new), "seqlens_k": 0} if appends else {})
        case "mla_decode":
            tensors = {"q_latent": q, "q_rope": q, "kv_latent": k[..., 0, :], "k_rope": v[..., 0, :], "scale": 1.0}
            return tensors | ({"append": (new[:, 0], new[:, 0]), "seqlens_k": 0} if appends else {})
        case "attention_packed":
            return dict(zip("qkv", (heedful.pack_q(q), *heedful.pack_kv(k, v)), strict=True))
        case "pack_q":
            return {"q": q}
        case "pack_kv":
            return {"k": k, "v": v}
        case "append_kv":
            return {"k_cache": k, "v_cache": v, "k": new, "v": new, "seqlens_k": None if option == "slots" else 0}
        case "append_records":
            records, latent = np.zeros((1, 4, 584), np.uint8), np.ones((2, 512), np.float16)
            return {"records": records, "latent": latent, "slots": [0, 1], "cache_format": "deepseek_v4"}
        case "apply_rotary":
            return {"x": q, "rotary": heedful.Rotary(*np.ones((2, 5, 8), np.float32))}
    return {"outs": [q], "lses": [np.ones(q.shape[:-1], np.float32)]}


@pytest.mark.parametrize("function", STRUCTS)
def test_a_signature_has_the_rows_of_the_table_in_their_order(function):
    assert list(inspect.signature(getattr(heedful, function)).parameters) == list(_native.parameters(function))


@pytest.mark.parametrize("function", STRUCTS)
def test_the_table_offers_every_field_of_the_c_structs(function):
    groups = {"batching", "masking", "key_ranges", "scoring", "scales", "append", "scheduling"}
    offered = _native.parameters(function).keys()
    fields = set().union(*map(fields_of, STRUCTS[function])) - groups - offered
    assert {FILLED_BY.get(field, field) for field in fields} - offered == set()


@pytest.mark.parametrize("struct", ["rotary", "block_mask", "key_lists", "extra_cache"])
def test_a_named_tuple_has_the_fields_of_its_c_struct(struct):
    assert set(getattr(heedful, struct.title().replace("_", ""))._fields) == fields_of(struct)


@pytest.mark.parametrize(("function", "name"), [row[:2] for row in ROWS])
def test_the_binding_reads_every_argument_under_its_own_name(function, name):
    """This fails for an argument that is not passed on, is passed in another's position, or is never read."""
    with pytest.raises((TypeError, ValueError), match=f"^{name}: "):
        getattr(heedful, function)(**good_arguments(function, name) | {name: object()})


@pytest.mark.parametrize(("function", "name", "kind"), [row for row in ROWS if row[2] in BAD_VALUES])
def test_the_library_checks_every_option_under_its_own_name(function, name, kind):
    """This fails for a row that names the wrong field, and for a field that the library never reads."""
    with pytest.raises((TypeError, ValueError), match=f"^{name}(_left)?: "):
        getattr(heedful, function)(**good_arguments(function, name) | {name: BAD_VALUES[kind]})
