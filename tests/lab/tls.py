"""A private certificate authority, in a scratch folder."""

import datetime
import ssl
import subprocess
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.lab.programs import need


class Authority:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.file = self._write("ca", self._key, x509.BasicConstraints(ca=True, path_length=None))[0]

    def issue(self, name, passphrase=None):
        """The paths of a certificate for this DNS name, and of its key."""
        names = x509.SubjectAlternativeName([x509.DNSName(name)])
        return self._write(name, ec.generate_private_key(ec.SECP256R1()), names, passphrase)

    def server_context(self, name):
        """For a server that insists on a client certificate."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.issue(name))
        context.load_verify_locations(self.file)
        context.verify_mode = ssl.CERT_REQUIRED
        return context

    def _write(self, name, key, extension, passphrase=None):
        now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={each}") for each in ("ca", name))
        builder = x509.CertificateBuilder(
            issuer, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        certificate = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        lock = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
        paths = self.folder / f"{name}.pem", self.folder / f"{name}.key"
        paths[0].write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
        paths[1].write_bytes(key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock))
        return tuple(map(str, paths))


def certify(name):
    """Write ./ca.pem and ./tls.key: a certificate for this name alone, which is its own authority."""
    command = (
        f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout tls.key -out ca.pem -subj /CN={name}"
    )
    subprocess.run([need("openssl"), *command.split(), "-addext", f"subjectAltName=DNS:{name}"], check=True)
