"""Topics and packets, against paho's reading of the same bytes where it has one."""

import asyncio
import contextlib
import socket

from hypothesis import given
from hypothesis import strategies as st
from paho.mqtt.client import topic_matches_sub
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from modeldrop.config.settings import Config, Endpoint
from modeldrop.protocol import topics
from modeldrop.transport.mqtt import codec
from modeldrop.transport.mqtt.connect import ClientOptions
from modeldrop.transport.mqtt.connection import Link

CONNACK = b"\x20\x03\0\0\0"
names = st.text("aZ7._-", min_size=1, max_size=64).filter(topics.is_name)
targets = st.just("all") | names.map(topics.device_target) | names.map(topics.group_target)
words = st.text("aZ7 /$é猫😀", max_size=9)


@given(st.sampled_from(["modeldrop", "a/devices/b"]), targets, names, st.none() | words)
def test_topic_parses_to_what_built_it(prefix, target, model, tail):
    space = topics.Topics(prefix)
    topic = space.infer(target, model, tail)
    assert space.parse(topic) == (target, "infer", model, tail) and topics.is_publishable(topic)
    assert topics.Topics(prefix + "x").parse(topic) is None


@given(st.text(), st.sampled_from(["", "p/", "p/devices/", "p/all/", "p/blobs/"]))
def test_any_topic_parses_or_is_foreign_and_no_name_is_a_path(text, start):
    address = topics.Topics("p").parse(start + text)
    assert address is None or "/" not in address.model
    assert not topics.is_name(text) or not (set(text) & set("/+#\n\0") or text.startswith("."))


@given(
    st.lists(st.sampled_from(["a", "b", "", "+"]), min_size=1, max_size=4),
    st.booleans(),
    st.lists(st.sampled_from(["a", "b", ""]), min_size=1, max_size=5),
)
def test_filter_matches_as_pahos_does(levels, open_ended, topic):
    wanted, topic = "/".join(levels + ["#"] * open_ended), "/".join(topic)
    assert (topics.wildcard_levels(wanted, topic) is not None) == topic_matches_sub(wanted, topic)


@given(st.binary(max_size=20), words, st.integers(1, 2**32 - 1), st.dictionaries(words, words))
def test_paho_reads_the_properties_that_we_write(correlation, reply, expiry_s, user):
    ours = codec.properties(
        correlation=correlation, response_topic=reply, expiry_s=expiry_s, user=user
    )
    theirs = Properties(PacketTypes.PUBLISH)
    head = codec.publish_head("t", 0, 0, False, ours)
    theirs.unpack(head[head.index(b"\0\1t") + 3 :])
    assert (theirs.CorrelationData, theirs.ResponseTopic) == (correlation, reply)
    assert theirs.MessageExpiryInterval == expiry_s
    assert dict(getattr(theirs, "UserProperty", [])) == user


class Listener:
    max_payload_bytes = 300

    def __init__(self):
        self.messages = []
        self.message_arrived = self.messages.append
        self.next_packet_id = lambda: 1
        self.publish_answered = self.request_answered = lambda *_: None


def received(stream, chunk_bytes):
    """The messages that a link makes of these bytes from a broker, and why it then closed."""

    async def receive():
        with socket.create_server(("127.0.0.1", 0)) as server:
            endpoint = Endpoint.parse(f"mqtt://127.0.0.1:{server.getsockname()[1]}")
            listener = Listener()
            opening = asyncio.create_task(
                Link.open(Config(), ClientOptions(endpoint, "c"), True, listener)
            )
            await asyncio.sleep(0)
            with server.accept()[0] as broker, contextlib.suppress(OSError):
                broker.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                broker.sendall(CONNACK)
                link = await opening
                link.start()
                for at in range(0, len(stream), chunk_bytes):
                    broker.sendall(stream[at : at + chunk_bytes])
                    await asyncio.sleep(0)
                    await asyncio.sleep(0)
                broker.shutdown(socket.SHUT_WR)
                await link.closed
            return listener.messages, await link.closed

    bugs = []
    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(lambda _, context: bugs.append(context))
        outcome = runner.run(asyncio.wait_for(receive(), 30))
    assert not bugs
    return outcome


def packet(topic, payload, packet_id, user):
    props = Properties(PacketTypes.PUBLISH)
    props.PayloadFormatIndicator, props.ContentType, props.SubscriptionIdentifier = 1, "x", 200
    for pair in user.items():
        props.UserProperty = pair
    packed = props.pack()
    start = codec.read_length(memoryview(packed), 0, len(packed))[1]
    return codec.publish_head(topic, len(payload), packet_id, False, packed[start:]) + payload


payloads = st.builds(lambda unit, count: unit * count, st.binary(max_size=4), st.integers(0, 200))
messages = st.lists(
    st.tuples(words, payloads, st.integers(0, 65535), st.dictionaries(words, words, max_size=2)),
    max_size=5,
)


@given(messages, st.integers(1, 900))
def test_messages_arrive_whole_however_the_stream_is_cut_and_oversize_ones_are_marked(sent, chunk):
    got, why = received(b"".join(packet(*message) for message in sent), chunk)
    assert why == "the broker closed the connection"
    for message, (topic, payload, packet_id, user) in zip(got, sent, strict=True):
        assert (message.topic, message.packet_id, message.user or {}) == (topic, packet_id, user)
        if len(payload) > Listener.max_payload_bytes:
            assert message.discarded_bytes == len(payload) and payload.startswith(message.payload)
        else:
            assert (message.payload, message.discarded_bytes) == (payload, 0)


@given(messages, st.integers(0, 60), st.binary(min_size=1, max_size=12))
def test_damaged_stream_ends_the_connection_and_raises_nothing(sent, at, junk):
    stream = b"".join(packet(*message) for message in sent)
    got, why = received(stream[:at] + junk + stream[at + len(junk) :], 64)
    assert why and all(
        len(m.payload) <= Listener.max_payload_bytes or m.discarded_bytes for m in got
    )
