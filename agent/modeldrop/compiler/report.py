"""What `inspect` finds out about a model file, whatever its format."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.release import Needs
from modeldrop.protocol.runtimes import RUNTIMES
from modeldrop.runtimes.base import Description


@dataclass(frozen=True)
class Report:
    path: Path
    runtime: str
    """The runtime whose format this is."""
    description: Description | None
    """None where the file does not describe itself."""
    obstacles: Mapping[str, tuple[str, ...]]
    """For its own runtime and each that it can be compiled for: what stands in the way."""
    needs: Needs = field(default_factory=Needs)
    operators: Mapping[str, int] = field(default_factory=dict)
    """How often each occurs, the commonest first."""
    weight_bytes: int | None = None
    details: Mapping[str, int | str] = field(default_factory=dict)
    """Particular to the format, such as `schema_version` and `subgraphs`."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    """What the exporter noted in the file."""
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    """`probabilities` or `logits`, for each output whose last operator shows which."""
    external_files: tuple[str, ...] = ()
    """The files beside it that hold weights."""
    has_dynamic_range: bool = False
    """Whether a layer with 8-bit weights takes floats, which it quantises at each job."""

    def check(self) -> None:
        """Raise Rejected(BAD_MODEL) if the file cannot run on its own runtime."""
        if causes := self.obstacles[self.runtime]:
            title = RUNTIMES[self.runtime].title
            raise Rejected(
                Code.BAD_MODEL, f"{self.path} cannot run on {title}: {'; '.join(causes)}"
            )

    def as_json(self) -> dict[str, Any]:
        described = asdict(self.description) if self.description else {}
        return {
            "file": str(self.path),
            "runtime": self.runtime,
            **self.details,
            "weight_bytes": self.weight_bytes,
            "needs": self.needs.model_dump(),
            "signatures": described.get("signatures"),
            "stateful": described.get("stateful"),
            "operators": dict(self.operators),
            "obstacles": dict(self.obstacles),
        }
