"""What exports say of themselves. Each module reads one exporter's way of saying it."""

from pathlib import Path

from modeldrop.compiler.report import Report
from modeldrop.fleet.release.exporters import hugging_face, timm, ultralytics
from modeldrop.fleet.release.exporters.base import Export, Facts, fitted
from modeldrop.protocol.errors import Rejected
from modeldrop.protocol.text import printable

_READERS = (ultralytics.read, timm.read, hugging_face.read)


def read_facts(report: Report, folder: Path | None, notes: list[str]) -> Facts | None:
    """What cannot be read is left out with a note: a model is not refused for its metadata."""
    if report.description is None:
        return None
    export = Export(report, report.description.signatures[0], folder, notes)
    try:
        facts = next(filter(None, (read(export) for read in _READERS)), None)
        return facts and fitted(facts, export)
    except (
        Rejected,
        OSError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
    ) as error:
        cause = error.message if isinstance(error, Rejected) else repr(error)
        notes.append(printable(f"the export's metadata is damaged, and was ignored: {cause:.200}"))
        return None
