"""Which model a release hands its boxes to, and whether that leads in a circle."""

from collections.abc import Callable, Mapping
from typing import Any

from modeldrop.protocol.errors import Code, Rejected


def second_model(recipe: Mapping[str, Any]) -> str | None:
    then = recipe.get("then")
    model = then.get("model") if isinstance(then, Mapping) else None
    return model if isinstance(model, str) else None


def refuse_cycle(
    model: str, second: str | None, second_of: Callable[[str], str | None], where: str = ""
) -> None:
    """Raises if `model`, by handing its boxes to `second`, would get them back."""
    path = [model]
    while second and second not in path:
        path.append(second)
        second = second_of(second)
    if second == model:
        cycle = " -> ".join([*path, model])
        raise Rejected(Code.BAD_RECIPE, f"[then] would make a cycle{where}: {cycle}")
