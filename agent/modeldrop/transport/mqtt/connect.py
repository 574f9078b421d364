"""paho's part: opening the socket (TCP, TLS, WebSocket), and the packets that manage a session."""

import socket
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from modeldrop.config.loading import check_secret_exists, read_secret
from modeldrop.config.settings import Config, Endpoint
from modeldrop.protocol.errors import Code, Rejected
from modeldrop.protocol.redaction import redacted
from modeldrop.transport.mqtt.capabilities import Capabilities

CONNECT_TIMEOUT_S = 20.0
RECEIVE_MAXIMUM = 65_535


@dataclass(frozen=True)
class ClientOptions:
    endpoint: Endpoint
    client_id: str
    persistent: bool = False
    will: Callable[[], tuple[str, bytes]] | None = None
    """Gives the topic and payload of a retained message."""
    fallbacks: tuple[Endpoint, ...] = ()
    """Tried in order while `endpoint` takes no connection."""

    @classmethod
    def of(cls, brokers: Sequence[Endpoint], client_id: str, **options: Any) -> Self:
        return cls(brokers[0], client_id, fallbacks=tuple(brokers[1:]), **options)


class Control(paho.Client):
    """A paho client that never touches its socket once that is open: a `Link` feeds it.

    No other code uses paho's private names. tests/transport/test_paho.py lists them.
    """

    def __init__(
        self, config: Config, identity: ClientOptions, v5: bool, known: Capabilities
    ) -> None:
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
            self.will_set(*identity.will(), qos=min(1, known.max_qos), retain=known.retain)

    def dial(self) -> socket.socket:
        """Blocks until the socket is open. Secrets are read each time, so they can be renewed."""
        config, endpoint = self._config, self._identity.endpoint
        if config.username is not None:
            file = config.password_file
            self.username_pw_set(
                config.username, read_secret(file, "the password") if file else None
            )
        if endpoint.scheme in ("mqtts", "wss"):
            self.tls_set_context(tls_context(config))
        self.ws_set_options(endpoint.path)
        self.connect_timeout = CONNECT_TIMEOUT_S
        options: dict[str, Any] = {}
        if self._v5:
            wanted: Any = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            wanted.ReceiveMaximum = RECEIVE_MAXIMUM
            if self._identity.persistent:
                wanted.SessionExpiryInterval = config.session_expiry_s
            options = {"clean_start": not self._identity.persistent, "properties": wanted}
        self.connect(endpoint.host, endpoint.port, config.keepalive_s, **options)
        stream: Any = self.socket()
        # After a WebSocket's handshake, its frames are ours too.
        opened: socket.socket = stream._socket if self.transport == "websockets" else stream
        return opened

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

    def _sock_send(self, buf: bytes | bytearray) -> int:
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
    if setting := next((n for n in ("ca_file", "cert_file", "alpn") if getattr(config, n)), None):
        tls_context(config)
        brokers = (*config.brokers(), *config.brokers(updates=True))
        if not any(broker.scheme in ("mqtts", "wss") for broker in brokers):
            raise Rejected(
                Code.BAD_CONFIG, f"{setting} is set, but the broker's URL is not mqtts:// or wss://"
            )


def tls_context(config: Config) -> ssl.SSLContext:
    """With `ca_file`, the system's authorities are not trusted."""
    try:
        context = ssl.create_default_context(cafile=config.ca_file)
    except OSError as error:
        raise _unloadable(f"ca_file {config.ca_file}", error) from None
    if config.cert_key_file:
        check_secret_exists(config.cert_key_file, "cert_key_file")
    if config.cert_file:
        files = f"cert_file {config.cert_file} with the key in "
        files += str(config.cert_key_file or "the same file (cert_key_file names another)")

        def refuse() -> str:
            # OpenSSL would ask on the terminal, which a daemon lacks.
            raise Rejected(Code.BAD_CONFIG, f"cannot load {files}: remove the key's passphrase")

        try:
            context.load_cert_chain(config.cert_file, config.cert_key_file, refuse)
        except OSError as error:
            raise _unloadable(files, error) from None
    if config.alpn:
        context.set_alpn_protocols([config.alpn])
    return context


def _unloadable(files: str, error: OSError) -> Rejected:
    why = error.strerror
    if isinstance(error, ssl.SSLError):
        mismatch = error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")
        why = "the key is not the certificate's" if mismatch else "it is not in PEM form"
    return Rejected(Code.BAD_CONFIG, f"cannot load {redacted(files)}: {why}")
