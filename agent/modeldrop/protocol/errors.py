"""Error codes, and errors sorted by who must act. Standard library only: workers import this."""

from enum import StrEnum


class Code(StrEnum):
    """A code reads the same on MQTT, in the log and on the command line."""

    # Jobs
    BAD_INPUT = "bad_input"
    UNKNOWN_MODEL = "unknown_model"
    TOO_LARGE = "too_large"
    OVERLOADED = "overloaded"
    EXPIRED = "expired"
    TIMEOUT = "timeout"
    WORKER_CRASHED = "worker_crashed"
    INFERENCE_FAILED = "inference_failed"
    RESULT_TOO_LARGE = "result_too_large"
    RETAINED_JOB = "retained_job"
    SEQUENCE_LOST = "sequence_lost"
    MODEL_UNAVAILABLE = "model_unavailable"

    # Deployments
    MALFORMED = "malformed"
    UNSIGNED = "unsigned"
    UNTRUSTED_KEY = "untrusted_key"
    BAD_SIGNATURE = "bad_signature"
    NOT_PERMITTED = "not_permitted"
    WRONG_ADDRESS = "wrong_address"
    STALE = "stale"
    UNSUPPORTED = "unsupported"
    TOO_FEW_SIGNATURES = "too_few_signatures"

    # Managing a board
    VERSION_SKIPPED = "version_skipped"
    SETTING_LOCKED = "setting_locked"
    NOT_MANAGED = "not_managed"
    KEY_REVOKED = "key_revoked"

    # Permanent errors of a release
    LOAD_FAILED = "load_failed"
    BAD_RECIPE = "bad_recipe"
    SAMPLE_FAILED = "sample_failed"
    OVER_BUDGET = "over_budget"
    INTERFACE_CHANGED = "interface_changed"
    SHADOW_DISAGREED = "shadow_disagreed"
    KEEPS_RESTARTING = "keeps_restarting"

    # Transient errors
    BLOB_MISSING = "blob_missing"
    BLOB_CORRUPT = "blob_corrupt"
    NO_SPACE = "no_space"
    DISK_ERROR = "disk_error"
    RUNTIME_MISSING = "runtime_missing"
    BROKER_UNREACHABLE = "broker_unreachable"
    BROKER_REFUSED = "broker_refused"
    SOURCE_UNAVAILABLE = "source_unavailable"
    DUPLICATE_ID = "duplicate_id"
    SECRET_MISSING = "secret_missing"
    UPDATE_HELD = "update_held"

    # Commands
    BAD_CONFIG = "bad_config"
    BAD_KEY = "bad_key"
    BAD_MODEL = "bad_model"
    COMPILE_FAILED = "compile_failed"
    CONFLICT = "conflict"
    NOT_FOUND = "not_found"
    INCOMPLETE_LISTING = "incomplete_listing"
    CLOSED = "closed"


class ModeldropError(Exception):
    """A failure with a stable `code`. The message says what was wrong and what was expected."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = str(code)
        self.message = message

    def __str__(self) -> str:
        return self.message


class Rejected(ModeldropError):
    """The sender must change something."""


class Unavailable(ModeldropError):
    """The same request may work later."""


_TRANSIENT = frozenset(
    {
        Code.OVERLOADED,
        Code.EXPIRED,
        Code.TIMEOUT,
        Code.WORKER_CRASHED,
        Code.MODEL_UNAVAILABLE,
        Code.BLOB_MISSING,
        Code.BLOB_CORRUPT,
        Code.NO_SPACE,
        Code.DISK_ERROR,
        Code.RUNTIME_MISSING,
        Code.BROKER_UNREACHABLE,
        Code.SOURCE_UNAVAILABLE,
        Code.SECRET_MISSING,
    }
)


FAULTS = frozenset({Code.WORKER_CRASHED, Code.TIMEOUT, Code.INFERENCE_FAILED})
"""How a job fails when the release that runs it may be at fault."""


def blames_release(code: str) -> bool:
    """Whether an error in fetching, loading or testing a release would recur on a sound device."""
    return code in FAULTS or code not in (*_TRANSIENT, Code.BROKER_REFUSED)


def error_for(code: str, message: str) -> ModeldropError:
    """Rebuild an error that crossed a process boundary as a code and a message."""
    return (Unavailable if code in _TRANSIENT else Rejected)(code, message)
