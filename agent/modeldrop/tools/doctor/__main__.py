"""The checks for `doctor --remote`, as a child of the running daemon.

Standard input is the daemon's `Config` as JSON. Each line of standard output is one finding.
"""

import json
import signal
import sys

from pydantic import ValidationError

from modeldrop.config.settings import Config
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.schema import first_problem
from modeldrop.tools.doctor.checks import run_checks


def _read_config() -> Config:
    try:
        return Config.model_validate_json(sys.stdin.buffer.read())
    except ValidationError as error:  # its own text would quote the values
        raise Rejected(Code.BAD_CONFIG, first_problem(error)) from None


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    for finding in run_checks(_read_config, is_service=False, in_daemon=True):
        print(json.dumps(finding._asdict()), flush=True)
