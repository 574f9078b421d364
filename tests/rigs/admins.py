"""Admin keys for a fleet, their commands, and documents that they sign by hand."""

import contextlib
import io
import json
import time
from types import SimpleNamespace

from modeldrop.cli import app
from modeldrop.config.keys import generate_key, load_private_key
from modeldrop.protocol.management import AdminRequest, Settings
from modeldrop.protocol.signing import encode_public_key, sign
from modeldrop.protocol.trust import FleetKeys, ReleaseKey


class Key:
    def __init__(self, path):
        self.path, self.pub = path, f"{path}.pub"
        self.id = None if path.exists() else generate_key(path)
        self.private = load_private_key(path, lambda: None)
        self.encoded = encode_public_key(self.private.public_key())


def keys_in(folder, *names):
    return [Key(folder / f"{name}.key") for name in names]


def managed_by(*admins, threshold=1):
    """Lines for a board's config."""
    return f"admin = {json.dumps([key.pub for key in admins])}\nadmin_threshold = {threshold}\n"


def command(*arguments, by=(), expect=0):
    """Run it in this process, signed `by` these keys."""
    given = [*map(str, arguments), *(word for key in by for word in ("--key", str(key.path)))]
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = app.run(given)
    assert status == expect, f"exit {status}\n{out.getvalue()}\n{err.getvalue()}"
    return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())


def signed(document, *keys):
    return sign(document, *(key.private for key in keys))


def fleet_keys(version, admins, threshold=1, add=(), revoke=()):
    return FleetKeys(
        version=version,
        admins=tuple(key.encoded for key in admins),
        threshold=threshold,
        keys=tuple(ReleaseKey(key=key.encoded) for key in add),
        revoked=tuple(revoke),
    )


def settings(target="all", sequence=None, **values):
    return Settings(target=target, sequence=sequence or time.time_ns() // 1000, values=values)


def request(daemon, name, action="logs", **fields):
    nonce = managed(daemon)["nonce"]
    return AdminRequest(
        **{"device": daemon.name, "id": name, "nonce": nonce} | fields, action=action
    )


def managed(daemon):
    return daemon.status().get("managed") or {}


def refusals(daemon):
    return {(e["envelope"], e["code"]) for e in daemon.events() if e["event"] == "refused"}
