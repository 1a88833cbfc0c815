"""`heedful flash-attn`, in virtual environments of the tests' own that see this one's packages."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from heedful.compat import _import_hook

HERE = Path(__file__).parent
FOUND = """
from importlib import metadata, util
print(util.find_spec("flash_attn") is not None, [each.version for each in metadata.distributions(name="flash-attn")])
"""


class Environment:
    def __init__(self, folder, **options):
        venv.create(folder, symlinks=True, **options)
        self.folder, self.packages = folder, Path(sysconfig.get_path("purelib", vars={"base": folder}))
        paths = [str(Path(path).absolute()) for path in sys.path]
        (self.packages / "outer.pth").write_text(f"import site; list(map(site.addsitedir, {paths!a}))\n")

    def run(self, *words, code=0):
        done = subprocess.run([self.folder / "bin/python", *words], cwd=self.folder, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        assert "Error processing line" not in done.stderr
        return (done.stderr if code else done.stdout).strip()

    def switch(self, *words, code=0):
        return self.run("-m", "heedful", "flash-attn", *words, code=code)


def enabled_environment(folder, *distributions):
    for distribution in distributions:
        if place := _import_hook.real_installation(distribution):
            pytest.skip(f"{distribution} is installed, at {place}")
    environment = Environment(folder)
    environment.switch("enable")
    return environment


@pytest.fixture
def enabled(tmp_path):
    return enabled_environment(tmp_path, "flash_attn", "flash_attn_3")


def test_it_can_be_undone(enabled):
    assert enabled.run("-c", FOUND) == "True ['2.7.4']"
    assert enabled.switch("enable").count("heedful, as version") == 2
    assert enabled.switch("disable").startswith("Disabled")
    assert enabled.run("-c", FOUND) == "False []"
    assert [each.name for each in enabled.packages.iterdir()] == ["outer.pth"]
    assert enabled.switch("disable") == enabled.switch("status")


def test_other_programs_do_not_pay_for_it(enabled):
    assert enabled.run("-c", "import sys; print({'heedful', 'numpy', 'torch'} & set(sys.modules))") == "set()"


def test_the_modules_and_the_metadata(enabled):
    program = """
from importlib import metadata, util
import flash_attn, flash_attn_interface
from heedful._measure.peers import PEERS
from heedful.compat import bert_padding, flash_attn as two, flash_attn_3 as three, rotary
assert flash_attn.flash_attn_func is flash_attn.flash_attn_interface.flash_attn_func is two.flash_attn_func
assert flash_attn_interface.flash_attn_func is three.flash_attn_func

from flash_attn.bert_padding import unpad_input
from flash_attn.layers.rotary import RotaryEmbedding
from flash_attn.ops.triton.rotary import apply_rotary
from flash_attn_3.flash_attn_interface import flash_attn_combine
assert (unpad_input, flash_attn_combine) == (bert_padding.unpad_input, three.flash_attn_combine)
assert (RotaryEmbedding, apply_rotary) == (rotary.RotaryEmbedding, rotary.apply_rotary)
assert util.find_spec("flash_attn.modules") is None

assert flash_attn.__version__ == metadata.version("flash-attn") == metadata.version("flash_attn")
assert metadata.packages_distributions()["flash_attn_interface"] == ["flash_attn_3"]
print(next(peer for peer in PEERS if peer.name == "fa3").why_missing())
"""
    assert enabled.run("-c", program) == "flash_attn_interface is heedful's own drop-in here"


def test_pip_installs_the_real_one_over_it(enabled, tmp_path):
    pytest.importorskip("pip")
    with zipfile.ZipFile(tmp_path / "flash_attn-2.8.3-py3-none-any.whl", "w") as wheel:
        wheel.writestr("flash_attn/__init__.py", "real = True")
        info = "flash_attn-2.8.3.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: flash_attn\nVersion: 2.8.3\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    enabled.run("-m", "pip", "--isolated", "install", "--no-index", "--find-links", tmp_path, "flash-attn")
    assert enabled.run("-c", FOUND) == "True ['2.8.3']"
    assert enabled.run("-c", "import flash_attn; print(flash_attn.real)") == "True"
    assert "No module named 'flash_attn.layers'" in enabled.run("-c", "import flash_attn.layers", code=1)
    assert str(enabled.packages / "flash_attn") in enabled.switch("status")


def test_an_editable_installation_wins_though_its_finder_comes_later(enabled, tmp_path):
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/flash_attn.py").write_text("real = True")
    program = """
import sys
from importlib.machinery import PathFinder
class Editable:
    def find_spec(name, path, target=None):
        return PathFinder.find_spec(name, ["checkout"])
sys.meta_path.append(Editable)
import flash_attn
print(flash_attn.real)
"""
    assert enabled.run("-c", program) == "True"


def test_a_real_installation_that_is_broken_is_not_hidden(enabled):
    (enabled.packages / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    assert "undefined symbol" in enabled.run("-c", "import flash_attn", code=1)


def test_it_is_harmless_once_heedful_is_gone(enabled):
    switch = enabled.packages / "heedful_flash_attn.pth"
    switch.write_text(switch.read_text().replace("_import_hook.py", "uninstalled.py"))
    assert enabled.run("-c", FOUND) == "False []"
    assert "enable it again" in enabled.switch("status")


def test_it_can_be_enabled_for_one_user(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path / "home"))
    monkeypatch.delenv("PYTHONNOUSERSITE", raising=False)
    environment = Environment(tmp_path / "shared", system_site_packages=True)  # Only such a one reads a user's folder.
    before = environment.run("-c", FOUND)
    assert environment.switch("enable", "--user").startswith(f"Enabled by {tmp_path / 'home'}")
    assert environment.run("-c", FOUND).startswith("True")
    environment.switch("disable")
    assert environment.run("-c", FOUND) == before


def test_a_virtual_environment_has_no_users_folder(tmp_path):
    assert "--user: this Python reads no" in Environment(tmp_path).switch("enable", "--user", code=2)


def run_models(environment, *words):
    pytest.importorskip("transformers")
    environment.run(HERE / "flash_attention_models.py", *words)


def test_transformers_gives_the_logits_of_eager(enabled):
    run_models(enabled, "cpu", "flash_attention_2", "flash_attention_3")


@pytest.mark.gpu
def test_transformers_gives_the_logits_of_eager_on_a_gpu(tmp_path):
    run_models(enabled_environment(tmp_path, "flash_attn"), "cuda", "flash_attention_2")


def test_diffusers_flash_back_end(enabled):
    pytest.importorskip("diffusers")
    program = """
import torch, heedful
from diffusers.models.attention_dispatch import dispatch_attention_fn
q, k, v = torch.randn(3, 2, 40, 2, 64, dtype=torch.float16)
print(torch.equal(dispatch_attention_fn(q, k, v, backend="flash"), heedful.attention(q, k, v)))
"""
    assert enabled.run("-c", program) == "True"
