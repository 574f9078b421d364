import json

import pytest

from rigs.worker import RunningWorker, load_of


@pytest.fixture
def start(tmp_path):
    """Starts a worker on a model, with a recipe, a list of labels, and limits as keywords."""
    workers = []

    def start(model, recipe=None, labels=None, **limits):
        path = tmp_path / f"labels-{len(workers)}.json"
        path.write_text(json.dumps(labels))
        workers.append(RunningWorker(load_of(model, recipe, labels and path, **limits)))
        return workers[-1]

    yield start
    for worker in workers:
        worker.close()
