"""Importing this makes `attn_implementation="heedful"` available to transformers' models."""

import transformers

from heedful.integrations.transformers import _continuous_batching, _key_lists
from heedful.integrations.transformers._attention import attention_forward
from heedful.integrations.transformers._masks import make_mask

transformers.AttentionInterface.register("heedful", attention_forward)
transformers.AttentionMaskInterface.register("heedful", make_mask)
_continuous_batching.install()
_key_lists.install()
