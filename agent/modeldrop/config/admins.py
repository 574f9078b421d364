"""The admin keys that a config names."""

from modeldrop.config.keys import load_public_key
from modeldrop.config.settings import Config
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.trust import Admins


def load_admins(config: Config) -> Admins:
    keys = [load_public_key(path) for path in config.admin]
    admins = Admins.of(keys, config.admin_threshold, config.trust_version)
    if len(admins.keys) < admins.threshold:
        raise Rejected(
            Code.BAD_CONFIG,
            f"admin_threshold is {admins.threshold}, and `admin` names only {len(admins.keys)} "
            "different key(s), so nobody could manage the board",
        )
    return admins
