"""The PP-OCR recogniser in the rapidocr package, read by the CTC example, against that package."""

from collections.abc import Iterator
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from exporters.common import ROOT, Verdict, predict

_LINES = [
    "Hello, balloon 1100",
    "KA-05 MN 4821",
    "Best before 2027/03/14",
    "The quick brown fox jumps over the lazy dog, twice.",
    "7",
]


def compare(folder: Path) -> Iterator[Verdict]:
    import onnx
    import rapidocr

    models = Path(rapidocr.__file__).parent / "models"
    paths = {part: next(models.glob(f"*_{part.lower()}_*.onnx")) for part in ("Det", "Cls", "Rec")}
    # With the paths given, it downloads nothing.
    settings = {f"{part}.model_path": str(path) for part, path in paths.items()}
    engine = rapidocr.RapidOCR(params=settings | {"Global.log_level": "error"})
    metadata = {entry.key: entry.value for entry in onnx.load(paths["Rec"]).metadata_props}
    dictionary = folder / "dictionary.txt"
    dictionary.write_text(metadata["character"], encoding="utf-8")
    files = [_drawn(text, 28 + 8 * at, folder / f"line{at}.png") for at, text in enumerate(_LINES)]
    options = "--recipe", ROOT / "configs/recipes/code/ctc.toml", "--labels", dictionary
    agreed, right, apart = 0, 0, 0.0
    for text, path, result in zip(
        _LINES, files, predict(paths["Rec"], files, *options), strict=True
    ):
        theirs, (ours,) = engine(path, use_det=False, use_cls=False), result["predictions"]
        agreed, right = agreed + (ours["label"] == theirs.txts[0]), right + (ours["label"] == text)
        apart = max(apart, abs(ours["score"] - theirs.scores[0]))
    detail = f"text of {agreed} of {len(files)} lines ({right} as drawn), scores within {apart:.4f}"
    yield Verdict(paths["Rec"].stem, agreed == len(files) and apart < 0.05, detail)


def _drawn(text: str, size: int, path: Path) -> Path:
    font = ImageFont.load_default(size)
    picture = Image.new("RGB", (round(font.getlength(text)) + 16, size * 3 // 2), "ivory")
    ImageDraw.Draw(picture).text((8, size // 8), text, "navy", font)
    picture.save(path)
    return path
