"""What docs/upgrading.md says of the order of steps and of going back, against 0.1.0 itself."""

import subprocess

from rigs import released
from rigs.admins import Key, command, keys_in, managed_by


def test_board_that_goes_back_trusts_its_own_config_again(fleet, affine, tmp_path):
    admin, new = keys_in(tmp_path, "admin", "new")
    pi, old = fleet.daemon("pi", managed_by(admin)), Key(fleet.key)
    fleet.push(affine(2), version="2")
    rotate = ["--add", new.pub, "--revoke", old.pub, "--resign-with", new.path, "--yes"]
    command("trust", "--broker", fleet.broker.url, *rotate, by=[admin])
    assert pi.status()["keys"] == [new.id]
    pi.stop()

    pi.command = released.command()
    run = [*pi.command, "run", "--config", pi.config_file, "--broker", fleet.broker.url]
    refused = subprocess.run(run, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1 and "unknown key admin" in refused.stderr
    pi.configure("")
    pi.start()
    assert pi.status()["keys"] == [fleet.key_id] and pi.ask("m")["model_version"] == "2"
    # Of two signatures, it needs only the one that it knows.
    fleet.push(affine(3), version="3", key=[new.path, old.path])
    assert pi.serving("m") == "3"
