"""Build modeldrop's .deb for any of its architectures, on any of them."""

import argparse
import hashlib
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import repository
import wheels

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
HOME = "usr/lib/modeldrop"
MACHINES = {"amd64": "x86_64", "arm64": "aarch64", "armhf": "armv7l"}
RUNTIMES = ("tvm", "mnn", "onnx")
"""None of them has a wheel for 32-bit ARM."""
EXTRAS = (*RUNTIMES, "camera")
PT_GNU_STACK, PF_X = 0x6474E551, 1
# There are no wheels of these for 32-bit ARM (cryptography's needs cffi, which has none).
FROM_DEBIAN = {
    "numpy": "python3-numpy (>= 1:1.24), python3-numpy (<< 1:2)",
    "pillow": "python3-pil (>= 9.4)",
    "cryptography": "python3-cryptography (>= 38)",
    "pyyaml": "python3-yaml (>= 6)",
    "soundfile": "python3-soundfile (>= 0.12)",
}
# What only makes or converts models. A board runs them.
UNUSED_PACKAGES = ("onnx", "protobuf", "tqdm")
UNUSED_FILES = (
    r"[^/]+\.data/",
    r"tvm/(?!lib/libtvm_runtime\.so)",
    r"tvm_ffi/(3rdparty|include|src|share)/",
    r"MNN/tools/|_tools\.",
    r"onnxruntime/(transformers|quantization|tools|datasets)/|onnxruntime/capi/libonnxruntime\.so",
    r"ai_edge_litert/(tools|vendors)/|ai_edge_litert/libLiteRtWebGpuAccelerator",
    r"numpy/(.+/)?tests/",
    r"av/.*\.(pxd|pyx)$",
    r".*\.(pyi|pyc|a|h)$",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/build-deb", description=__doc__)
    parser.add_argument("architectures", nargs="+", choices=MACHINES)
    parser.add_argument(
        "--python",
        default="3.11",
        choices=("3.11", "3.12", "3.13", "3.14"),
        help="the board's: 3.11 on Debian 12 (default), 3.13 on Debian 13, 3.12 on Ubuntu 24.04",
    )
    parser.add_argument(
        "--without", action="append", default=[], choices=EXTRAS, help="leave this extra out"
    )
    parser.add_argument("--revision", type=int, default=1, help="raise it for a rebuild")
    parser.add_argument("--output", type=Path, default=ROOT / "dist", help="a folder")
    parser.add_argument(
        "--repository", type=Path, metavar="DIR", help="also add them to this apt repository"
    )
    parser.add_argument("--sign-key", metavar="ID", help="the GnuPG key that signs the repository")
    options = parser.parse_args()
    if bool(options.repository) != bool(options.sign_key):
        parser.error("--repository and --sign-key go together")
    if options.repository:
        repository.check_tools(options.sign_key)
    if "armhf" in options.architectures and options.python != "3.11":
        parser.error("armhf needs Python 3.11, the last with a tflite-runtime: use a 64-bit system")
    os.umask(0o022)
    options.output.mkdir(parents=True, exist_ok=True)
    packages = []
    for architecture in options.architectures:
        with tempfile.TemporaryDirectory() as folder:
            try:
                packages.append(build(architecture, options, Path(folder)))
            except subprocess.CalledProcessError:
                sys.exit(f"no package for {architecture} and Python {options.python}: see above")
        print(packages[-1])
    if options.repository:
        repository.add(options.repository, f"py{options.python}", packages, options.sign_key)


def build(architecture: str, options: argparse.Namespace, folder: Path) -> Path:
    python, tree = options.python, folder / "tree"
    left_out = (*options.without, *(RUNTIMES if architecture == "armhf" else ()))
    extras = [extra for extra in EXTRAS if extra not in left_out]
    from_debian = FROM_DEBIAN if architecture == "armhf" else {}
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    (own,) = folder.glob("*.whl")
    target = wheels.Target(MACHINES[architecture], python)
    supplied = (*from_debian, *UNUSED_PACKAGES)
    for wheel in wheels.fetch(own, extras, target, supplied, ROOT / "constraints.txt"):
        wheels.unpack(wheel, tree / HOME / f"lib/python{python}/site-packages", UNUSED_FILES)
    for library in tree.rglob("_mnncengine*.so"):
        clear_executable_stack(library)
    add_environment(tree, python)
    add_bytecode(tree, python)
    add_service(tree)

    # So that the build for a distribution's next Python is an upgrade.
    version = f"{own.name.split('-')[1]}-{options.revision}+py{python}"
    depends = [
        f"python3 (>= {python}~)",
        f"python3 (<< 3.{int(python[2:]) + 1}~)",
        "python3-systemd",
        f"libc6 (>= 2.{wheels.GLIBC_MINOR})",
        "libstdc++6",
        "zlib1g",
        "ca-certificates",
        "procps",
        "systemd (>= 251)",  # for a folder of credentials
        *(["libasound2-data"] if "camera" in extras else []),  # ALSA's names for devices
        *from_debian.values(),
    ]
    fields = {"VERSION": version, "ARCH": architecture, "DEPENDS": ", ".join(depends)}
    add_control(tree, fields | {"EXTRAS": ", ".join(extras) or "none"})
    package: Path = options.output / f"modeldrop_{version}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", "--build", tree, package)
    return package


