"""The error for a model that TVM cannot compile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from modeldrop.protocol.errors import Code, Rejected, Unavailable

REFUSAL = "TVM cannot compile"
"""How each message begins whose cause is the model, and not the target or this machine."""


def refuse(subject: str, cause: str = "") -> NoReturn:
    message = f"{REFUSAL} {subject}"
    raise Rejected(Code.COMPILE_FAILED, f"{message}: {cause}" if cause else message)


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    """TVM reports what it cannot take with every kind of exception, bare assertions included."""
    try:
        yield
    except Exception as error:
        is_named = isinstance(error, Rejected) and error.code == Code.COMPILE_FAILED
        if is_named or isinstance(error, Unavailable):
            raise
        refuse(subject, " ".join(str(error).split())[:400] or type(error).__name__)
