import signal
import subprocess
import sys

import pytest

from rigs.logins import logins

TRY = """
import sys
from modeldrop.worker.sandbox import forbid_reading

if not forbid_reading(*sys.argv[1].split(":")):
    sys.exit("no Landlock")
for path in sys.argv[2:]:
    try:
        print(open(path).read())
    except PermissionError:
        print("denied")
"""


def read_without(secret, *paths):
    command = [sys.executable, "-c", TRY, secret, *paths]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.stderr == "no Landlock\n":
        pytest.skip("this kernel has no Landlock")
    return done.stdout.split()


def test_secret_is_shut_by_every_name_and_its_neighbours_are_not(system):
    root = system({"etc/password": "secret", "etc/config": "config", "var/model": "model"})
    (root / "link").symlink_to(root / "etc")
    names = ["etc/password", "link/password", "etc/config", "var/model"]
    read = read_without(root / "link/password", *(root / name for name in names))
    assert read == ["denied", "denied", "config", "model"]


def test_worker_of_a_daemon_with_a_password_is_confined_and_serves(fleet, affine, tmp_path):
    logins(tmp_path / "logins", "pi")
    read_without(tmp_path / "logins/pi")
    # Stands in for a model's native code: it runs in the worker, once the model is loaded.
    (tmp_path / "sitecustomize.py").write_text(
        "import signal\n"
        "def look(*_):\n"
        f"    try: seen = open('{tmp_path}/logins/pi').read()\n"
        "    except PermissionError: seen = 'denied'\n"
        f"    open('{tmp_path}/seen', 'w').write(seen)\n"
        "signal.signal(signal.SIGUSR1, look)\n"
    )
    (tmp_path / "seen").touch()
    config = f'username = "pi"\npassword_file = "{tmp_path}/logins/pi"'
    pi = fleet.daemon("pi", config, wrapper=["env", f"PYTHONPATH={tmp_path}"])
    fleet.push(affine(2))
    assert pi.ask("m")["outputs"][0]["data"] == [2, 4, 6, 8]
    pi.until(lambda: len(pi.workers()) == 1)
    pi.workers()[0].send_signal(signal.SIGUSR1)
    assert pi.until((tmp_path / "seen").read_text) == "denied"


def test_more_secrets_than_the_kernel_takes_rule_sets_are_all_shut(system):
    names = [f"keys/{number % 3}/{number}.secret" for number in range(20)]
    root = system(dict.fromkeys([*names, "keys/0/open", "shut/inner/key"], "text"))
    secrets = ":".join(str(root / name) for name in [*names, "shut", "shut/inner/other"])
    (root / "shut/inner/other").touch()
    read = read_without(secrets, *(root / n for n in [*names, "shut/inner/key", "keys/0/open"]))
    assert read == ["denied"] * 21 + ["text"]
