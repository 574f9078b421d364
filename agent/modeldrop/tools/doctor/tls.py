"""Checks of the way to the broker: its name, its port, and the certificates on both sides."""

import calendar
import socket
import ssl
import time
from collections.abc import Iterator
from pathlib import Path

from cryptography import x509

from modeldrop.config.settings import Config, Endpoint
from modeldrop.tools.doctor.findings import Finding, failed, ok, warning
from modeldrop.transport.mqtt.connect import CONNECT_TIMEOUT_S, tls_context

_SOON_DAYS = 30
# By OpenSSL's verify code.
_REMEDIES = {
    9: "set this board's clock",
    10: "renew the broker's certificate, or set this board's clock",
    **dict.fromkeys((62, 64), "use a host name that the certificate lists, or reissue it"),
    **dict.fromkeys((2, 18, 19, 20, 21), "give the CA that signed it: ca_file, or --ca-file"),
}


def check_route(config: Config, endpoint: Endpoint) -> Iterator[Finding]:
    """Blocks."""
    secure = endpoint.scheme in ("mqtts", "wss")
    if secure and config.cert_file:
        yield from _check_own_certificate(config.cert_file)
    try:
        plain = socket.create_connection((endpoint.host, endpoint.port), CONNECT_TIMEOUT_S)
    except OSError as error:
        yield failed("broker", f"cannot reach {endpoint}: {error}", _way_remedy(error, endpoint))
        return
    with plain:
        if secure:
            yield _check_handshake(config, endpoint, plain)
        elif plain.getpeername()[0] == plain.getsockname()[0]:
            yield ok("tls", "not needed: the broker is on this machine")
        else:
            exposed = "the password, models and jobs" if config.password_file else "models and jobs"
            yield warning("tls", f"off, so {exposed} travel in the clear", "use an mqtts:// URL")


def _way_remedy(error: OSError, endpoint: Endpoint) -> str:
    if isinstance(error, socket.gaierror):
        return "check the host name, and this board's DNS"
    if isinstance(error, ConnectionRefusedError):
        return (
            "start the broker, or correct the port. Mosquitto 2 takes other machines only with "
            f"`listener {endpoint.port}` in its config"
        )
    return "check this board's network, and any firewall on the way"


def _check_handshake(config: Config, endpoint: Endpoint, plain: socket.socket) -> Finding:
    try:
        with tls_context(config).wrap_socket(plain, server_hostname=endpoint.host) as secured:
            version, theirs = secured.version(), secured.getpeercert() or {}
    except ssl.SSLCertVerificationError as error:
        remedy = _REMEDIES.get(error.verify_code, "reissue the broker's certificate")
        return failed("tls", f"the broker's certificate is refused: {error.verify_message}", remedy)
    except OSError as error:
        remedy = "check that this port speaks TLS, and whether it wants cert_file or alpn"
        return failed("tls", f"no handshake with {endpoint}: {error}", remedy)
    days = (ssl.cert_time_to_seconds(str(theirs["notAfter"])) - time.time()) / 86400
    detail = f"{version}; the broker's certificate ends in {days:.0f} days"
    return ok("tls", detail) if days > _SOON_DAYS else warning("tls", detail, "renew it")


def _check_own_certificate(path: Path) -> Iterator[Finding]:
    certificate = x509.load_pem_x509_certificate(path.read_bytes())
    # Debian 12's cryptography has only the second, which later ones warn of.
    ends = getattr(certificate, "not_valid_after_utc", None) or certificate.not_valid_after
    days = (calendar.timegm(ends.timetuple()) - time.time()) / 86400
    remedy = "renew it, and run `modeldrop enroll --cert-file FILE --cert-key-file FILE`"
    if days < 0:
        yield failed("tls", f"this device's certificate ended on {ends:%Y-%m-%d}", remedy)
    elif days < _SOON_DAYS:
        yield warning("tls", f"this device's certificate ends in {days:.0f} days", remedy)
