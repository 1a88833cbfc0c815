"""Starts ranks.py under torchrun: once for all its checks, since starting PyTorch takes longer than they do."""

from pathlib import Path

import pytest
import torch

from harness.processes import torchrun


def assert_ranks_pass(ranks, transport, device):
    assert torchrun(ranks, Path(__file__).with_name("ranks.py"), transport, device).count("all checks passed") == ranks


def test_three_ranks_over_gloo(backend):
    assert_ranks_pass(3, "gloo", backend.device.type)


@pytest.mark.gpu
def test_a_rank_for_each_gpu_over_nccl():
    assert_ranks_pass(torch.cuda.device_count(), "nccl", "cuda")
