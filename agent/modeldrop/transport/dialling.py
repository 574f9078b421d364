"""paho's part: opening the socket (TCP, TLS, WebSocket), and the packets that manage a session."""

import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from modeldrop.config.loading import read_secret
from modeldrop.config.settings import Config, Endpoint
from modeldrop.protocol.errors import Code, Rejected

CONNECT_TIMEOUT_S = 20.0
RECEIVE_MAXIMUM = 65_535


@dataclass(frozen=True)
class Identity:
    endpoint: Endpoint
    client_id: str
    persistent: bool = False
    will: Callable[[], tuple[str, bytes]] | None = None
    """Gives the topic and payload of a retained message."""


class Control(paho.Client):
    """A paho client that never touches its socket once that is open: a `Link` feeds it."""

    def __init__(self, config: Config, identity: Identity, v5: bool) -> None:
        self.written: list[bytes] = []
        self.next_id: Callable[[], int] = lambda: 1
        self._unread = b""
        self._config, self._identity, self._v5 = config, identity, v5
        super().__init__(
            CallbackAPIVersion.VERSION2,
            identity.client_id,
            clean_session=None if v5 else not identity.persistent,
            protocol=paho.MQTTv5 if v5 else paho.MQTTv311,
            transport="websockets" if identity.endpoint.scheme.startswith("ws") else "tcp",
            reconnect_on_failure=False,
        )
        if identity.will:
            self.will_set(*identity.will(), qos=1, retain=True)

    def dial(self) -> Any:
        """Blocks until the socket is open. Secrets are read each time, so they can be renewed."""
        config, endpoint = self._config, self._identity.endpoint
        if config.username is not None:
            password = config.password_file and read_secret(config.password_file, "the password")
            self.username_pw_set(config.username, password)
        if endpoint.scheme in ("mqtts", "wss"):
            self.tls_set_context(tls_context(config))
        self.ws_set_options(endpoint.path)
        self.connect_timeout = CONNECT_TIMEOUT_S
        options: dict[str, Any] = {}
        if self._v5:
            wishes: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            wishes.ReceiveMaximum = RECEIVE_MAXIMUM
            if self._identity.persistent:
                wishes.SessionExpiryInterval = config.session_expiry_s
            options = {"clean_start": not self._identity.persistent, "properties": wishes}
        self.connect(endpoint.host, endpoint.port, config.keepalive_s, **options)
        return self.socket()

    def feed(self, packet: bytes) -> bool:
        """Handle one whole packet, and say whether it made sense."""
        self._unread = packet
        try:
            while self._unread:
                if self.loop_read() != paho.MQTT_ERR_SUCCESS:
                    return False
        except Exception:  # paho raises many kinds, some of them bare, for a bad packet
            return False
        return True

    def _sock_recv(self, bufsize: int) -> bytes:
        if not self._unread:
            raise BlockingIOError
        data, self._unread = self._unread[:bufsize], self._unread[bufsize:]
        return data

    def _sock_send(self, buf: bytes) -> int:
        self.written.append(bytes(buf))
        return len(buf)

    def _sock_close(self) -> None:
        self._sock = None

    def _mid_generate(self) -> int:
        return self.next_id()


def check_credentials(config: Config) -> None:
    """Fail now for a file that every connection would fail for."""
    if config.password_file:
        read_secret(config.password_file, "the password")
    if config.ca_file or config.cert_file:
        tls_context(config)
        urls = filter(None, (config.broker, config.update_broker))
        if not any(Endpoint.parse(url).scheme in ("mqtts", "wss") for url in urls):
            raise Rejected(
                Code.BAD_CONFIG,
                "a certificate is set, but the broker's URL is not mqtts:// or wss://",
            )


def tls_context(config: Config) -> ssl.SSLContext:
    reading = config.ca_file
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
        if reading := config.cert_file:
            # An empty password keeps OpenSSL from asking for one on the terminal.
            context.load_cert_chain(reading, config.cert_key_file, password="")
    except OSError as error:
        raise Rejected(Code.BAD_CONFIG, f"cannot load the certificate {reading}: {error}") from None
    if config.alpn:
        context.set_alpn_protocols([config.alpn])
    return context