def clear_executable_stack(library: Path) -> None:
    """MNN's 64-bit library asks for one, and glibc 2.41 and later refuse to load it for that."""
    data = bytearray(library.read_bytes())
    table, entry_size, count = struct.unpack_from("<32xQ14xHH", data)
    for entry in range(table, table + count * entry_size, entry_size):
        kind, flags = struct.unpack_from("<II", data, entry)
        if kind == PT_GNU_STACK:
            struct.pack_into("<I", data, entry + 4, flags & ~PF_X)
    library.write_bytes(data)


def add_environment(tree: Path, python: str) -> None:
    """A virtual environment, which also sees the distribution's packages."""
    write(tree / HOME / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = true\n")
    (tree / HOME / "bin").mkdir()
    (tree / HOME / "bin/python").symlink_to(f"/usr/bin/python{python}")
    command = f"#!/{HOME}/bin/python -I\nfrom modeldrop.cli.main import main\n\nmain()\n"
    write(tree / "usr/bin/modeldrop", command).chmod(0o755)


def add_bytecode(tree: Path, python: str) -> None:
    """It is the same on every CPU, but only that version of Python can write it."""
    ours = sys.version.startswith(f"{python}.")
    interpreter = sys.executable if ours else shutil.which(f"python{python}", path="/usr/bin")
    if not interpreter:
        write(tree / HOME / "compile-on-install", "")
        return
    options = ["-q", "-j0", "--invalidation-mode=unchecked-hash", f"-s{tree}", "-p/"]
    run(interpreter, "-I", "-m", "compileall", *options, tree / HOME / "lib")


def add_service(tree: Path) -> None:
    for source, path in {
        "packaging/modeldrop.service": "lib/systemd/system/modeldrop.service",
        "packaging/modeldrop.sysusers": "usr/lib/sysusers.d/modeldrop.conf",
        "packaging/debian/copyright": "usr/share/doc/modeldrop/copyright",
    }.items():
        write(tree / path, (ROOT / source).read_text())
    for file in (*ROOT.glob("docs/*.md"), *ROOT.glob("configs/*.toml")):
        write(tree / "usr/share/doc/modeldrop" / file.name, file.read_text())
    (tree / "etc/modeldrop/credentials").mkdir(0o700, parents=True)


def add_control(tree: Path, fields: dict[str, str]) -> None:
    files = sorted(path for path in tree.rglob("*") if not path.is_symlink() and path.is_file())
    sums = (f"{hashlib.md5(f.read_bytes()).hexdigest()}  {f.relative_to(tree)}\n" for f in files)
    write(tree / "DEBIAN/md5sums", "".join(sums))
    size = sum(-(-file.stat().st_size // 1024) for file in files)
    control = (HERE / "control").read_text()
    for name, value in (fields | {"SIZE": str(size)}).items():
        control = control.replace(f"@{name}@", value)
    write(tree / "DEBIAN/control", control)
    for script in ("preinst", "postinst", "prerm", "postrm"):
        write(tree / "DEBIAN" / script, (HERE / script).read_text()).chmod(0o755)


def write(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def run(*command: str | Path, cwd: Path | None = None) -> None:
    """Our own output is the packages' paths alone."""
    subprocess.run(command, check=True, cwd=cwd, stdout=sys.stderr)


if __name__ == "__main__":
    main()
