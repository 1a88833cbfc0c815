"""Have `import flash_attn` give heedful in this Python environment, unless the real one is installed."""

import argparse
import site
import sysconfig
from pathlib import Path

from heedful.cli.common import PASSED, UsageError
from heedful.compat import _import_hook

_FILE_NAME = "heedful_flash_attn.pth"
# Python runs this line as it starts, in a venv twice. It does nothing once heedful is uninstalled.
_START_UP = (
    "import os, sys; exec({code!r}, {{}}) if {name!r} not in sys.modules and os.path.exists({path!a}) else None\n"
)
_LOAD = """\
import sys, importlib.machinery, types
hook = sys.modules[{name!r}] = types.ModuleType({name!r})
hook.__file__ = {path!a}
importlib.machinery.SourceFileLoader({name!r}, hook.__file__).exec_module(hook)
hook.install()"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    enable = actions.add_parser("enable", help="for every program that starts from now on")
    enable.add_argument("--user", action="store_true", help="for this user, where site-packages cannot be written")
    actions.add_parser("disable", help="undo that")
    actions.add_parser("status", help="show what each import gives")


def execute(arguments: argparse.Namespace) -> int:
    shared = Path(sysconfig.get_path("purelib"), _FILE_NAME)
    personal = [Path(site.getusersitepackages(), _FILE_NAME)] if site.ENABLE_USER_SITE else []
    if arguments.action == "enable":
        if arguments.user and not personal:
            raise UsageError("--user: this Python reads no user's site-packages; leave it out")
        switch = personal[0] if arguments.user else shared
        switch.parent.mkdir(parents=True, exist_ok=True)
        switch.write_text(_start_up_line())
    switches = [switch for switch in (*personal, shared) if switch.exists()]
    if arguments.action == "disable":
        while switches:
            switches.pop(0).unlink()
    _report(switches)
    return PASSED


def _start_up_line() -> str:
    hook = {"name": "_heedful_import_hook", "path": str(Path(_import_hook.__file__).absolute())}
    return _START_UP.format(code=_LOAD.format(**hook), **hook)


def _report(switches: list[Path]) -> None:
    working = [switch for switch in switches if switch.read_text() == _start_up_line()]
    for switch in switches:
        print(f"Enabled by {switch}" if switch in working else f"{switch} is from another heedful; enable it again")
    if not switches:
        print("Disabled")
    for distribution, modules in _import_hook.TOP_LEVEL.items():
        ours = f"heedful, as version {_import_hook.VERSIONS[distribution]}" if working else "not provided"
        print(f"  {modules[0]:22}{_import_hook.real_installation(distribution) or ours}")
