"""Settings and requests, which admins sign for boards that nobody can log in to."""

from typing import Annotated, Any

from pydantic import Field

from modeldrop.protocol.deployment import SequenceNumber, Target
from modeldrop.protocol.schema import Name, Schema
from modeldrop.protocol.signed import Document

LOGS, RESTART, DOCTOR = "logs", "restart", "doctor"
MAX_FOLLOW_S = 60
NOT_MANAGED = "not managed, since its config names no admin key or it runs modeldrop 0.1.0"


class Settings(Document):
    """On `TARGET/settings`: all that one target sets over the config files of its boards."""

    payload_type = "application/vnd.modeldrop.settings+json"

    target: Target
    sequence: SequenceNumber
    issued_at: str = ""
    values: dict[str, Any] = {}
    """The keys and tables of a config file."""

    def address(self) -> str:
        return settings_address(self.target)

    def position(self) -> int:
        return self.sequence


def settings_address(target: str) -> str:
    return f"the settings of {target}"


class AdminRequest(Document):
    """On `devices/D/requests/ID`."""

    payload_type = "application/vnd.modeldrop.request+json"

    device: Name
    id: Name
    nonce: str
    """From the device's status. The device changes it with each request that it accepts."""
    action: str
    """`logs`, `restart` or `doctor`."""
    after: str = ""
    """Of `logs`: the `cursor` of an earlier response, whose lines are not sent again."""
    follow_s: Annotated[float, Field(ge=0, le=MAX_FOLLOW_S)] = 0

    def address(self) -> str:
        return request_address(self.device, self.id)


def request_address(device: str, request_id: str) -> str:
    return f"request {request_id} to {device}"


class AdminResponse(Schema):
    """On `devices/D/responses/ID`. A long one comes in several messages. It is not signed."""

    part: int = 0
    last: bool = True
    lines: tuple[str, ...] = ()
    """Lines of the log, or one JSON object for each of the doctor's findings."""
    cursor: str = ""
    code: str | None = None
    error: str | None = None
