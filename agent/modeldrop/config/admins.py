"""The admin keys that a config names."""

from modeldrop.config.keys import load_public_key
from modeldrop.config.settings import Config
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.trust import Admins


def load_admins(config: Config) -> Admins:
    admins = Admins.of([load_public_key(path) for path in config.admin], config.admin_threshold)
    if len(admins.keys) < admins.threshold:
        raise Rejected(
            Code.BAD_CONFIG,
            f"admin_threshold is {admins.threshold}, and `admin` names only {len(admins.keys)} "
            "different key(s), so nobody could manage the board",
        )
    return admins
