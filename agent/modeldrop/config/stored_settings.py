"""What a managed board remembers of its admins' settings."""

from pathlib import Path

from modeldrop.config.copies import read_copies
from modeldrop.config.overlay import overlaid
from modeldrop.config.settings import Config
from modeldrop.protocol.management import Settings
from modeldrop.protocol.schema import Versioned
from modeldrop.protocol.status import Problem

SETTINGS_FILE = "settings.json"


class StoredSettings(Versioned):
    seen: dict[str, str] = {}
    """The newest envelope of each target."""
    good: tuple[Settings, ...] = ()
    """Those that are in effect, the widest first. Every start but a trial uses them."""
    tried: tuple[Settings, ...] = ()
    attempts: int = 0
    """How often `tried` was begun. It is counted first, in case they bring the board down."""
    failure: Problem | None = None
    """Why `tried` was undone."""


def stored_settings(config: Config, state_dir: Path) -> Config:
    """The config that a daemon on `state_dir` starts with."""
    if not config.admin:
        return config
    stored = read_copies(state_dir / SETTINGS_FILE, StoredSettings).document
    return overlaid(config, stored.good, skip_locked=True) if stored else config
