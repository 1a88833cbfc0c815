"""Answers for FlashAttention's modules and metadata, wherever nothing else does.

`heedful flash-attn enable` has Python load this file by its path at every start. So it imports next to nothing, and
none of heedful, until a program asks for one of these modules.
"""

import sys
from _thread import get_ident
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

ORIGIN = "heedful's drop-in"

# xformers refuses to load beside a release newer than itself, so this is an early one with today's signatures.
VERSIONS = {"flash_attn": "2.7.4", "flash_attn_3": "3.0.0"}
TOP_LEVEL = {"flash_attn": ("flash_attn",), "flash_attn_3": ("flash_attn_interface", "flash_attn_3")}
"""Each distribution's version, and its top-level modules."""

_SOURCES = {
    "flash_attn": ("flash_attn",),
    "flash_attn.bert_padding": ("bert_padding",),
    "flash_attn.flash_attn_interface": ("flash_attn", "_flash_attn_private"),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("rotary",),
    "flash_attn.ops": (),
    "flash_attn.ops.triton": (),
    "flash_attn.ops.triton.rotary": ("rotary",),
    "flash_attn_3": (),
    "flash_attn_3.flash_attn_interface": ("flash_attn_3",),
    "flash_attn_interface": ("flash_attn_3",),
}
"""The modules of `heedful.compat` whose names each module gets."""

_DISTRIBUTIONS = {module: distribution for distribution, modules in TOP_LEVEL.items() for module in modules}
_searching: set[int] = set()  # the threads that are looking for a real installation


def install() -> None:
    sys.meta_path.append(_Finder())


def real_installation(distribution: str) -> str | None:
    """Where another finder has one of the distribution's modules. Editable installations may come after this one."""
    _searching.add(get_ident())
    try:
        for finder in sys.meta_path:
            for module in TOP_LEVEL[distribution] if hasattr(finder, "find_spec") else ():
                spec = finder.find_spec(module, None)
                if spec is not None and spec.origin != ORIGIN:
                    return spec.origin or ", ".join(spec.submodule_search_locations or [module])
        return None
    finally:
        _searching.discard(get_ident())


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _SOURCES or get_ident() in _searching:
            return None
        if real_installation(_DISTRIBUTIONS[name.partition(".")[0]]) is not None:
            return None
        is_package = any(other.startswith(f"{name}.") for other in _SOURCES)
        return ModuleSpec(name, self, origin=ORIGIN, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes a plain module."""

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for source in (import_module(f"heedful.compat.{name}") for name in _SOURCES[module.__name__]):
            names.update({name: getattr(source, name) for name in source.__all__}, __file__=source.__file__)
        if module.__name__ in _DISTRIBUTIONS:
            names["__version__"] = VERSIONS[_DISTRIBUTIONS[module.__name__]]
        if module.__name__ == "flash_attn":  # Programs use this submodule without importing it.
            import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: object = None) -> list[object]:
        """Installers name the folders to search. They must find nothing, or they would not install the real one."""
        if getattr(context, "path", sys.path) is not sys.path:
            return []
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_").replace(".", "_")
        return [_metadata(name) for name in VERSIONS if wanted in ("", name) and real_installation(name) is None]


def _metadata(distribution: str) -> object:
    from importlib.metadata import Distribution
    from pathlib import Path

    fields = {"Metadata-Version": "2.1", "Name": distribution, "Version": VERSIONS[distribution], "Summary": ORIGIN}
    files = {
        "METADATA": "".join(f"{field}: {value}\n" for field, value in fields.items()),
        "top_level.txt": "\n".join(TOP_LEVEL[distribution]),
    }

    class DropIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            return files.get(filename)

        def locate_file(self, path: object) -> Path:
            return Path(__file__).parent / str(path)

    return DropIn()
