# shellcheck shell=bash
# Sourced by test-arm and test-vm, after environment.sh.

# choose_suite: set $suite and its $python from SUITE, which is Debian 12 unless given.
choose_suite() {
    suite=${SUITE:-bookworm}
    case $suite in
    bookworm) python=3.11 ;;
    trixie) python=3.13 ;;
    *) echo "SUITE is bookworm or trixie, not $suite" >&2 && return 2 ;;
    esac
}

# test_package ARCHITECTURE OPTION...: build one, with no time spent on compression. Prints its path.
test_package() {
    DPKG_DEB_COMPRESSOR_TYPE=none scripts/build-deb --python "$python" --output build/rigs "$@"
}

# depends PACKAGE: the names in its Depends field, with commas between them.
depends() {
    dpkg-deb --field "$1" Depends | sed -E 's/ \([^)]*\)//g; s/ //g'
}

# debian_root FOLDER MMDEBSTRAP_OPTION...: fetch a system into the folder, unless it is there.
debian_root() {
    local folder=$1 wanted="${*:2}"
    [ "$(cat "$folder.made" 2>/dev/null)" = "$wanted" ] && return
    echo "Fetching Debian $suite into $folder" >&2
    as_root rm -rf --one-file-system "$folder" "$folder.made"
    as_root mmdebstrap --quiet --aptopt='Acquire::Languages "none"' "${@:2}" "$suite" "$folder" \
        </dev/null
    echo "$wanted" >"$folder.made"
}
