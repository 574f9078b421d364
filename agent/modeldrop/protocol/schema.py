"""The base of every message schema, and the field types that they share."""

import hashlib
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, StringConstraints, ValidationError

from modeldrop.protocol.errors import Code, Rejected

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"

Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
Version = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+-]{0,63}$")]


def digest_of(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def first_problem(error: ValidationError) -> str:
    """One line about the first thing that is wrong, without the value, which may be a secret."""
    problem = error.errors(include_url=False)[0]
    place = ".".join(map(str, problem["loc"]))
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place}: {message}" if place else message


class Schema(BaseModel):
    """Unknown fields are ignored, so that an old reader survives a new writer."""

    model_config = ConfigDict(frozen=True, defer_build=True, protected_namespaces=())

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise Rejected(
                Code.MALFORMED, f"not a valid {cls.__name__}: {first_problem(error)}"
            ) from None

    def encode(self) -> bytes:
        return self.model_dump_json(by_alias=True).encode()


class Versioned(Schema):
    """A signed or stored document, which can insist that its reader knows certain fields."""

    format: int = 1
    requires: tuple[str, ...] = ()

    def check_supported(self) -> None:
        kind = type(self).__name__.lower()
        if self.format != 1:
            raise Rejected(
                Code.UNSUPPORTED,
                f"the {kind} has format {self.format} and this modeldrop reads 1: upgrade it",
            )
        if unknown := [name for name in self.requires if name not in type(self).model_fields]:
            raise Rejected(
                Code.UNSUPPORTED,
                f"the {kind} requires {', '.join(unknown)}, which this modeldrop lacks: upgrade it",
            )
