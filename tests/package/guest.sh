#!/bin/sh
# guest.sh FOLDER: give a Debian system a network and the shell that rigs/vm.py talks to.
set -eu
cd "$1"
echo board >etc/hostname
echo '/dev/vda / ext4 defaults 0 0' >etc/fstab
echo '10.0.2.100 broker.test' >etc/hosts
: >etc/machine-id
printf '[Match]\nType=ether\n[Network]\nAddress=10.0.2.15/24\n' >etc/systemd/network/rig.network

# A line in is a script in base64. A line out is its exit status and its output.
cat >usr/local/bin/rig-shell <<'SHELL'
#!/bin/sh
# Not a dependency of the unit: on a busy host, systemd would give up on the device.
until [ -e /dev/virtio-ports/shell ]; do sleep 1; done
exec <>/dev/virtio-ports/shell >&0
echo booted
while read -r line; do
    echo "$line" | base64 -d >/run/rig-script
    sh -e /run/rig-script </dev/null >/run/rig-output 2>&1
    echo "$? $(base64 -w0 /run/rig-output)"
done
SHELL
chmod +x usr/local/bin/rig-shell
cat >etc/systemd/system/rig-shell.service <<'UNIT'
[Service]
ExecStart=/usr/local/bin/rig-shell
[Install]
WantedBy=multi-user.target
UNIT
systemctl --quiet --root=. enable rig-shell.service systemd-networkd.service
systemctl --quiet --root=. mask serial-getty@.service getty@.service systemd-firstboot.service \
    systemd-networkd-wait-online.service
