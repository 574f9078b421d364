"""Which documents `import` publishes and `export` saves, decided from plain values."""

from types import SimpleNamespace

import pytest

from modeldrop.config.settings import Config
from modeldrop.fleet.broker.device import Device
from modeldrop.fleet.bundle.changes import Trusting, decide
from modeldrop.fleet.bundle.documents import Entry
from modeldrop.fleet.bundle.export import select
from modeldrop.fleet.bundle.holdings import Holdings, verifier_of
from modeldrop.protocol.deployment import RolloutPlan
from modeldrop.protocol.management import Settings
from modeldrop.protocol.signing import sign
from modeldrop.protocol.status import Managed, ModelStatus, Status, Update
from modeldrop.protocol.topics import Topics
from rigs.bundles import Key, deployment, fleet_keys
from rigs.releases import with_payload

STRANGER, ADMIN, SUCCESSOR = Key(), Key(), Key()
STEP = deployment(5, "devices/pi", rollout=RolloutPlan(target="all", waves=("1",), wave=1))


@pytest.fixture
def key(tmp_path):
    return Key(tmp_path / "key")


def holdings(broker=(), held=(), seen=None, update=None, **managed):
    view = SimpleNamespace(trust={}, settings={}, desired={"m": {}})
    view.connection = SimpleNamespace(topics=Topics("modeldrop"))
    for envelope in broker:
        document = Entry.read(envelope).document
        if hasattr(document, "model"):
            view.desired["m"][document.target] = envelope
        elif isinstance(document, Settings):
            view.settings[document.target] = envelope
        else:
            view.trust[document.version] = envelope
    report = ModelStatus(held=[each.decode() for each in held], seen=seen or {}, update=update)
    status = Status(state="online", managed=Managed(admins=(), admin_threshold=1, **managed))
    view.devices = {"pi": Device("pi", status, models={"m": report})}
    return Holdings.read(view)


def decided(envelopes, fleet, trust=(), devices_trust=None):
    entries = list(map(Entry.read, envelopes))
    verifier = verifier_of(Config(trust=trust), fleet, entries)
    return decide(entries, fleet, verifier, Trusting(bool(trust), devices_trust or {}))


def results(*arguments, **options):
    return [change.code or change.action for change in decided(*arguments, **options)]


def saved(fleet, **config):
    result = select(fleet, verifier_of(Config(**config), fleet))
    return [entry.envelope for entry in result.documents], result.missing, result.left_out


@pytest.mark.parametrize("make", [deployment, lambda n: Settings(target="all", sequence=n)])
def test_an_older_document_never_goes_over_a_newer(make, key):
    older, own, newer = (sign(make(sequence), key) for sequence in (1, 2, 3))
    assert results([own], holdings()) == ["publish"]
    assert results([own], holdings([older])) == ["publish"]
    assert results([own], holdings([own])) == ["unchanged"]
    assert results([own], holdings([newer])) == ["outdated"]
    assert results([own], holdings([older], held=[newer])) == ["outdated"]
    assert results([own], holdings([older], held=[own])) == ["publish"]
    assert results([own], holdings(seen={"all": 3}, settings_seen={"all": 3})) == ["outdated"]
    assert results([own], holdings(seen={"all": 2}, settings_seen={"all": 2})) == ["publish"]
    assert {c.entry.envelope: c.action for c in decided([older, own], holdings())} == {
        older: "outdated",
        own: "publish",
    }


def test_a_forged_newer_document_keeps_nothing_out(key):
    own = sign(deployment(2), key)
    for forged in (with_payload(own, sequence=9), sign(deployment(9))):
        assert results([own], holdings([forged]), [key.pub]) == ["publish"]
        assert results([own], holdings(held=[forged], seen={"all": 9}), [key.pub]) == ["publish"]


def test_what_the_known_keys_show_to_be_wrong_is_invalid(key):
    own, foreign, twice = (sign(deployment(), *k) for k in ([key], [STRANGER], [key, STRANGER]))
    assert results([sign(deployment())], holdings()) == ["unsigned"]
    assert results([with_payload(own, pin=True)], holdings(), [key.pub]) == ["bad_signature"]
    assert results([foreign], holdings(), [key.pub]) == ["untrusted_key"]
    assert results([twice], holdings(), [key.pub]) == ["publish"]
    assert results([own], holdings(), [{"key": key.pub, "signatures": 2}]) == ["too_few_signatures"]
    assert results([own], holdings(), [{"key": key.pub, "models": ["x"]}]) == ["not_permitted"]
    assert results([foreign], holdings(), devices_trust={"all": {key.id}}) == ["untrusted_key"]
    assert results([twice], holdings(), devices_trust={"all": {key.id}}) == ["publish"]
    revocation = sign(fleet_keys(1, ADMIN, revoked=[key.id]), ADMIN)
    assert results([own], holdings([revocation])) == ["untrusted_key"]


