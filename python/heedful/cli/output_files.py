"""Writing results so that neither they nor an existing file's contents are lost."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from heedful.cli.common import UsageError


def write_files(contents: Iterable[tuple[Path, bytes]], *, force: bool) -> None:
    """Without `force`, a file that has appeared since the command checked is kept, and the results go beside it."""
    clashes = []
    for path, data in contents:
        try:
            (_replace if force else _create)(path, data)
        except FileExistsError:
            clashes.append(f"{path} was made during the run and is kept; the results are in {_beside(path, data)}")
    if clashes:
        raise UsageError(". ".join(clashes))


def _create(path: Path, data: bytes) -> None:
    with path.resolve().open("xb") as file:
        file.write(data)


def _replace(path: Path, data: bytes) -> None:
    if not path.is_file():  # A device or a pipe has no contents to lose, and must stay what it is.
        path.write_bytes(data)
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # A write that fails must not touch the target.
        draft = Path(folder, target.name)
        draft.write_bytes(data)
        shutil.copymode(target, draft)
        draft.replace(target)


def _beside(path: Path, data: bytes) -> str:
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f"{path.stem}-", suffix=path.suffix, delete=False) as file:
        file.write(data)
    return file.name
