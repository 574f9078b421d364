"""The broker of configs/mosquitto, with files made as docs/security.md makes them."""

import os
import re
import subprocess

import pytest

from rigs.broker import Mosquitto, free_port
from rigs.corpus import ROOT

CONFIGS = ROOT / "configs" / "mosquitto"


class Secured:
    """It also has a plain listener, `broker.port`, under the same passwords and rights."""

    def __init__(self, folder):
        self.folder, self.ports = folder, {port: free_port() for port in (8883, 8884, 8443)}
        folder.mkdir()
        recipe = re.search(
            r"```sh\n(openssl .*?)```", (ROOT / "docs/security.md").read_text(), re.S
        )
        commands = recipe[1].replace("broker.example.com", "localhost")
        subprocess.run(["bash", "-ec", commands], cwd=folder, check=True, capture_output=True)
        (folder / "passwords").touch(0o600)
        for user in ("operator", "app", "pi-7", "pi-8"):
            (folder / user).write_text(f"secret-of-{user}\n")
            add = ["mosquitto_passwd", "-b", folder / "passwords", user, f"secret-of-{user}"]
            subprocess.run(add, check=True)
        (folder / "broker.acl").write_bytes((CONFIGS / "broker.acl").read_bytes())
        self.broker = Mosquitto(folder, self.localized("broker.conf", folder), anonymous=False)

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


@pytest.fixture
def secured(tmp_path):
    made = Secured(tmp_path / "secured")
    yield made
    made.broker.stop()
