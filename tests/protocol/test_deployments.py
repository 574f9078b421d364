"""Which claim wins, what a device does about it, and the table of phases."""

import base64
import contextlib
import json
from dataclasses import replace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from modeldrop.device.model import desired as policy
from modeldrop.device.model.state import Installed, ModelState, ProbationLeft
from modeldrop.protocol.deployment import Deployment, winner
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.phases import REFUSED, SERVING, Phase, Trigger, advance
from modeldrop.protocol.release import File, Piece, decode_index, encode_index
from modeldrop.protocol.signed import admit
from modeldrop.protocol.signing import TrustedKey, key_id, sign, verify

SIGNERS = [Ed25519PrivateKey.from_private_bytes(bytes([n]) * 32) for n in (1, 2)]
KEYS = {key_id(key.public_key()): TrustedKey(key.public_key()) for key in SIGNERS}
TARGETS = ("all", "groups/g", "devices/d")


def claim(target="all", sequence=1, release="a", signer=0, **fields):
    deployment = Deployment(
        target=target, model="m", sequence=sequence, release=release * 64, version=release, **fields
    )
    return verify(sign(deployment, SIGNERS[signer]), target=target, model="m", keys=KEYS)


claims = st.builds(
    claim,
    target=st.sampled_from([*TARGETS, "groups/other"]),
    sequence=st.integers(1, 4),
    release=st.sampled_from("abc"),
    signer=st.integers(0, 1),
    pin=st.booleans(),
    action=st.sampled_from(["serve", "serve", "remove", "withdraw"]),
)


def obeyed(arrivals):
    kept = ()
    for arrival in arrivals:
        kept = admit(kept, arrival) or kept
    return winner(kept, TARGETS)


@given(st.lists(claims, max_size=6), st.randoms())
def test_neither_order_nor_replay_changes_the_winner(arrivals, random):
    assert obeyed(random.sample(arrivals * 2, 2 * len(arrivals))) == obeyed(arrivals)


def test_narrowest_pin_wins_then_the_newest_then_the_narrowest():
    ranked = [
        claim("devices/d", 1, pin=True),
        claim("groups/g", 2, pin=True),
        claim("all", 9),
    ]
    assert [obeyed(ranked[n:]) for n in range(3)] == ranked
    assert obeyed([claim("all", 5), claim("groups/g", 5)]).deployment.target == "groups/g"
    assert obeyed([claim("all", 6), claim("groups/g", 5)]).deployment.target == "all"
    assert obeyed([ranked[0], ranked[2], claim("devices/d", 3, action="withdraw")]) == ranked[2]


@given(st.lists(st.sampled_from(Trigger), max_size=20))
def test_no_run_of_events_serves_an_untested_release_or_revives_a_refused_one(triggers):
    path = [Phase.FETCHING]
    for trigger in triggers:
        before, after = path[-1], advance(path[-1], trigger)
        assert after == before or before not in REFUSED
        assert after == before or trigger != Trigger.STALLED
        if trigger == Trigger.RESTARTED:
            assert (after in SERVING) == (before in SERVING)
        if after in REFUSED and after != before:
            assert (after == Phase.ROLLED_BACK) == (before in SERVING)
        if after != before:
            path.append(after)
        if after in SERVING and before not in SERVING:
            assert path[-5:-1] == ["fetching", "testing", "tuning", "shadowing"]


@given(st.lists(st.tuples(claims, st.booleans(), st.booleans()), max_size=8))
def test_device_settles_and_tries_no_refused_release_twice(story):
    state, kept = ModelState(), ()
    for arrival, is_sound, on_probation in story:
        kept = admit(kept, arrival) or kept
        state, wanted = state.with_claim(arrival), winner(kept, TARGETS)
        before, step = state.serving, policy.next_step(state, wanted)
        if isinstance(step, policy.Install) and is_sound:
            label = step.attempt().model_dump(include={"release", "version", "target", "sequence"})
            trial = ProbationLeft(seconds=1, jobs=1) if on_probation else None
            new = Installed(**label, key_id=wanted.key_id, variants=(), interface={}, trial=trial)
            state = state.with_installed(new)
            assert before is None or state.installed[1] == before
        elif isinstance(step, policy.Install):
            state = state.with_refusal(step.attempt().after(Trigger.FAILED))
            assert state.serving == before
        elif isinstance(step, policy.Relabel):
            label = wanted.deployment.model_dump(include={"release", "target", "sequence"})
            state = state.with_changed(**label, key_id=wanted.key_id)
        elif step:
            state = state.replace(installed=())
        assert policy.next_step(state, wanted) is None and len(state.installed) <= 3
        assert ModelState.decode(state.encode()) == state


@given(st.data())
def test_damaged_envelope_is_refused_or_says_the_same(data):
    genuine = claim()
    envelope = bytearray(sign(genuine.deployment, SIGNERS[0]))
    at = data.draw(st.integers(0, len(envelope)))
    envelope[at : at + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    with contextlib.suppress(Rejected):
        read = verify(bytes(envelope), target="all", model="m", keys=KEYS)
        # In DSSE a signature's key id is a hint that nothing signs. It is kept as it came.
        assert replace(read, signatures=genuine.signatures) == genuine
        assert [each["sig"] for each in read.signatures] == [genuine.signatures[0]["sig"]]


def test_envelope_from_another_dsse_signer_with_a_later_field_is_read():
    kind = b"application/vnd.modeldrop.deployment+json"
    body = b'{"target": "all", "model": "m", "sequence": 7, "action": "remove", "later": "???>>>"}'
    signature = SIGNERS[1].sign(b"DSSEv1 41 %b %d %b" % (kind, len(body), body))
    envelope = {
        "payloadType": kind.decode(),
        "payload": base64.urlsafe_b64encode(body).decode(),
        "signatures": [{"sig": base64.urlsafe_b64encode(signature).decode()}],
    }
    read = verify(json.dumps(envelope).encode(), target="all", model="m", keys=KEYS)
    assert (read.deployment.sequence, read.payload, read.key_id) == (7, body, list(KEYS)[1])


@given(
    st.sampled_from([0, 1, 2, 1706, 1707]),
    st.integers(1, 61_440),
    st.binary(min_size=1, max_size=40),
)
def test_index_round_trips_and_one_that_does_not_add_up_is_refused(count, size, junk):
    pieces = [Piece(f"{n:064x}", n * size, size) for n in range(count)]
    file, blobs = File(sha256="0" * 64, size=count * size, index=()), encode_index(pieces)
    assert decode_index(file, blobs) == pieces and all(len(blob) <= 61_440 for blob in blobs)
    with contextlib.suppress(Rejected):
        assert sum(piece.size for piece in decode_index(file, [*blobs, junk])) == file.size
