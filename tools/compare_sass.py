"""Checks that two builds hold the same machine code, whatever their kernels are called."""

import argparse
import hashlib
import re
import sys
from collections import Counter
from pathlib import Path

from check_kernels import disassemble

# An instruction's two words follow its text, and hold everything that the text shows.
_ENCODING = re.compile(r"/\* (0x[0-9a-f]{16}) \*/")


def digests(library: Path) -> list[tuple[str, bytes]]:
    functions = disassemble(library)
    if not functions:
        sys.exit(f"{library} holds no machine code")
    return [(name, hashlib.sha256("".join(_ENCODING.findall(code)).encode()).digest()) for name, code in functions]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path, help="a libheedful.so")
    parser.add_argument("after", type=Path, help="another, for the same GPU families")
    arguments = parser.parse_args()
    before, after = digests(arguments.before), digests(arguments.after)
    unmatched = 0
    for side, own, other in (("before", before, after), ("after", after, before)):
        surplus = Counter(digest for _, digest in own) - Counter(digest for _, digest in other)
        unmatched += surplus.total()
        for name in (name for name, digest in own if digest in surplus):
            print(f"only {side}: {name}")
    print(f"kernels: {len(before)} before, {len(after)} after, {unmatched} unmatched")
    return 1 if unmatched else 0


if __name__ == "__main__":
    sys.exit(main())
