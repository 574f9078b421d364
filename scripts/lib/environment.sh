# shellcheck shell=bash
# Sourced by the other scripts, which then run from the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# Scripts that run side by side take turns, since `apt-get update` fails rather than wait for its lock.
apt_get=(flock --close /var/lib/apt
    env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)

# debian_packages PACKAGE...: install those that are missing.
debian_packages() {
    local package missing=()
    for package; do
        [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} = 0 ] && return
    echo "Installing ${missing[*]}" >&2
    as_root "${apt_get[@]}" update >&2
    as_root "${apt_get[@]}" install -y --no-install-recommends "${missing[@]}" >/dev/null
}

# unpinned_environment FOLDER PIP_ARGUMENT...: make a virtual environment, or bring it up to date.
unpinned_environment() {
    local folder=$1 wanted
    shift
    if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "modeldrop needs Python 3.11 or later, and python3 is $(python3 -V)" >&2
        return 1
    fi
    # Like an installed package, ours has its bytecode, even where Python is told to write none.
    python3 -m compileall -q agent
    wanted=$(echo "$PWD $*" | cat - pyproject.toml constraints.txt scripts/requirements/* | sha256sum)
    [ "$(cat "$folder/installed" 2>/dev/null)" = "$wanted" ] && return
    python3 -c 'import ensurepip' 2>/dev/null || debian_packages python3-venv
    echo "Setting up $folder" >&2
    python3 -m venv "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
    echo "$wanted" >"$folder/installed"
}

# environment FOLDER PIP_ARGUMENT...: the same, with the versions in constraints.txt.
environment() {
    unpinned_environment "$1" -c constraints.txt "${@:2}"
}

# The package with every runtime and the test tools, in .venv-dev.
development_environment() {
    debian_packages mosquitto mosquitto-clients gcc pkg-config libsystemd-dev
    environment .venv-dev -e '.[tvm,mnn,onnx,hub,camera,signers,systemd,demo,dev]'
}

# What tests/rigs/rtsp_server.py needs.
rtsp_server_packages() {
    debian_packages python3-gi gir1.2-gst-rtsp-server-1.0 gstreamer1.0-plugins-good
}

# The package as a 32-bit ARM board has it, on tflite-runtime and numpy 1, in .venv-tflite.
tflite_environment() {
    unpinned_environment .venv-tflite -r scripts/requirements/tflite-runtime.txt
    pwd -P | sed 's|$|/agent|' >"$(echo .venv-tflite/lib/python*/site-packages)/modeldrop.pth"
}
