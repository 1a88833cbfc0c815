"""The README's Python runs, and the commands of the README and the manual name things that exist."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import heedful
from heedful import cli

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"


def blocks(page, *languages):
    """Each block's code, after as many empty lines as put it at its place in the page."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, each.start(2)) + each[2] for each in found if each[1] in languages]


def commands():
    for page in [README, *sorted(ROOT.glob("docs/*.md"))]:
        for block in blocks(page, "sh", "bash"):
            for line in re.split(r"\n|&&", block.replace("\\\n", " ")):
                if words := shlex.split(line, comments=True):
                    yield pytest.param(words, id=f"{page.stem}: {' '.join(words)}")


def test_the_python_blocks_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = blocks(README, "python"), {"__name__": "__main__"}
    assert code
    for block in code:
        exec(compile(block, README, "exec"), names)
    heedful.check_errors()


def test_ci_runs_the_shell_block():
    """A test cannot run `make test` itself."""
    (block,) = blocks(README, "sh", "bash")
    lines = [words for line in block.splitlines() if (words := shlex.split(line, comments=True))]
    in_ci = (ROOT / ".ci/run").read_text().splitlines()[-1].split()
    assert lines
    assert all(set(words) <= set(in_ci) for words in lines)


@pytest.mark.parametrize("words", list(commands()))
def test_a_command_is_valid(words, monkeypatch):
    """Builds, installations and benchmarks take minutes, so they are checked short of running."""
    while re.match(r"\w+=", words[0]):
        words = words[1:]
    program, *arguments = words
    if Path(program).name == "heedful":
        for command in cli.COMMANDS.values():
            monkeypatch.setattr(command, "execute", lambda _: 0)
        assert cli.main(arguments) == 0
    elif program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
    elif program.startswith("tests/"):
        assert os.access(ROOT / program, os.X_OK)
    elif program.startswith("build/"):
        projects = [*ROOT.glob("examples/*/CMakeLists.txt"), *ROOT.glob("tests/*/CMakeLists.txt")]
        assert any(re.search(rf"add_executable\({Path(program).name}\s", project.read_text()) for project in projects)
    else:
        assert Path(program).name in ("cd", "cmake", "git", "pip", "python", "python3", "source", "torchrun", "vllm")

    line = " ".join(arguments)
    for path in re.findall(r"\b(?:examples|tools|tests)/[\w./]+", line):
        assert (ROOT / path).exists()
    for extra in re.findall(r"\w+", " ".join(re.findall(r"\[(.*?)\]", line) if program == "pip" else [])):
        assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
    for option in re.findall(r"(?:-D|cmake\.define\.)(HEEDFUL_\w+)", line):
        assert f"({option} " in (ROOT / "CMakeLists.txt").read_text()
