"""A board's agent is upgraded, or downgraded again, under the models that it serves."""

from rigs import models, released
from rigs.load import tensor_job


def test_probation_that_an_earlier_release_began_goes_on_and_its_state_can_go_back(fleet, tmp_path):
    pi = released.daemon(fleet)
    fleet.push(models.picky(tmp_path / "v1", rows=100), version="v1")
    fleet.push(models.picky(tmp_path / "v2", rows=50), version="v2", probation=3600)
    released.upgrade(pi)
    assert pi.ask("m", tensor_job("index", "INT32", [1]))["model_version"] == "v2"
    assert pi.ask("m", tensor_job("index", "INT32", [70]))["model_version"] == "v1"
    pi.until(lambda: pi.update("m")["phase"] == "rolled_back")

    pi.stop()
    pi.command = released.command()
    pi.start()
    assert pi.ask("m", tensor_job("index", "INT32", [1]))["model_version"] == "v1"
    fleet.push(models.picky(tmp_path / "v3", rows=101), version="v3")
    # The copy that 0.1.0 does not know of is now out of date, and must not win.
    fetched = released.upgrade(pi).log().count(": fetching")
    assert pi.ask("m", tensor_job("index", "INT32", [1]))["model_version"] == "v3"
    assert fetched == 3 and not pi.health()["problems"]
