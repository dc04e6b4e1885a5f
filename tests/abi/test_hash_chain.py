"""What the hash covers and ignores, and the guards against an unnoticed change."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from ort_bridge._c import ffi, host
from ort_bridge.abi import derive
from ort_bridge.abi.header import hash_chain, items
from ort_bridge.abi.record import host_records
from ort_bridge.errors import AbiMismatchError
from tests.support import headers, packages

ROOT = Path(__file__).parents[2]
HASHES = [record.hash for record in host_records()]
BREAKING = [kind for kind in headers.EDITS if kind != "other_major"]


def test_what_derives_from_the_header_is_current():
    files = derive.derived_files(ROOT)
    assert [path for path, text in files.items() if path.read_text() != text] == []
    assert hash_chain(items(headers.CURRENT), 1) == HASHES


def test_the_released_versions_are_frozen_as_they_were():
    versions = json.loads((ROOT / derive.LOCK).read_text())["versions"]
    frozen = {name: entry["hash"][:16] for name, entry in versions.items() if entry["frozen"]}
    assert frozen == {"1.0": "3b2a2f8d444a27ea", "1.1": "fbb849a5eea3c1d9"}


def test_the_host_fills_every_slot():
    fields = ffi.typeof("OrtbProviderHost").fields
    assert all(getattr(host, name) for name, field in fields if field.type.kind == "function")


def test_comments_and_parameter_names_do_not_count():
    header = headers.CURRENT.replace(headers.FREE, "/* a; b { */ void (* free)(void *block) ;")
    assert hash_chain(items(header), 1) == HASHES


def test_an_appended_slot_leaves_earlier_hashes_alone():
    *earlier, newest = hash_chain(items(headers.edited("newer_minor")), 1)
    assert earlier == HASHES
    assert newest not in HASHES


@pytest.mark.parametrize("kind", BREAKING)
def test_an_edited_header_does_not_compile_under_the_old_hash(kind, tmp_path):
    source = tmp_path / "empty.c"
    source.write_text('#include "ortb.h"\n')
    with pytest.raises(subprocess.CalledProcessError) as raised:
        packages.compile_library(source, headers.edited(kind), tmp_path / "library.so")
    assert "ortb.h was edited" in raised.value.stderr


def test_the_lock_refuses_a_change_to_a_frozen_version_and_allows_an_addition(tmp_path):
    for relative in (derive.HEADER, derive.LOCK):
        (tmp_path / relative).parent.mkdir(parents=True)
    (tmp_path / derive.LOCK).write_text(derive.derived_files(ROOT, freeze=True)[ROOT / derive.LOCK])
    (tmp_path / derive.HEADER).write_text(headers.edited("extra_slot"))
    with pytest.raises(AbiMismatchError, match=r"(?s)1\.0 is frozen.*\+ OrtbProviderHost\.murmur"):
        derive.derived_files(tmp_path)

    (tmp_path / derive.HEADER).write_text(headers.edited("newer_minor"))
    versions = json.loads(derive.derived_files(tmp_path)[tmp_path / derive.LOCK])["versions"]
    assert [entry["frozen"] for entry in versions.values()] == [True] * len(HASHES) + [False]


def replaced(old, new):
    assert headers.CURRENT.count(old) == 1
    return headers.CURRENT.replace(old, new)


def test_making_a_function_variadic_changes_the_hash():
    header = replaced(headers.FREE, "void (*free)(void *memory, ...);")
    assert hash_chain(items(header), 1) != HASHES


LIMITS = "/* Limits and markers. */"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (LIMITS, "enum { ORTB_FIRST, ORTB_SECOND };"),
        (LIMITS, "#define ORTB_LIMIT 7"),
        (LIMITS, "typedef union OrtbEither { int32_t a; float b; } OrtbEither;"),
        (LIMITS, "void ortb_function(int32_t a);"),
        (LIMITS, "typedef long OrtbWide;"),
        (headers.FREE, f"ORTB_SINCE(1) void (*x)(void);{headers.FREE}"),
        ("} OrtbSettings;", "int32_t a, b; } OrtbSettings;"),
        ("} OrtbSettings;", "int32_t a : 3; } OrtbSettings;"),
        ("} OrtbOptionSpec;", "ORTB_SINCE(1) int32_t in_padding; } OrtbOptionSpec;"),
        ("    uint64_t stream; ", "ORTB_SINCE(1) int32_t in_padding; uint64_t stream;"),
    ],
)
def test_what_the_hash_would_not_cover_is_refused(old, new):
    with pytest.raises(ValueError, match=r"ortb\.h"):
        items(replaced(old, new))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize("kind", [None, "retyped_parameter", "retyped_typedef"])
def test_the_stamp_guards_cpp_too(kind):
    header = headers.edited(kind) if kind else headers.CURRENT
    command = ["c++", "-std=c++11", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-xc++", "-"]
    command.append("-Wno-unused-function")  # Clang's, for a header that is compiled by itself
    done = subprocess.run(command, input=header, capture_output=True, text=True)
    assert "ortb.h was edited" in done.stderr if kind else done.returncode == 0, done.stderr
