"""A model's names, shapes and types: what its clients depend on."""

from collections.abc import Mapping
from typing import Any


def interface_change(old: Mapping[str, Any], new: Mapping[str, Any]) -> str | None:
    """The first difference between two `{inputs, outputs, signatures}`, or None."""
    for side in ("inputs", "outputs"):
        before, after = _describe(old.get(side, ())), _describe(new.get(side, ()))
        if before != after:
            return f"the {side} change from {before} to {after}"
    for name, signature in old.get("signatures", {}).items():
        if name not in new.get("signatures", {}):
            return f"the signature {name} is gone"
        if change := interface_change(signature, new["signatures"][name]):
            return f"in signature {name}, {change}"
    return None


def _describe(tensors: Any) -> str:
    return ", ".join(
        sorted(f"{t.get('name')} {t.get('datatype')} {t.get('shape')}" for t in tensors)
    )
