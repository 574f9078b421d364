"""Packets out of a stream of bytes, with no socket."""

import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.decoder import BUFFER_BYTES, Decoder

NOISE = bytes(range(251)) * 5000
LIMIT = 3 * BUFFER_BYTES


def decoded(stream, chunk_bytes, limit=LIMIT):
    decoder, packets, stream = Decoder(True, limit), [], memoryview(stream)
    while stream:
        count = min(chunk_bytes, len(stream), len(decoder.space()))
        assert count
        decoder.space()[:count], stream = stream[:count], stream[count:]
        decoder.advance(count)
        packets += iter(decoder.next, None)
    assert not decoder.is_midway
    return packets


def publish(payload, props=b""):
    return codec.publish_head("t", len(payload), 7, False, props) + payload


sizes = st.builds(max, st.just(0), st.integers(-12, 3)) | st.builds(
    sum, st.tuples(st.sampled_from([BUFFER_BYTES, LIMIT, 100_000]), st.integers(-12, 3))
)


@given(st.lists(sizes, max_size=4), st.integers(5000, 2 * BUFFER_BYTES))
def test_payloads_around_the_buffers_size_and_the_limit_arrive_whole_or_marked(sent, chunk_bytes):
    stream = b"".join(publish(NOISE[:size]) + codec.puback(9) + b"\xd0\0" for size in sent)
    packets = decoded(stream, chunk_bytes)
    assert packets[1::3] == [(9, 0)] * len(sent) and packets[2::3] == [b"\xd0\0"] * len(sent)
    for message, size in zip(packets[::3], sent, strict=True):
        whole = (NOISE[:size], 0) if size <= LIMIT else (NOISE[:512], size)
        assert (message.payload, message.discarded_bytes) == whole


def test_message_with_endless_properties_is_marked_and_the_next_one_is_read():
    props = codec.properties(user={str(n): "x" * 60_000 for n in range(6)})
    first, second = decoded(publish(b"job", props) + publish(b"next"), 70_000)
    assert first.packet_id == 7 and first.discarded_bytes and second.payload == b"next"


@pytest.mark.parametrize(("limit", "most_bytes"), [(16 << 20, 9 << 20), (1000, 1 << 20)])
def test_large_payload_is_held_once_or_not_at_all(limit, most_bytes):
    stream = publish(bytes(8 << 20))
    tracemalloc.start()
    try:
        decoded(stream, 1 << 20, limit)
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()
