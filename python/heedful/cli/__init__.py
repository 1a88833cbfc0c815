"""The command `heedful`."""

import argparse
import sys
from collections.abc import Sequence

import heedful
from heedful._measure.device import UnavailableError
from heedful.cli import bench, check, flash_attn, info, run
from heedful.cli.common import CANNOT_RUN, INTERRUPTED, UsageError

COMMANDS = {"info": info, "check": check, "bench": bench, "run": run, "flash-attn": flash_attn}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        heedful.backends()
    except ValueError as error:  # from a setting in the environment
        print(f"heedful: error: {error}", file=sys.stderr)
        return CANNOT_RUN
    parser = argparse.ArgumentParser(prog="heedful", description="Exact attention for inference.")
    parser.add_argument("--version", action="version", version=f"heedful {heedful.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(COMMANDS[arguments.command].execute(arguments))
    except (UsageError, UnavailableError, OSError, MemoryError) as error:
        print(f"heedful {arguments.command}: error: {error}", file=sys.stderr)
        return CANNOT_RUN
    except KeyboardInterrupt:
        return INTERRUPTED
