"""`flash_attn.bert_padding`: from padded batches to varlen tensors and back. It is plain PyTorch, with gradients."""

import torch

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(tokens: torch.Tensor, indices: torch.Tensor, /) -> torch.Tensor:
    return tokens.index_select(0, indices)


def index_first_axis_residual(tokens: torch.Tensor, indices: torch.Tensor, /) -> tuple[torch.Tensor, torch.Tensor]:
    return index_first_axis(tokens, indices), tokens


def index_put_first_axis(tokens: torch.Tensor, indices: torch.Tensor, rows: int, /) -> torch.Tensor:
    """So many rows of zeros, with the tokens at `indices`."""
    return tokens.new_zeros(rows, *tokens.shape[1:]).index_put_((indices,), tokens)


def pad_input(hidden_states: torch.Tensor, indices: torch.Tensor, batch: int, seqlen: int) -> torch.Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: torch.Tensor, attention_mask: torch.Tensor, unused_mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int, torch.Tensor]:
    """The tokens of `[batch, len, ...]` that either mask has, their indices, their offsets and the longest length.

    Last come the lengths that `attention_mask` alone gives.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_unpad(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: torch.Tensor, attention_mask_in_length: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    """For rows that hold several sequences. A row of the mask lists their lengths, and then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpad(hidden_states, kept, lengths[lengths != 0])


def _unpad(
    padded: torch.Tensor, kept: torch.Tensor, lengths: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int]:
    (indices,) = kept.flatten().nonzero(as_tuple=True)
    offsets = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=torch.int32)
    return index_first_axis(padded.flatten(0, 1), indices), indices, offsets, int(lengths.max())
