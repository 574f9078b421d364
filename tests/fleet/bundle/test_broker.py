"""`export` and `import` against Mosquitto, with no device."""

import hashlib
import json

import pytest

from modeldrop.fleet.bundle.file import Bundle, open_bundle, save_bundle
from modeldrop.protocol.errors import ModeldropError, Rejected
from modeldrop.protocol.management import Settings
from modeldrop.protocol.signing import sign
from rigs.broker import Mosquitto
from rigs.bundles import (
    Key,
    actions,
    deployment,
    fleet_keys,
    imported,
    release_of,
    run,
    save_release,
)
from rigs.limits import Limited
from rigs.nginx import Nginx
from rigs.operating import retained
from rigs.releases import with_payload
from rigs.waiting import until

WEIGHTS = hashlib.shake_128(b"weights").digest(300_000)
LIMITS = "max_publishes_per_s = 90\nmax_packet_bytes = 131072\n"
DESIRED = "modeldrop/all/desired/m"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bundle.tar"


@pytest.fixture
def key(fleet):
    return Key(fleet.key)


@pytest.fixture
def put(fleet, path):
    return lambda *options: imported(fleet.broker.url, path, "--no-wait", *options)


def writes(fleet):
    """What was published so far, in order, but for a command's probe of an empty broker."""
    fleet.wire.publish("modeldrop/end", b"x")
    until(lambda: fleet.wire.on("modeldrop/end"))
    messages = [m for m in fleet.wire.messages if "_probe" not in m.topic]
    fleet.wire.messages.clear()
    return [(m.topic.removeprefix("modeldrop/"), m.payload) for m in messages[:-1]]


def contents(path):
    with open_bundle(path) as bundle:
        return {entry.envelope for entry in bundle.entries}, set(bundle.sizes)


def test_import_keeps_its_order_under_a_lease_and_a_second_one_sends_nothing(fleet, path, key, put):
    digest, blobs = release_of(WEIGHTS)
    documents = [deployment(release=digest), Settings(target="all", sequence=1), fleet_keys(1, key)]
    envelopes = [sign(document, key) for document in documents]
    save_bundle(path, envelopes, [*blobs.values(), b"named by nothing"])
    fleet.wire.subscribe("modeldrop/#")
    assert put("--dry-run")["state"] == "planned" and not writes(fleet)
    assert put()["uploaded_bytes"] == sum(map(len, blobs.values()))
    (lease, taken), *sent, (_, cleared) = writes(fleet)
    assert lease.startswith("pending/m/") and taken and not cleared
    assert dict(sent[:-3]) == {f"blobs/m/{name}": data for name, data in blobs.items()}
    topics = ["trust/1", "all/settings", "all/desired/m"]
    assert sent[-3:] == list(zip(topics, envelopes[::-1], strict=True))
    assert set(actions(put()).values()) == {"unchanged"}
    assert all(topic.startswith("pending/") for topic, _ in writes(fleet))

    copy = path.with_name("copy.tar")
    run("export", "-o", copy, "--broker", fleet.broker.url)
    assert contents(copy) == (set(envelopes), set(blobs))

    # Damage is named by `export`, which keeps the good backup, and is repaired by `import`.
    damaged, before = next(iter(blobs)), copy.read_bytes()
    fleet.wire.publish(f"modeldrop/blobs/m/{damaged}", b"other", retain=True)
    with pytest.raises(Rejected, match=f"the files of m v1: blob {damaged} is damaged"):
        run("export", "-o", copy, "--broker", fleet.broker.url)
    assert copy.read_bytes() == before
    done = run("export", "-o", copy, "--broker", fleet.broker.url, "--allow-missing", "--json")
    assert len(json.loads(done.stdout)["missing"]) == 1 and contents(copy)[0] == set(envelopes)
    assert (
        put()["uploaded_bytes"] and retained(fleet, "blobs/m/+")[f"blobs/m/{damaged}"] != b"other"
    )

    # The next release sends only what it changes.
    save_release(path, WEIGHTS + b"a new last layer", key, sequence=2)
    assert 0 < put()["uploaded_bytes"] < len(WEIGHTS) / 3


def test_a_new_signature_goes_ahead_of_the_revocation_of_the_old_one(fleet, path, key, put):
    successor, document = Key(), deployment(release=None, version=None, action="remove")
    fleet.wire.publish(DESIRED, sign(document, key), retain=True)
    revocation = fleet_keys(1, successor, keys=[successor], revoked=[key.id])
    save_bundle(path, [sign(revocation, successor), sign(document, successor)])
    fleet.wire.subscribe("modeldrop/#")
    put()
    _, (topic, envelope), (last, _) = writes(fleet)
    assert (topic, last) == ("all/desired/m", "trust/1")
    assert {each["keyid"] for each in json.loads(envelope)["signatures"]} == {key.id, successor.id}


def test_a_bad_bundle_publishes_nothing(fleet, path, key, put):
    good, blobs = save_release(path, WEIGHTS, key)
    whole = path.read_bytes()
    fleet.wire.subscribe("modeldrop/#")
    for content, words in (
        (whole[:-2000], "cut short"),
        (whole.replace(WEIGHTS[:8], bytes(8)), "altered"),
    ):
        path.write_bytes(content)
        with pytest.raises(Rejected, match=words):
            put()
    for bad, words in (
        (with_payload(good, target="groups/g"), "not that of key"),
        (sign(Settings(target="all", sequence=1)), "nobody has signed it"),
    ):
        save_bundle(path, [good, bad], blobs.values())
        with pytest.raises(Rejected, match=words):
            put("--trust", key.pub)
    assert not writes(fleet)
    assert actions(put("--skip-invalid")) == {
        "m on all": "publish",
        "the settings of all": "invalid",
    }
    assert retained(fleet, "all/#") == {"all/desired/m": good}


