"""Compares "heedful" with "eager", in FP32 on the CPU, on every transformers architecture that can be built tiny.

    python -m tools.transformers_sweep                    # all of them
    python -m tools.transformers_sweep 'gemma*' mllama    # some
    python -m tools.transformers_sweep --log sweep.tsv    # goes on from the log, and repeats its faults

The exit status is 1 if a model is WRONG or CRASHED.
"""

import argparse
import collections
import fnmatch
import gc
import multiprocessing
import resource
import sys
import warnings
from multiprocessing.connection import Connection
from pathlib import Path

import huggingface_hub.constants
import torch
import transformers

from . import models, verdicts

MAX_SECONDS = 30  # of processor time, for one architecture
MAX_BYTES = 6 * 2**30
Row = tuple[str, ...]  # the architecture, the class, the verdict and its details


def _send_rows(architecture: str, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    try:
        kinds = list(models.classes(architecture))
    except Exception as error:
        pipe.send((architecture, "", "not built", verdicts.describe(error)))
        return
    for kind in kinds:
        pipe.send((architecture, kind.__name__, *verdicts.judge(kind)))


def _rows(architecture: str) -> list[Row]:
    """A fork has its own limits, and need not import PyTorch again."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_send_rows, args=(architecture, sender))
    child.start()
    sender.close()
    rows = []
    try:
        while True:
            rows.append(receiver.recv())
    except EOFError:
        child.join()
    if child.exitcode == -9:
        rows.append((architecture, "", "not built", "the rest of it is over the limit of time or memory"))
    elif child.exitcode:
        rows.append((architecture, "", "CRASHED", f"exit status {child.exitcode}"))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="folders of transformers.models, which are run even if logged")
    parser.add_argument("--log", type=Path, help="keeps the verdicts, for one version of transformers")
    args = parser.parse_args()

    results: dict[str, list[Row]] = collections.defaultdict(list)
    for line in args.log.read_text().splitlines() if args.log and args.log.exists() else []:
        results[line.partition("\t")[0]].append(tuple(line.split("\t")))
    names = models.architectures()
    if unknown := [pattern for pattern in args.patterns if not fnmatch.filter(names, pattern)]:
        parser.error(f"no architecture matches {', '.join(unknown)}")
    if args.patterns:
        names = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in args.patterns)]
    else:
        names = [
            name for name in names if name not in results or any(row[2] in verdicts.FAULTS for row in results[name])
        ]

    huggingface_hub.constants.HF_HUB_OFFLINE = True  # some default configurations would download a backbone's
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    verdicts.judge(transformers.LlamaForCausalLM)  # makes the lazy imports once, for all forks
    gc.freeze()
    for name in names:
        results[name] = _rows(name)
        for row in results[name]:
            print(*row, sep="\t", flush=True)
        if args.log:
            args.log.write_text("".join("\t".join(row) + "\n" for rows in results.values() for row in rows))
    gc.unfreeze()

    counts = collections.Counter(row[2] for rows in results.values() for row in rows)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {each}" for each, n in counts.most_common()))
    return int(any(counts[each] for each in verdicts.FAULTS))


if __name__ == "__main__":
    sys.exit(main())