def test_a_key_that_the_same_bundle_adds_counts(key):
    bundle = [sign(deployment(), key), sign(fleet_keys(1, ADMIN, keys=[key]), ADMIN)]
    changes = decided(bundle, holdings(), devices_trust={"all": {STRANGER.id}})
    assert [(c.action, c.verified) for c in changes] == [("publish", False), ("publish", True)]


def test_signatures_that_were_made_apart_are_joined(key):
    first, second = sign(deployment(), key), sign(deployment(), STRANGER)
    for (change,) in (decided([second], holdings([first])), decided([first, second], holdings())):
        assert change.action == "publish" and set(change.entry.key_ids) == {key.id, STRANGER.id}
    assert results([first], holdings([change.entry.envelope])) == ["unchanged"]


def test_a_version_of_the_keys_must_follow_the_last_and_is_never_replaced():
    first, second = sign(fleet_keys(1, ADMIN), ADMIN), fleet_keys(2, SUCCESSOR)
    assert results([sign(second, ADMIN, SUCCESSOR)], holdings([first])) == ["publish"]
    for alone in (ADMIN, SUCCESSOR):
        assert results([sign(second, alone)], holdings([first])) == ["untrusted_key"]
    other = sign(fleet_keys(1, STRANGER), STRANGER)
    for own, theirs in ((first, other), (other, first)):
        assert results([own], holdings([theirs])) == ["conflict"]
        assert results([own], holdings(trust=1, trust_digest=Entry.read(theirs).digest)) == [
            "conflict"
        ]
    two = sign(fleet_keys(1, ADMIN, SUCCESSOR, threshold=2), ADMIN, SUCCESSOR)
    settings = sign(Settings(target="all", sequence=1), ADMIN)
    assert results([settings], holdings([two])) == ["too_few_signatures"]


def test_keys_go_first_and_then_what_outranks(key):
    ordered = [
        fleet_keys(1, key),
        fleet_keys(2, key),
        Settings(target="all", sequence=1),
        deployment(1, "devices/pi", pin=True),
        deployment(3, "groups/g"),
        deployment(2),
    ]
    changes = decided([sign(document, key) for document in ordered[::-1]], holdings())
    assert [change.entry.document for change in changes] == ordered


def test_a_step_of_a_rollout_that_has_ended_is_neither_restored_nor_missed(key):
    step, whole = sign(STEP, key), sign(deployment(5), key)
    assert results([step], holdings([sign(deployment(4), key)])) == ["publish"]
    assert results([step], holdings([whole])) == ["outdated"]
    after = {"seen": {"all": 5, "devices/pi": 5}}
    after["update"] = Update(sequence=5, phase="active", target="all")
    for held, trust in (([step], [key.pub]), ([step], []), ([], [])):
        assert saved(holdings([whole], held, **after), trust=trust) == ([whole], [], [])


def test_export_takes_from_a_device_only_what_it_can_verify(key):
    older, newer = sign(deployment(1), key), sign(deployment(2), key)
    fleet = holdings([older], [newer, with_payload(newer, sequence=9)], {"all": 2})
    assert saved(fleet, trust=[key.pub]) == ([newer], [], [])
    documents, (missing,), _ = saved(fleet)
    assert documents == [older] and f"public key {key.id} with --trust" in missing
    documents, (missing,), _ = saved(holdings([older], seen={"all": 2}), trust=[key.pub])
    assert documents == [older] and "pi reports one that the broker has lost" in missing


def test_export_takes_keys_and_settings_from_a_device_along_the_chain(key):
    chain = [sign(fleet_keys(1, key), key), sign(fleet_keys(2, SUCCESSOR), key, SUCCESSOR)]
    settings = sign(Settings(target="all", sequence=1), SUCCESSOR)
    usurping = sign(fleet_keys(3, STRANGER), STRANGER)
    fleet = holdings(held=[usurping, settings, *chain[::-1]])
    assert saved(fleet, admin=[key.pub]) == ([*chain, settings], [], [])
    documents, missing, _ = saved(fleet)
    assert not documents and len(missing) == 4 and all("--admin" in line for line in missing)


def test_export_leaves_out_what_would_make_import_refuse_the_backup():
    documents, missing, (left_out,) = saved(holdings([sign(deployment())]))
    assert not documents and not missing and "nobody has signed it" in left_out
