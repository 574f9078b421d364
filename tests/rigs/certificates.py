"""A private authority, and what it signs."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._key = folder, ec.generate_private_key(ec.SECP256R1())
        signs_only = x509.KeyUsage(*[False] * 5, True, True, False, False)
        extensions = [(x509.BasicConstraints(True, None), True), (signs_only, True)]
        self.certificate = self._sign("ca", self._key, 365, extensions)

    def issue(self, name, days=365):
        """The paths of a certificate and its key, for the host `name` and for 127.0.0.1."""
        key, path = ec.generate_private_key(ec.SECP256R1()), self.folder / f"{name}.key"
        form = serialization.PrivateFormat.PKCS8
        path.write_bytes(key.private_bytes(_PEM, form, serialization.NoEncryption()))
        names = [x509.DNSName(name), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
        return self._sign(name, key, days, [(x509.SubjectAlternativeName(names), False)]), path

    def listener(self, name="broker.test", days=365):
        """Lines for a Mosquitto listener."""
        return "certfile {}\nkeyfile {}\n".format(*self.issue(name, days))

    def _sign(self, name, key, days, extensions):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - 30 * day,
            not_valid_after=now + days * day,
        )
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        subject = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        for extension, critical in [*extensions, (issuer, False), (subject, False)]:
            builder = builder.add_extension(extension, critical)
        path = self.folder / f"{name}.crt"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM))
        return path
