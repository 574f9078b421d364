"""Reading a result's predictions, without parsing the tensors that may follow them."""

import json
from typing import Any

_KEY = b',"predictions":'


def predictions_in(result: bytes, header_length: int) -> tuple[list[dict[str, Any]], int, int]:
    """The predictions, and where their JSON starts and ends. Raises ValueError if it has none."""
    start = result.index(_KEY, 0, header_length or None) + len(_KEY)
    text = result[start : header_length or None].decode()
    predictions, end = json.JSONDecoder().raw_decode(text)
    if not (isinstance(predictions, list) and all(isinstance(p, dict) for p in predictions)):
        raise ValueError("the predictions are not a list of objects")
    return predictions, start, start + len(text[:end].encode())
