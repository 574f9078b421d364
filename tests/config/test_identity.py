import json

import pytest

from modeldrop.config.identity import IDENTITY_FILE, identify
from modeldrop.protocol.topics import is_name
from rigs.waiting import until

IMAGE = {"etc/hostname": "raspberrypi\n", "etc/machine-id": "5f" * 16}
SERIAL = "sys/firmware/devicetree/base/serial-number"


def card(name, address, burnt_in=True):
    folder = f"sys/class/net/{name}"
    return {
        f"{folder}/device/uevent": "",
        f"{folder}/address": f"{address}\n",
        f"{folder}/addr_assign_type": "0" if burnt_in else "1",
    }


def store(identity, folder):
    (folder / IDENTITY_FILE).write_bytes(identity.encode())


@pytest.mark.parametrize(
    "hardware",
    [
        lambda n: {SERIAL: f"10000000abcdef0{n}\0"},
        lambda n: {SERIAL: "0000000000000000\0"} | card("eth0", f"dc:a6:32:00:00:0{n}"),
        lambda n: {"sys/block/mmcblk0/device/cid": f"035344534331364780{n}"},
    ],
)
def test_boards_flashed_from_one_used_image_get_names_of_their_own(system, tmp_path, hardware):
    first = identify(tmp_path, system(IMAGE | hardware(1)))
    store(first, tmp_path)
    second = identify(tmp_path, system(IMAGE | hardware(2)))
    assert first.device != second.device
    assert first.device.startswith("raspberrypi-")
    assert identify(tmp_path / "wiped", system(IMAGE | hardware(1))).device == first.device


def test_name_outlives_a_new_host_name_and_another_network_card(system, tmp_path):
    wired = card("eth0", "dc:a6:32:00:00:01")
    first = identify(tmp_path, system(IMAGE | wired))
    store(first, tmp_path)
    later = IMAGE | wired | card("wlan0", "00:c0:ca:00:00:09") | {"etc/hostname": "gate"}
    assert identify(tmp_path, system(later)).device == first.device


def test_address_that_changes_at_each_boot_does_not_rename_the_board(system, tmp_path):
    boots = [system(IMAGE | card("eth0", f"02:00:00:00:00:0{n}", burnt_in=False)) for n in (1, 2)]
    assert len({identify(tmp_path, root).device for root in boots}) == 1


@pytest.mark.parametrize("host", ["-", "küche/#+", "x" * 200, "pi.example.org"])
def test_any_host_name_and_a_damaged_file_give_a_valid_name(system, tmp_path, host):
    (tmp_path / IDENTITY_FILE).write_text("{")
    assert is_name(identify(tmp_path, system(IMAGE | {"etc/hostname": host})).device)


def test_daemon_with_no_name_stores_the_one_that_it_goes_by(fleet):
    pi = fleet.daemon(start=False)
    pi.command = ["sh", "-c", 'shift 3; exec "$0" -m modeldrop run "$@"', pi.command[0]]
    pi.start(ready=False)  # the shell has dropped `run --device pi`
    pi.until((pi.state_dir / IDENTITY_FILE).exists)
    name = json.loads((pi.state_dir / IDENTITY_FILE).read_text())["device"]
    until(lambda: fleet.latest(f"devices/{name}/status").get("state") == "online", what=pi.log)
