"""How a long operation says what it is doing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """`kind` is `note`, `compile`, `upload`, `wave`, `device` or `fleet`; more may come.

    `text` is for people. A `fleet` notice counts devices, and comes ahead of the `device` notices
    that it sums up.
    """

    kind: str
    text: str
    device: str | None = None
    done: int | None = None
    total: int | None = None
    code: str | None = None


Notify = Callable[[Notice], None]


def ignore(notice: Notice) -> None:
    pass
