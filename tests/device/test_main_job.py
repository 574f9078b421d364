import json
import subprocess

import numpy as np
import pytest

from rigs.fleet import X
from rigs.waiting import until


def test_pushed_model_serves_and_the_next_push_replaces_it(fleet, affine):
    pi = fleet.daemon()
    for scale in (2, 3):
        outcome = fleet.push(affine(scale), version=f"v{scale}")
        assert [(d.device, d.state) for d in outcome.devices] == [("pi", "done")]
        result = pi.ask("m")
        assert result["model_version"] == f"v{scale}"
        assert result["outputs"][0]["data"] == [scale * x for x in (1, 2, 3, 4)]
    pi.until(lambda: len(pi.workers()) == 1)
    assert pi.stop() == 0
    until(lambda: pi.status()["state"] == "stopped")
