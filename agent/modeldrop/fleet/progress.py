"""How a long operation says what it is doing."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Notice:
    """`kind` is `note`, `upload` or `device`; more may come. `text` is for people."""

    kind: str
    text: str
    device: str | None = None
    done: int | None = None
    total: int | None = None


Notify = Callable[[Notice], None]


def ignore(notice: Notice) -> None:
    pass
