"""What passes through a model in place of a mask."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from heedful._torch.direct import Form


class Rules(NamedTuple):
    """Arguments of `heedful.attention`, and how the rows are packed."""

    causal: bool
    window: tuple[int | None, int | None]
    align: str = "end"
    seqlens_k: torch.Tensor | None = None
    leftpad_k: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    """`[batch, 1, 1, len_k]`, for padding that lengths cannot describe."""
    sequences: torch.Tensor | None = None
    """`[batch, len]`, in a packed batch: the number of each token's sequence in its row, counting from 0."""

    def has_padding(self) -> bool:
        return self.seqlens_k is not None or self.leftpad_k is not None or self.mask is not None


NO_RULES = Rules(False, (None, None))


class ImplicitMask:
    """Rules that stand for a mask of `shape`, and become that tensor if the model reads it."""

    ndim = 4  # tells transformers that this mask is finished

    def __init__(self, rules: Rules, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
        self.rules, self.shape, self.dtype, self.device = rules, shape, dtype, device
        # Once made, it replaces the rules, since the model may have written to it.
        self.tensor: torch.Tensor | None = None
        # The `cu_seq_lens_q` that a layer last came with, and the ragged lengths that were then worked out.
        self.packing: tuple[torch.Tensor | None, dict[str, Any] | None] | None = None
        # The first layer makes it from the rules, for the others too.
        self.form: Form | None = None

    def dense(self) -> torch.Tensor:
        if self.tensor is None:
            mask = self.visible()
            if self.dtype != torch.bool:
                mask = torch.where(mask, mask.new_zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)
            self.tensor = mask.expand(self.shape)
        return self.tensor

    def is_lower_triangle(self) -> bool:
        """Whether the rules are those of SDPA's `is_causal`."""
        rules = self.rules
        return rules.causal and rules.window[0] is None and self.shape[2] == self.shape[3] and not rules.has_padding()

    def visible(self) -> torch.Tensor:
        """The rules as booleans that broadcast to `shape`."""
        rules, (len_q, len_k) = self.rules, self.shape[2:]
        keys = torch.arange(len_k, device=self.device).view(1, 1, 1, -1)
        end = len_k if rules.seqlens_k is None else rules.seqlens_k[:, None, None, None]
        queries = torch.arange(len_q, device=self.device)[:, None] + (end - len_q if rules.align == "end" else 0)
        left, right = rules.window
        visible = (keys < end) & (keys <= queries) if rules.causal else keys < end
        if left is not None:
            visible = visible & (keys >= queries - left)
        if right is not None:
            visible = visible & (keys <= queries + right)
        if rules.leftpad_k is not None:
            visible = visible & (keys >= rules.leftpad_k[:, None, None, None])
        if rules.sequences is not None:
            visible = visible & (rules.sequences[:, None, :, None] == rules.sequences[:, None, None, :])
        return visible if rules.mask is None else visible & rules.mask

    def contiguous(self) -> Any:
        """Some versions of generate() call this on any mask."""
        return self if self.tensor is None else self.tensor.contiguous()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A model that is spread over several devices moves its mask from one to the next."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.tensor is not None or like.dtype != self.dtype:
            return self.dense().to(*args, **kwargs)
        moved: list[Any] = [each.to(like.device) if isinstance(each, torch.Tensor) else each for each in self.rules]
        return ImplicitMask(Rules(*moved), self.shape, self.dtype, like.device)

    def __getitem__(self, index: Any) -> Any:
        """A model that keeps only its last queries, as Gemma 4 does, keeps the rules too."""
        count = _last_rows(index, self.shape[2])
        ends_line_up = self.rules.align == "end" and self.rules.sequences is None
        if self.tensor is None and count is not None and (ends_line_up or count == self.shape[2]):
            return ImplicitMask(self.rules, (self.shape[0], 1, count, self.shape[3]), self.dtype, self.device)
        return self.dense()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"'ImplicitMask' object has no attribute {name!r}")
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_as_tensors(args), **{name: _as_tensors(value) for name, value in (kwargs or {}).items()})


def _last_rows(index: Any, rows: int) -> int | None:
    """`n` if `index` is `[:, :, -n:, :]`."""
    if not (isinstance(index, tuple) and len(index) == 4):
        return None
    if not all(isinstance(each, slice) and each.stop is None and each.step is None for each in index):
        return None
    batch, heads, first, keys = (each.start or 0 for each in index)
    if batch or heads or keys or first > 0:
        return None
    return min(-first, rows) if first else rows


def _as_tensors(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_as_tensors(each) for each in value])
    return value.dense() if isinstance(value, ImplicitMask) else value


def _on_the_tensor(name: str) -> Callable[..., Any]:
    def operate(mask: ImplicitMask, *others: Any) -> Any:
        return getattr(mask.dense(), name)(*_as_tensors(others))

    return operate


# Python looks for operators on the class, past __getattr__.
_BINARY = ("add", "sub", "mul", "truediv", "and", "or", "xor")
_OTHERS = ("neg", "invert", "eq", "ne", "lt", "le", "gt", "ge", "setitem")
for _name in (*_BINARY, *(f"r{each}" for each in _BINARY), *_OTHERS):
    setattr(ImplicitMask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
