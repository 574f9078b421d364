"""The rules of TUF 1.0, section 5.3, for the versions of the fleet's keys."""

import pytest

from modeldrop.protocol.trust import Admins, Chain
from rigs.admins import fleet_keys, keys_in, signed


@pytest.fixture
def story(tmp_path):
    """The admins go from a to b to c, and each version revokes a key of its own."""
    a, b, c = keys = keys_in(tmp_path, "a", "b", "c")
    steps = [([a], [a]), ([b], [a, b]), ([b], [b]), ([c], [b, c])]
    return keys, [
        (n, signed(fleet_keys(n, admins, revoke=[str(n)]), *signers))
        for n, (admins, signers) in enumerate(steps, 1)
    ]


def from_(key):
    return Chain(Admins.of([key.private.public_key()], 1))


def test_chain_is_walked_in_any_order_and_stops_at_a_gap(story):
    (a, _, c), versions = story
    chain = from_(a).walk(reversed(versions))
    assert (chain.version, list(chain.admins.keys), chain.revoked) == (4, [c.id], set("1234"))
    assert from_(a).walk(versions[:2] + versions[3:]).version == 2
    assert from_(a).walk(versions[1:]).version == 0


def test_board_that_is_set_up_later_starts_where_its_own_admins_signed(story):
    (_, b, _), versions = story
    assert list(from_(b).walk(versions).envelopes()) == [2, 3, 4]
    assert from_(b).walk([(1, b"junk"), *versions[1:]]).version == 0


def test_admin_who_was_removed_cannot_go_on_with_the_chain(story):
    (a, _, _), versions = story
    chain = from_(a).walk(versions)
    assert chain.walk((n, signed(fleet_keys(n, [a]), a)) for n in range(1, 7)) == chain


def test_board_that_names_its_version_cannot_be_forked_by_an_earlier_admin(tmp_path):
    stolen, b = keys_in(tmp_path, "stolen", "b")
    first, removal = signed(fleet_keys(1, [stolen, b]), b), signed(fleet_keys(2, [b]), b)
    offered = [(1, first), (2, signed(fleet_keys(2, [stolen]), stolen)), (2, removal)]
    assert list(from_(b).walk(offered).admins.keys) == [stolen.id]
    pinned = Chain(Admins.of([b.private.public_key()], 1, since=2))
    assert pinned.walk(offered).envelopes() == {2: removal}
