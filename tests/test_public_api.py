from pathlib import Path

from tests.support import public_api

PINNED = Path(__file__).with_name("public_api.txt")


def test_the_public_api_is_what_was_promised():
    pinned, current = set(PINNED.read_text().splitlines()), set(public_api.facts())
    assert not pinned - current, "programs that use these would break"
    assert not current - pinned, "to promise these: python -m tests.support.public_api"
