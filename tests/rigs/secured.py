"""The broker of configs/mosquitto, with certificates made as the manual makes them."""

import json
import os
import re
import shutil
import subprocess

from rigs.broker import Mosquitto, free_port
from rigs.corpus import ROOT

CONFIGS = ROOT / "configs" / "mosquitto"
USERS = ("operator", "viewer", "cleaner", "app", "pi-7", "pi-8", "pi-9", "pi-10")
"""Each has a password. Only pi-7 has a certificate, and lines of its own in the ACL."""


def login(user):
    """For `Wire` and `Fleet`."""
    return user, f"secret-of-{user}"


def toml(settings):
    return "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())


class Secured:
    """It also has a plain listener, `broker.port`, under the same passwords and rights.

    One that is made `like` another has the same CA, and `acl` adds lines to the shipped ACL.
    """

    def __init__(self, folder, like=None, acl=""):
        self.folder, self.ports = folder, {port: free_port() for port in (8883, 8884, 8443)}
        folder.mkdir()
        if like:
            for file in (*like.folder.glob("*.crt"), *like.folder.glob("*.key")):
                shutil.copy(file, folder)
        else:
            recipe = re.search(
                r"```sh\n(openssl req .*?)```", (ROOT / "docs/security.md").read_text(), re.S
            )
            commands = recipe[1].replace("broker.example.com", "localhost")
            subprocess.run(["bash", "-ec", commands], cwd=folder, check=True, capture_output=True)
        for user, password in map(login, USERS):
            (folder / user).write_text(f"{password}\n")
        (folder / "passwords").touch(0o600)
        (folder / "passwords").write_text("".join(f"{':'.join(login(u))}\n" for u in USERS))
        subprocess.run(["mosquitto_passwd", "-U", folder / "passwords"], check=True)
        (folder / "broker.acl").write_text((CONFIGS / "broker.acl").read_text() + acl)
        self.broker = Mosquitto(folder, self.localized("broker.conf", folder), anonymous=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.broker.stop()

    def config_file(self, user):
        """For a command's --config. `Fleet.cli` also needs --broker, to outrank its variable."""
        path = self.folder / f"{user}.toml"
        path.write_text(toml(self.settings(user)))
        return path

    def localized(self, name, data):
        """The shipped file, with our folders, and our ports on loopback."""
        text = (CONFIGS / name).read_text().replace("/etc/mosquitto/modeldrop", str(self.folder))
        text = text.replace("/var/lib/mosquitto", os.fspath(data))
        text = re.sub(r"(?m)^(allow_anonymous|listener 1883) .*", "", text)
        for port, ours in self.ports.items():
            text = text.replace(f"listener {port}", f"listener {ours} 127.0.0.1")
            text = text.replace(f"broker.example.com:{port}", f"localhost:{ours}")
        return text

    def settings(self, user, port=8883):
        url = f"{'wss' if port == 8443 else 'mqtts'}://localhost:{self.ports[port]}"
        if port == 8884:
            proof = {"cert_file": f"{user}.crt", "cert_key_file": f"{user}.key"}
        else:
            proof = {"password_file": user}
        files = {key: str(self.folder / name) for key, name in proof.items()}
        named = {} if port == 8884 else {"username": user}
        return {"broker": url, "ca_file": str(self.folder / "ca.crt"), **files, **named}
