"""An emulated PC that boots the image from scripts/test-vm. Nothing it writes outlives it."""

import base64
import socket
import subprocess

from rigs.waiting import until


class VirtualMachine:
    """Its whole network is broker.test:8883, which leads to `broker_port`. `files` is at /mnt."""

    def __init__(self, root, folder, files, broker_port):
        self._console, disk = folder / "console", folder / "files.img"
        subprocess.run(["mkfs.ext4", "-q", "-d", files, disk, "1G"], check=True)
        ours, theirs = socket.socketpair()
        relay = f"tcp:10.0.2.100:8883-cmd:socat - TCP:127.0.0.1:{broker_port}"
        options = {
            "-accel": ["tcg"],
            "-cpu": ["max"],
            "-smp": ["2"],
            "-m": ["2048"],
            "-display": ["none"],
            "-serial": [f"file:{self._console}"],
            "-kernel": [max(root.glob("boot/vmlinuz-*"))],
            "-initrd": [max(root.glob("boot/initrd.img-*"))],
            "-append": ["root=/dev/vda rw console=ttyS0 quiet no_timer_check"],
            "-drive": [f"file={d},format=raw,if=virtio,snapshot=on" for d in (f"{root}.img", disk)],
            "-nic": [f"user,model=virtio-net-pci,restrict=on,guestfwd={relay}"],
            "-chardev": [f"socket,id=shell,fd={theirs.fileno()}"],
            "-device": ["virtio-rng", "virtio-serial", "virtserialport,chardev=shell,name=shell"],
        }
        words = [word for name, values in options.items() for v in values for word in (name, v)]
        with theirs:
            self._process = subprocess.Popen(
                ["qemu-system-x86_64", *words], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        ours.settimeout(1500)
        self._socket, self._lines = ours, ours.makefile()

    def wait_for_boot(self):
        while self._read() != "booted":
            pass
        self.run("mount -o ro /dev/vdb /mnt")

    def reboot(self):
        self._send("systemctl reboot")
        self.wait_for_boot()

    def close(self):
        self._process.kill()
        self._process.wait()
        self._lines.close()
        self._socket.close()

    def run(self, script, expect=0):
        """As root, with `sh -e`. Returns all that it printed."""
        self._send(script)
        status, _, packed = self._read().partition(" ")
        output = base64.b64decode(packed).decode(errors="replace").strip()
        assert expect in (None, int(status)), f"`{script}` exited with {status}:\n{output}"
        return output

    def unit(self, name):
        return self.run(f"systemctl show --value --property={name} modeldrop")

    def journal(self):
        return self.run("journalctl --no-pager -u modeldrop -n 60")

    def until(self, condition):
        return until(condition, 300, self.journal)

    def _send(self, script):
        self._socket.sendall(base64.b64encode(script.encode()) + b"\n")

    def _read(self):
        line = self._lines.readline()
        assert line, f"the machine has gone:\n{self._console.read_text(errors='replace')[-2000:]}"
        return line.strip()
