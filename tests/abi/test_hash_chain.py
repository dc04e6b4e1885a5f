"""What the hash covers and ignores, and the guards against an unnoticed change."""

import json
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
BREAKING = [kind for kind in headers.EDITS if kind not in ("newer_minor", "other_major")]


def test_what_derives_from_the_header_is_current():
    files = derive.derived_files(ROOT)
    assert [path for path, text in files.items() if path.read_text() != text] == []
    assert hash_chain(items(headers.CURRENT), 1) == HASHES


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


def test_a_slot_in_the_middle_changes_the_hash_even_when_marked_as_new():
    header = headers.CURRENT.replace(headers.FREE, f"ORTB_SINCE(1) void (*x)(void);{headers.FREE}")
    assert hash_chain(items(header), 1)[0] != HASHES[0]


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
