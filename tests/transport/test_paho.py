"""Each private name of paho's that we lean on. Check these before allowing a newer paho."""

import inspect
import re

import pytest
from paho.mqtt import client as paho

from modeldrop.transport.mqtt.connect import Control

OVERRIDDEN = {
    "_sock_recv": ["self", "bufsize"],
    "_sock_send": ["self", "buf"],
    "_sock_close": ["self"],
    "_mid_generate": ["self"],
}
ATTRIBUTES = {"_sock": paho.Client, "_socket": paho._WebsocketWrapper}


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_paho_still_calls_the_method_that_we_override(name):
    assert list(inspect.signature(getattr(paho.Client, name)).parameters) == OVERRIDDEN[name]
    assert f"self.{name}(" in inspect.getsource(paho)


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_paho_still_keeps_its_socket_where_we_reach_for_it(name):
    assert name in ATTRIBUTES[name].__init__.__code__.co_names


def test_we_use_no_other_private_name_of_pahos():
    ours = set(re.findall(r"(?:\.|def )(_[a-z]\w*)", inspect.getsource(Control)))
    theirs = set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", inspect.getsource(paho)))
    assert ours & theirs == {*OVERRIDDEN, *ATTRIBUTES}
