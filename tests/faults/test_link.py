"""The poor link of the fault tests. If it stopped taking connections, they would blame a device."""

import socket

from rigs import link as links
from rigs.broker import Wire
from rigs.link import PoorLink
from rigs.waiting import until


def test_link_takes_connections_after_a_cut_during_an_accept(broker, monkeypatch):
    with PoorLink(broker.port) as link:
        spawn, cuts = links._spawn, []

        def cut_and_spawn(*work):
            monkeypatch.undo()
            cuts.append(link.cut())
            spawn(*work)

        monkeypatch.setattr(links, "_spawn", cut_and_spawn)
        with socket.create_connection(("127.0.0.1", link.port)):
            until(lambda: cuts)
        wire = Wire(link.port)
        assert wire.client.is_connected()
        wire.close()
