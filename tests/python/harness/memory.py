"""Tensors inside poisoned, guarded buffers, so that a stray read shows as NaN and a stray write is found."""

import math

import torch

POISON = -1  # all bits set: NaN in every float type, FP8 included, and -1 as an index
GUARD_BYTES = 1024
ALIGNMENT = 16
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    """The same memory as integers, which compare exactly and which PyTorch can index whatever the type."""
    return tensor.view(_INTEGERS[tensor.dtype.itemsize])


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def gather(tensor, places):
    return bits(tensor)[places].view(tensor.dtype)


def scatter(tensor, places, rows):
    bits(tensor)[places] = bits(rows)


class Memory:
    def __init__(self, device):
        self.device = device
        self.buffers = {}
        self._before = {}

    def blank(self, name, shape, dtype, strides="dense"):
        """A poisoned tensor. Arrangements other than "dense" are for [..., token, head, channel]."""
        axes, stored, index = list(range(len(shape))), list(shape), [slice(size) for size in shape]
        if strides == "transposed":
            axes[-3], axes[-2] = axes[-2], axes[-3]
        elif strides == "outer_last":
            axes = [*axes[1:-1], 0, axes[-1]]
        elif strides == "padded":
            stored = [size + 1 for size in shape[:-1]] + [shape[-1] + ALIGNMENT // dtype.itemsize]
        elif strides == "every_other_channel":
            stored[-1], index[-1] = 2 * shape[-1], slice(None, None, 2)
        elif strides not in ("dense", "shifted"):
            raise ValueError(f"unknown arrangement {strides!r}")
        start = GUARD_BYTES + (dtype.itemsize if strides == "shifted" else 0)
        end = start + math.prod(stored) * dtype.itemsize
        buffer = self.buffers[name] = torch.full((end + GUARD_BYTES,), POISON, dtype=torch.int8, device=self.device)
        whole = buffer[start:end].view(dtype).view([stored[axis] for axis in axes])
        return whole.permute([axes.index(axis) for axis in range(len(shape))])[tuple(index)]

    def fused(self, name, shapes, dtype):
        """Poisoned tensors whose tokens lie side by side in one buffer, as a fused projection leaves them."""
        widths = [math.prod(shape[-2:]) for shape in shapes]
        parts = self.blank(name, (*shapes[0][:-2], sum(widths)), dtype).split(widths, -1)
        return [part.unflatten(-1, shape[-2:]) for part, shape in zip(parts, shapes, strict=True)]

    def holding(self, name, content, strides="dense"):
        return self.blank(name, content.shape, content.dtype, strides).copy_(content)

    def indices(self, name, numbers):
        return self.holding(name, torch.as_tensor(numbers, dtype=torch.int32))

    def load(self, other):
        """Takes the contents of memory that was laid out alike."""
        for name, buffer in self.buffers.items():
            buffer.copy_(other.buffers[name])

    def remember(self):
        self._before = {name: buffer.clone() for name, buffer in self.buffers.items()}

    def stray_writes(self):
        """A complaint if any byte differs from what `remember` saw, else None."""
        changes = {name: self.buffers[name] != before for name, before in self._before.items()}
        changed = torch.stack([change.any() for change in changes.values()]).tolist()
        for (name, change), is_changed in zip(changes.items(), changed, strict=True):
            if is_changed:
                offsets = change.nonzero() - GUARD_BYTES
                return (
                    f"stray write to {name}: {len(offsets)} bytes at offsets {int(offsets[0])}..{int(offsets[-1])}"
                    f" of {len(change) - 2 * GUARD_BYTES}"
                )
        return None
