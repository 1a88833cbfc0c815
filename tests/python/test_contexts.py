"""Kernel attributes and error records belong to a CUDA context, and not to its device."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
def test_a_second_context_and_a_reset_device():
    subprocess.run([sys.executable, Path(__file__).with_name("in_other_contexts.py")], check=True)