def test_a_deployment_needs_its_files_in_the_bundle_or_on_the_broker(fleet, path, key, put):
    first, _ = save_release(path, WEIGHTS, key)
    put()
    again = sign(deployment(2, release=release_of(WEIGHTS)[0]), key)
    save_bundle(path, [again])
    assert actions(put()) == {"m on all": "publish"}
    save_bundle(path, [lost := sign(deployment(3), key)])
    with pytest.raises(Rejected, match="m v3"):
        put()
    assert fleet.wire.retained(DESIRED) == again
    save_bundle(path, [first])
    assert actions(put()) == {"m on all": "outdated"} and fleet.wire.retained(DESIRED) == again
    save_bundle(path, [lost])
    put("--allow-missing")
    assert fleet.wire.retained(DESIRED) == lost


def test_a_prune_or_a_push_during_the_upload_loses_nothing(fleet, path, key, put, monkeypatch):
    _, blobs = save_release(path, WEIGHTS, key)
    newer, pruned, read = sign(deployment(2), key), [], Bundle.read_blob
    fleet.wire.publish(f"modeldrop/blobs/m/{'1' * 64}", b"garbage", retain=True)

    def meanwhile(bundle, digest):
        if not pruned and digest == list(blobs)[-1] and retained(fleet, "pending/m/+"):
            pruned.extend(fleet.client.prune())
            fleet.wire.publish(DESIRED, newer, retain=True)
        return read(bundle, digest)

    monkeypatch.setattr(Bundle, "read_blob", meanwhile)
    assert actions(put()) == {"m on all": "outdated"} and fleet.wire.retained(DESIRED) == newer
    assert [(each.cleared, each.skipped) for each in pruned] == [(0, "a push is running")]


def test_a_bundle_goes_under_the_prefix_and_an_empty_fleet_replaces_no_backup(
    fleet, path, key, put
):
    envelope, _ = save_release(path, b"x", key)
    (config := path.with_name("site.toml")).write_text('prefix = "modeldrop/site"')
    put("--config", config)
    assert retained(fleet, "site/all/#") == {"site/all/desired/m": envelope}
    with pytest.raises(Rejected, match="no signed document under modeldrop/"):
        run("export", "-o", path, "--broker", fleet.broker.url)
    assert contents(path)[0] == {envelope}


@pytest.mark.parametrize(
    ("rules", "limit", "words"),
    [
        ("topic read modeldrop/#\ntopic write modeldrop/pending/#", "", "blobs"),
        ("topic readwrite modeldrop/#", "max_packet_size 20000", "bytes"),
    ],
)
def test_a_broker_that_refuses_blobs_gets_no_deployment(path, rules, limit, words):
    save_release(path, WEIGHTS, Key())
    (acl := path.with_name("acl")).write_text(f"{rules}\ntopic readwrite modeldrop/all/#\n")
    broker = Mosquitto(path.with_name("strict"), f"acl_file {acl}\n{limit}")
    try:
        with pytest.raises(ModeldropError, match=words):
            imported(broker.url, path, "--no-wait")
        with pytest.raises(Rejected, match="no signed document"):
            run("export", "-o", path, "--broker", broker.url)
    finally:
        broker.stop()


def test_both_commands_keep_to_a_broker_that_limits_rates_and_lists_nothing(path):
    key, (digest, blobs), config = Key(), release_of(WEIGHTS), path.with_name("limits.toml")
    documents = [fleet_keys(1, key), Settings(target="all", sequence=1), deployment(release=digest)]
    envelopes = {sign(document, key) for document in documents}
    save_bundle(path, envelopes, blobs.values())
    broker = Limited(path.with_name("limited"))
    try:
        options = ["--broker", broker.url, "--config", config]
        config.write_text(LIMITS)
        run("import", path, "--no-wait", *options)
        assert "3 unchanged; 0 bytes" in run("import", path, "--no-wait", *options).stdout
        with pytest.raises(ModeldropError, match="name the fleet's `devices`"):
            run("export", "-o", path, *options)
        config.write_text(f'devices = ["pi"]\n{LIMITS}')
        path.unlink()
        run("export", "-o", path, *options)
    finally:
        broker.stop()
    assert contents(path) == (envelopes, set(blobs)) and not broker.breaches


def test_a_release_on_a_mirror_is_carried_to_it_and_saved_from_it(fleet, path, key, put):
    nginx, copy = Nginx(path.with_name("nginx")), path.with_name("copy.tar")
    envelope, blobs = save_release(path, WEIGHTS, key, mirror=nginx.url)
    assert put("--mirror-dir", nginx.root)["uploaded_bytes"] == 0
    assert (nginx.root / hashlib.sha256(WEIGHTS).hexdigest()).read_bytes() == WEIGHTS
    (config := path.with_name("ca.toml")).write_text(f'mirror_ca_file = "{nginx.ca_file}"')
    export = ["export", "-o", copy, "--broker", fleet.broker.url, "--config", config]
    assert "--with-mirrors" in run(*export).stderr and contents(copy) == ({envelope}, set())
    nginx.start()
    try:
        run(*export, "--with-mirrors")
    finally:
        nginx.stop()
    assert contents(copy) == ({envelope}, set(blobs))
