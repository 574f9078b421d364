"""The error for a model that TVM cannot compile."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from modeldrop.protocol.errors import Code, ModeldropError, Rejected


def refuse(subject: str, cause: str = "") -> NoReturn:
    message = f"TVM cannot compile {subject}"
    raise Rejected(Code.COMPILE_FAILED, f"{message}: {cause}" if cause else message)


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    """TVM reports what it cannot take with every kind of exception, bare assertions included."""
    try:
        yield
    except ModeldropError as error:
        raise Rejected(Code.COMPILE_FAILED, error.message) from error
    except Exception as error:
        refuse(subject, " ".join(str(error).split())[:400] or type(error).__name__)
