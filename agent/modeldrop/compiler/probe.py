"""Asks a runtime whether it has a model's operators. No list of ours could stay complete."""

from functools import partial
from pathlib import Path

from modeldrop.compiler.isolation import isolated
from modeldrop.protocol.errors import Code, ModeldropError
from modeldrop.runtimes import base

_TIMEOUT_S = 120.0


def loads_here(runtime: str, model: Path) -> bool:
    """False too where the runtime is not installed."""
    source = base.Source(runtime, {"model": str(model.absolute())})
    try:
        isolated("the runtime", Code.LOAD_FAILED, _TIMEOUT_S, partial(_load, source))
    except ModeldropError:
        return False
    return True


def _load(source: base.Source) -> None:
    base.load(source, 1)
