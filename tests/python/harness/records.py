"""The record formats of docs/semantics.md. It shares no code with the library."""

import dataclasses
from typing import NamedTuple

import torch

from .case import BF16, E4M3, FP32, UINT8, V3_2, V4
from .oracle import round_to

LATENT = 512
LARGEST_E4M3 = 448
E8M0_BIAS = 127


class Fields(NamedTuple):
    """The bytes of some records."""

    narrow: torch.Tensor  # E4M3 channels
    scales: torch.Tensor
    wide: torch.Tensor  # BF16 channels: the rope key, or the end of the latent


@dataclasses.dataclass(frozen=True)
class Format:
    bytes: int
    narrow_channels: int
    block: int
    rope_channels: int

    @property
    def has_fp32_scales(self):
        return self.rope_channels > 0

    def views(self, cache):
        """Two views of `[pages, page_size, bytes]` that hold a slot's record between them, in `split`'s order."""
        if self.has_fp32_scales:
            return cache.view(UINT8).tensor_split([LATENT], -1)
        pages, page_size, _ = cache.shape
        channels, scales = cache.view(UINT8).flatten(1).tensor_split([576 * page_size], 1)
        return channels.view(pages, page_size, 576), scales.view(pages, page_size, 8)

    def split(self, first, second):
        """The pad byte is in no field."""
        if self.has_fp32_scales:
            return Fields(first, second[..., :16], second[..., 16:])
        return Fields(first[..., : self.narrow_channels], second[..., :7], first[..., self.narrow_channels :])

    def join(self, fields):
        if self.has_fp32_scales:
            return fields.narrow, torch.cat([fields.scales, fields.wide], -1)
        return torch.cat([fields.narrow, fields.wide], -1), torch.nn.functional.pad(fields.scales, (0, 1), value=255)

    def appended_scales(self, latent):
        """The least power of two, from 2^-126 up, that brings a block's largest magnitude to 448 or less."""
        # A GPU's own powers of two are not exact.
        powers = torch.tensor([2.0**power for power in range(-126, 128)], dtype=torch.float64, device=latent.device)
        return powers[torch.searchsorted(LARGEST_E4M3 * powers, self._blocks(latent).abs().amax(-1))]

    def other_scales(self, latent):
        """Scales that another writer might choose. They differ between blocks, and follow from the block alone."""
        digits = (self._blocks(latent).abs().amax(-1) * 997).floor()
        factors = 1 + digits % 89 / 13 if self.has_fp32_scales else 2 ** (digits % 5)
        return (self.appended_scales(latent) * factors).to(FP32).double()

    def encode(self, latent, rope, scales):
        narrow = round_to(self._blocks(latent) / scales[..., None], E4M3).flatten(-2)
        wide = torch.cat([latent[..., self.narrow_channels :].double(), rope.double()], -1).to(BF16)
        stored_scales = scales.to(FP32) if self.has_fp32_scales else (scales.log2().round() + E8M0_BIAS).to(UINT8)
        return Fields(*(part.contiguous().view(UINT8) for part in (narrow, stored_scales, wide)))

    def decode(self, fields, dtype):
        """The real latents and rope keys, for queries of this type."""
        scales = fields.scales.contiguous()
        scales = scales.view(FP32).double() if self.has_fp32_scales else 2 ** (scales.double() - E8M0_BIAS)
        narrow = (self._blocks(fields.narrow.view(E4M3)) * scales[..., None]).flatten(-2)
        channels = torch.cat([narrow, fields.wide.contiguous().view(BF16).double()], -1)
        return channels.to(dtype).tensor_split([LATENT], -1)

    def _blocks(self, latent):
        return latent[..., : self.narrow_channels].double().unflatten(-1, (-1, self.block))


FORMATS = {V3_2: Format(656, 512, 128, 64), V4: Format(584, 448, 64, 0)}


def blank_records(memory, name, outer_shape, cache_format, dtype=UINT8, *, padded=False):
    """A poisoned cache whose pages start at multiples of 16 bytes."""
    pages, page_size = outer_shape
    record_bytes = FORMATS[cache_format].bytes
    page_bytes = page_size * record_bytes
    stride = page_bytes + -page_bytes % 16 + (576 if padded else 0)
    return memory.blank(name, (pages, stride), dtype)[:, :page_bytes].unflatten(1, (page_size, record_bytes))
