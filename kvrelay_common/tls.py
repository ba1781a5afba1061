"""Certificate files, checked when they are named so that a fault is not first seen in a handshake."""

from __future__ import annotations

import ssl
from dataclasses import dataclass
from pathlib import Path

from kvrelay_proto.errors import StartupError

# Cluster processes check one another for this name, not an address, so one certificate fits any host.
MEMBER_NAME = "member.kvrelay.invalid"
CA_FILE = "ca.pem"


@dataclass(frozen=True, slots=True)
class Identity:
    """A certificate chain and its private key."""

    certificate: Path
    key: Path

    @classmethod
    def in_folder(cls, folder: Path, name: str) -> Identity:
        return cls(folder / f"{name}.pem", folder / f"{name}-key.pem")

    def pem(self) -> tuple[bytes, bytes]:
        return self.key.read_bytes(), self.certificate.read_bytes()

    def load_into(self, context: ssl.SSLContext, flags: str) -> None:
        try:
            # With no password given, OpenSSL would ask at the terminal.
            context.load_cert_chain(self.certificate, self.key, password="")
        except (OSError, ValueError) as error:
            cause = (
                "they are not a PEM certificate and its unencrypted key"
                if isinstance(error, ssl.SSLError)
                else getattr(error, "strerror", error)
            )
            raise StartupError(
                f"cannot use {self.certificate} with its key: {cause}. "
                f"Check {flags}. `kvrelay certs` makes such files."
            ) from None


def trusting(ca_file: str | Path | None, flag: str, *, as_server: bool = False) -> ssl.SSLContext:
    """A context that accepts only peers that the CA, or with None one of the system's, has signed."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if as_server else ssl.PROTOCOL_TLS_CLIENT)
    context.verify_mode = ssl.CERT_REQUIRED
    try:
        context.load_verify_locations(ca_file) if ca_file else context.load_default_certs()
    except (OSError, ValueError) as error:
        is_malformed = isinstance(error, ssl.SSLError)
        cause = "it holds no PEM certificate" if is_malformed else getattr(error, "strerror", error)
        raise StartupError(
            f"cannot use {ca_file} as a CA: {cause}. Check {flag}. `kvrelay certs` makes such a file."
        ) from None
    return context


class MutualTls:
    """The certificate that coordinators and nodes present to one another, and the CA that must sign it."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        self.identity = Identity.in_folder(self.folder, "member")
        self.accepting = trusting(self.folder / CA_FILE, "--tls-dir", as_server=True)
        self.dialling = trusting(self.folder / CA_FILE, "--tls-dir")
        for context in (self.accepting, self.dialling):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            self.identity.load_into(context, "--tls-dir")
        self.ca_pem = (self.folder / CA_FILE).read_bytes()
        self.identity_pem = self.identity.pem()
        self._check_handshake()

    def _check_handshake(self) -> None:
        """A handshake with itself finds a certificate that has expired or is another CA's."""
        there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
        caller = self.dialling.wrap_bio(back, there, server_hostname=MEMBER_NAME)
        for end in (caller, self.accepting.wrap_bio(there, back, server_side=True)) * 2:
            try:
                end.do_handshake()
            except ssl.SSLWantReadError:
                continue
            except ssl.SSLError as error:
                cause = getattr(error, "verify_message", error.reason)
                raise StartupError(
                    f"other members would refuse {self.identity.certificate}: {cause}. "
                    "Make a new folder with `kvrelay certs`, and give it to all of them."
                ) from None


def first_name_in(certificate: str | Path) -> str:
    """A name for which the certificate is valid."""
    from cryptography import x509

    leaf = x509.load_pem_x509_certificates(Path(certificate).read_bytes())[0]
    names = [
        str(name.value)
        for extension in leaf.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
        if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    names += [str(each.value) for each in leaf.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)]
    if not names:
        raise StartupError(f"{certificate} names no host. Give --ssl-certfile a server's certificate.")
    return names[0].replace("*", "any")


def is_handshake_failure(message: str) -> bool:
    """gRPC reports one as it does a server that is down, and only its text differs."""
    signs = ("certificate_verify_failed", "wrong_version_number", "peer name", "hostname verification")
    return any(sign in message.lower() for sign in signs)


def speaks_tls(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        return bool(ssl.get_server_certificate((host.strip("[]"), int(port)), timeout=2))
    except (OSError, ValueError, OverflowError):
        return False
