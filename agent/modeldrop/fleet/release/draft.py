"""A recipe in the making, which remembers where each of its choices came from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modeldrop.fleet.release.labels import Labels
from modeldrop.protocol.recipe import read_recipe

RECIPE, FLAGS, GRAPH = "the recipe", "the options", "the graph's last operator"
_SCALING = ("picture.scale", "picture.mean", "picture.std")
_RESIZING = ("picture.resize", "picture.crop_fraction", "picture.max_side", "picture.align")
# Half of such a group from one source and half from another would mean nothing.
_GROUPS = (_SCALING, _RESIZING, ("picture.width", "picture.height"))
_TOPICS = {
    "task": ("task",),
    "head": ("detection.head", "detection.box_order"),
    "activation": ("activation",),
    "pooling": ("pooling",),
    "resize": (*_RESIZING, "picture.width", "picture.height", "picture.filter"),
    "scaling": (*_SCALING, "picture.channels"),
}


@dataclass
class Draft:
    """Keys within a table are written `table.key`."""

    recipe: dict[str, Any] = field(default_factory=dict)
    labels: Labels | None = None
    notes: list[str] = field(default_factory=list)
    """What the operator should know besides the choices."""
    code: bytes | None = None
    origins: dict[str, str] = field(default_factory=dict)
    implicit: dict[str, Any] = field(default_factory=dict)
    """Choices that a device makes by itself. They stay out of the recipe, so that the same files
    and options make the same version as they did with an earlier modeldrop."""
    labels_numbered: bool = False

    def get(self, key: str) -> Any:
        table, _, name = key.rpartition(".")
        return (self.recipe.get(table, {}) if table else self.recipe).get(name)

    def is_the_users(self, key: str) -> bool:
        return self.origins.get(key) in (RECIPE, FLAGS)

    def set(self, key: str, value: Any, origin: str, *, implicit: bool = False) -> None:
        self.origins[key] = origin
        table, _, name = key.rpartition(".")
        if implicit:
            self.implicit[key] = value
        elif table:
            self.recipe[table] = self.recipe.get(table, {}) | {name: value}
        else:
            self.recipe[name] = value

    def require(self, feature: str) -> None:
        """For what no key shows. A device that lacks it then refuses the release as unsupported."""
        self.recipe["requires"] = sorted({*read_recipe(self.recipe).requires, feature})

    def offer(self, recipe: Mapping[str, Any], origin: str) -> None:
        """Takes what no earlier source has chosen."""
        offered = dict(flattened(recipe))
        if "picture.mean" in offered and any(map(self.is_the_users, _SCALING)):
            mean, std = offered["picture.mean"], offered["picture.std"]
            if not self.scales_by(mean, std):
                self.notes.append(
                    f"the given scaling differs from {origin}: mean {_shown(mean)}, std "
                    f"{_shown(std)}. Unless the model was trained with it, answers will be wrong"
                )
        taken = set(self.origins)
        taken.update(*(group for group in _GROUPS if taken.intersection(group)))
        for key, value in offered.items():
            if key not in taken:
                self.set(key, value, origin)

    @property
    def has_scaling(self) -> bool:
        return any(self.get(key) is not None for key in _SCALING)

    def scales_by(self, mean: Any, std: Any) -> bool:
        """Whether the recipe's scaling comes to about this one, which is for pixels of 0..255."""
        scale, own_mean, own_std = (self.get(key) for key in _SCALING)
        pixels = np.array([[0], [255]])
        own = (pixels * (scale or 1) - np.array(own_mean or 0)) / np.array(own_std or 1)
        return bool(np.allclose(own, (pixels - np.array(mean)) / np.array(std), 0.02, 0.02))

    def choices(self) -> Iterator[str]:
        """A line for each topic, such as `resize: letterbox (from the recipe)`."""
        for topic, keys in _TOPICS.items():
            by_origin: dict[str, list[str]] = {}
            for key in (key for key in keys if key in self.origins):
                name, value = key.rpartition(".")[2], self.implicit.get(key, self.get(key))
                part = _shown(value) if name == topic else f"{name} {_shown(value)}"
                by_origin.setdefault(self.origins[key], []).append(part)
            if by_origin:
                parts = (f"{', '.join(p)} (from {origin})" for origin, p in by_origin.items())
                yield f"{topic}: {'; '.join(parts)}"
        if self.labels:
            yield f"labels: {len(self.labels)} (from {self.origins['labels']})"

    def to_toml(self) -> str:
        """A recipe file that makes the same choices, with the labels in it."""
        import tomlkit

        document, tables = tomlkit.document(), dict[str, Any]()
        values = dict(flattened(self.recipe)) | self.implicit
        if self.labels:
            values["labels"] = tomlkit.item([name or "" for name in self.labels]).multiline(True)
        for key, value in values.items():
            # `push` derives the first two, and the labels here are shifted already.
            if key in ("format", "requires", "label_offset"):
                continue
            table, dot, name = key.partition(".")
            item = tomlkit.item(value)
            if key in self.origins and not self.is_the_users(key):
                item.comment(f"from {self.origins[key]}")
            if dot:
                tables.setdefault(table, tomlkit.table()).add(name, item)
            else:
                document.add(key, item)
        document.update(tables)
        return tomlkit.dumps(document)


def _shown(value: Any) -> str:
    values = value if isinstance(value, list) else [value]
    return ",".join(f"{each:g}" if isinstance(each, float) else str(each) for each in values)


def flattened(recipe: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in recipe.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value
