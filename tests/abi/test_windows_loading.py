"""What Windows' loader gets to see of a provider, and where it looks for the provider's DLLs."""

import os
import shutil
import sys

import pytest

from ort_bridge._system.libraries import path_for_onnxruntime
from ort_core.errors import AbiMismatchError, ProviderUnavailableError
from ort_core.providers.loading import load_library
from tests.support import headers
from tests.support.cross import compile_object, link_dll, zig

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows' loader")

MSVC = "x86_64-pc-windows-msvc"
# The provider's version is what VERSION returns. Its DllMain makes a folder in the working one.
PROVIDER = """
__declspec(dllimport) int CreateDirectoryA(const char *path, void *security);

static const OrtbProviderHost *host;
static void never(void) {}
static OrtbProvider table = {
    ORTB_PROVIDER_STAMP, .name = "acme", .create = (void *)never, .claim = (void *)never,
    .compile = (void *)never, .run = (void *)never, .release = (void *)never,
    .destroy = (void *)never,
};
ORTB_DEFINE_PROVIDER(table, host);

int DllMain(void *module, unsigned reason, void *reserved) {
    if (reason == 1) {
        CreateDirectoryA("mark", 0);
        table.version = VERSION();
    }
    return 1;
}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The provider's, which is not the working folder."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "f\u00fcr \u4e2d").mkdir()
    return folder


def helper(path, result, *imports, target=MSVC):
    """A DLL with one function, named as the file is. Returns its import library."""
    text = "".join(f"const char *{each.stem}(void);" for each in imports)
    text += f"__declspec(dllexport) const char *{path.stem}(void) {{ return {result}; }}"
    link_dll(path, compile_object(text, target, path.with_suffix(".o")), *imports)
    return path.with_suffix(".lib")


@pytest.fixture(scope="module")
def kernel32(tmp_path_factory):
    path = tmp_path_factory.mktemp("imports") / "kernel32.lib"
    (exports := path.with_suffix(".def")).write_text("LIBRARY kernel32\nEXPORTS CreateDirectoryA\n")
    zig("lld-link", "/lib", "/machine:x64", f"/def:{exports}", f"/out:{path}")
    return path


@pytest.fixture
def provider(folder, kernel32):
    def build(needed=None, header=headers.CURRENT):
        version = f"#define VERSION {needed.stem}" if needed else '#define VERSION() "1"'
        declared = f"const char *{needed.stem}(void);" if needed else ""
        made = compile_object(f"{header}\n{version}\n{declared}{PROVIDER}", MSVC, folder / "acme.o")
        libraries = [kernel32, needed] if needed else [kernel32]
        return link_dll(folder / "acme.dll", made, *libraries, entry="/entry:DllMain")

    return build


def test_the_dllmain_of_a_matching_provider_leaves_its_mark(provider):
    assert load_library("acme", provider()).table.name == "acme"
    assert os.path.exists("mark")


@pytest.mark.parametrize("kind", ["extra_slot", "newer_minor", "other_major", "no_record"])
def test_a_mismatch_is_refused_before_dllmain(provider, kind):
    unnamed = headers.CURRENT.replace('".ortb"', '".other"')
    library = provider(header=unnamed if kind == "no_record" else headers.released(kind))
    with pytest.raises(AbiMismatchError, match=r"(?s)was not loaded.*acme\.dll"):
        load_library("acme", library)
    assert not os.path.exists("mark")


def test_a_name_without_an_ending_does_not_load_the_dll_beside_it(provider, folder):
    checked = provider().rename(folder / "acme")
    helper(folder / "acme.dll", "0")
    assert load_library("acme", checked).table.name == "acme"


def plant(name, tmp_path, monkeypatch):
    """Puts the DLL in the working folder and in one on PATH."""
    (listed := tmp_path / "listed").mkdir()
    monkeypatch.setenv("PATH", str(listed), prepend=os.pathsep)
    imports = helper(listed / f"{name}.dll", '"planted"')
    shutil.copy(listed / f"{name}.dll", tmp_path)
    return imports


def test_dependencies_and_theirs_come_from_beside_it(provider, folder, name, tmp_path, monkeypatch):
    plant(name, tmp_path, monkeypatch)
    inner = helper(folder / f"{name}.dll", '"beside"')
    outer = helper(folder / f"{name}2.dll", f"{name}()", inner)
    assert load_library("acme", provider(outer)).table.version == "beside"


@pytest.mark.parametrize("direct", [True, False])
def test_one_elsewhere_is_not_used_but_named(provider, folder, name, tmp_path, monkeypatch, direct):
    needed, user = plant(name, tmp_path, monkeypatch), "acme"
    if not direct:
        needed, user = helper(folder / f"{name}2.dll", f"{name}()", needed), f"{name}2"
    library = provider(needed)
    with pytest.raises(ProviderUnavailableError) as raised:
        load_library("acme", library)
    assert f": {user}.dll needs {name}.dll, which is neither in {folder} nor" in str(raised.value)
    assert "kernel32" not in str(raised.value) and not os.path.exists("mark")
    with os.add_dll_directory(tmp_path / "listed"):
        assert load_library("acme", library).table.version == "planted"


def test_a_dependency_for_another_processor_or_a_damaged_one_is_named(provider, folder, name):
    path = folder / f"{name}.dll"
    library = provider(helper(path, "0"))
    helper(path, "0", target="aarch64-pc-windows-msvc")
    with pytest.raises(ProviderUnavailableError, match=f"{path.name}, which .* Windows on arm64"):
        load_library("acme", library)
    path.write_bytes(b"MZ")
    with pytest.raises(ProviderUnavailableError, match=f"{path.name}, which is damaged"):
        load_library("acme", library)


def test_onnxruntime_is_given_a_path_that_the_code_page_can_spell(tmp_path):
    (library := tmp_path / "\u4e2d\u0915.dll").touch()  # no code page but UTF-8 has both
    assert path_for_onnxruntime(tmp_path / "a b.dll") == str(tmp_path / "a b.dll")
    short = path_for_onnxruntime(library)
    assert short.isascii() and library.samefile(short)
    library.unlink()  # and so it has no short name
    with pytest.raises(ProviderUnavailableError, match=r"code page.*path of ASCII letters"):
        path_for_onnxruntime(library)
