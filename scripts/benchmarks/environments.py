"""The rivals' own environments, made when a section first needs one."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.rig import SCRIPTS

HAS_TFLITE = sys.version_info < (3, 12)
"""tflite-runtime has no wheel for a later Python."""
HAS_MLSERVER = sys.version_info < (3, 13)
"""MLServer refuses a later one."""
_COMMANDS = {
    "tflite": "tflite_environment",
    "mlserver": "unpinned_environment .venv-mlserver -r scripts/requirements/mlserver.txt",
    "opencv": "unpinned_environment .venv-opencv -r scripts/requirements/opencv.txt",
    "exporters": "unpinned_environment .venv-exporters -r scripts/requirements/exporters.txt",
    "peers": "unpinned_environment .venv-peers --no-deps -r scripts/requirements/peers.txt",
}


@functools.cache
def python_for(rival: str) -> Path:
    """EXPORTERS_VENV, PEERS_VENV and the like name an environment that is ready."""
    if folder := os.environ.get(f"{rival.upper()}_VENV"):
        return Path(folder, "bin", "python").absolute()
    _prepare(_COMMANDS[rival], f"make the environment for {rival}")
    return SCRIPTS.parent / f".venv-{rival}" / "bin" / "python"


def install_rtsp_server() -> None:
    _prepare("rtsp_server_packages", "install GStreamer's RTSP server")


def _prepare(command: str, what: str) -> None:
    program = f"set -e; source lib/environment.sh; {command}"
    if subprocess.run(["bash", "-c", program], cwd=SCRIPTS).returncode:
        raise SystemExit(f"cannot {what}")
