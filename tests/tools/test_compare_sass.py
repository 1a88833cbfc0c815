"""tools/compare_sass.py, with a cuobjdump that prints the file it is given."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).resolve().parents[2] / "tools" / "compare_sass.py"


def listing(kernels):
    return "".join(
        f"\t\tFunction : {name}\n" + "".join(f"  /*0000*/ NOP ; /* 0x{word:016x} */\n" for word in words)
        for name, words in kernels.items()
    )


@pytest.fixture
def compare(tmp_path, monkeypatch):
    (tmp_path / "cuobjdump").write_text('#!/bin/sh\ncat "$2"\n')
    (tmp_path / "cuobjdump").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    def run(before, after):
        (tmp_path / "before").write_text(listing(before))
        (tmp_path / "after").write_text(listing(after))
        command = [sys.executable, TOOL, tmp_path / "before", tmp_path / "after"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return result.returncode, result.stdout.splitlines()

    return run


def test_names_and_order_do_not_count(compare):
    assert compare({"a": [1, 2], "b": [3]}, {"c": [3], "d": [1, 2]}) == (0, ["kernels: 2 before, 2 after, 0 unmatched"])


def test_a_changed_kernel_is_named(compare):
    assert compare({"a": [1, 2], "b": [3]}, {"a": [2, 1], "b": [3]}) == (
        1,
        ["only before: a", "only after: a", "kernels: 2 before, 2 after, 2 unmatched"],
    )


def test_a_lost_twin_counts(compare):
    assert compare({"a": [1], "b": [1]}, {"a": [1]})[0] == 1


def test_builds_with_no_kernels_do_not_pass(compare):
    assert compare({}, {})[0] == 1
