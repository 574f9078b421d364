"""The names of a fleet's models, for brokers that give no retained messages for wildcards."""

import contextlib
from typing import Annotated

from pydantic import Field

from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.schema import Name, Versioned

MAX_LISTED_MODELS = 256
_MAX_BYTES = 32 * 1024


class ModelList(Versioned):
    """On `all/desired/_models`. It is not signed: it only says which topics are worth reading."""

    models: Annotated[tuple[Name, ...], Field(max_length=MAX_LISTED_MODELS)]


def listed_models(payload: bytes) -> frozenset[str]:
    """None are listed by a payload that is malformed, too large or of a later format."""
    with contextlib.suppress(Rejected):
        listed = ModelList.decode(payload if len(payload) <= _MAX_BYTES else b"")
        listed.check_supported()
        return frozenset(listed.models)
    return frozenset()
