"""Whatever was published before, devices end up ranking entries as the file does."""

from hypothesis import given
from hypothesis import strategies as st

from modeldrop.fleet.broker.view import UnverifiedDeployment
from modeldrop.fleet.plan.ranking import Memberships, Position, outranked
from modeldrop.protocol.deployment import Deployment, winner
from modeldrop.protocol.topics import narrowness, targets_of

DEVICES = {name: targets_of(name, tuple(name)) for name in ("x", "y", "xy", "yz")}
TARGETS = sorted({target for targets in DEVICES.values() for target in targets})
ENTRY = st.tuples(st.booleans(), st.integers(0, 2), st.none() | st.integers(0, 3))


@given(st.dictionaries(st.sampled_from(TARGETS), ENTRY, min_size=3))
def test_each_device_follows_its_highest_entry_and_a_second_plan_signs_nothing(entries):
    ranked = sorted(entries, key=lambda t: (entries[t][0], narrowness(t), entries[t][1], t))
    before = [Position(target, entries[target][0], entries[target][2]) for target in ranked]
    again = outranked(before, [], Memberships(DEVICES))
    after = [
        own._replace(sequence=10 + number) if own.sequence is None or own.target in again else own
        for number, own in enumerate(before)
    ]
    claims = [
        UnverifiedDeployment(Deployment(model="m", action="remove", **own._asdict()), "")
        for own in after
    ]
    for targets in DEVICES.values():
        if own := [target for target in ranked if target in targets]:
            assert winner(claims, targets).deployment.target == own[-1]
    assert not outranked(after, [], Memberships(DEVICES))


def test_groups_that_share_no_device_are_not_signed_again_for_each_other():
    listed = [Position("groups/x", False, None), Position("groups/z", False, 1)]
    assert not outranked(listed, [], Memberships(DEVICES))
