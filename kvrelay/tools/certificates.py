"""Makes a cluster's own certificate authority, and the two certificates that it signs."""

from __future__ import annotations

import datetime
import ipaddress
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from kvrelay_common.tls import CA_FILE, MEMBER_NAME, Identity
from kvrelay_proto.errors import StartupError

LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")

_PEM = serialization.Encoding.PEM
_CLOCK_SKEW = datetime.timedelta(hours=1)


def make_certificates(
    folder: Path, hosts: Sequence[str] = (), days: int = 825, replace: bool = False
) -> list[Path]:
    """`hosts` are the names by which clients reach a coordinator. Returns the files."""
    server_names = [_subject_name(host) for host in dict.fromkeys((*LOCAL_HOSTS, *hosts))]
    authority = _Authority(days)
    files = {folder / CA_FILE: (authority.certificate(), 0o644)}
    for name, subject_names, uses in (
        ("server", server_names, []),
        ("member", [x509.DNSName(MEMBER_NAME)], [ExtendedKeyUsageOID.CLIENT_AUTH]),
    ):
        identity = Identity.in_folder(folder, name)
        certificate, key = authority.issue(name, subject_names, [ExtendedKeyUsageOID.SERVER_AUTH, *uses])
        files |= {identity.certificate: (certificate, 0o644), identity.key: (key, 0o600)}
    if not replace and (taken := [path for path in files if os.path.lexists(path)]):
        raise StartupError(
            f"{taken[0]} exists, and a cluster may be using it. Name another folder, or add --force."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, (content, mode) in files.items():
            if replace:
                path.unlink(missing_ok=True)  # an old file would keep its mode
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(content)
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error.strerror}. Name another folder.") from None
    return list(files)


def _subject_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if host.lower() != MEMBER_NAME and re.fullmatch(r"(\*\.)?[\w-]+(\.[\w-]+)*", host, re.ASCII):
            return x509.DNSName(host)
    raise StartupError(f"--host is {host!r}. Give a host name or an IP address, with no scheme or port.")


class _Authority:
    """Its key is never saved, so nobody can sign a further certificate."""

    def __init__(self, days: int) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _common_name(f"kvrelay CA {secrets.token_hex(4)}")
        now = datetime.datetime.now(datetime.timezone.utc)
        self._validity = now - _CLOCK_SKEW, now + datetime.timedelta(days=days)

    def certificate(self) -> bytes:
        return self._sign(self._draft(self._name, self._key.public_key(), is_ca=True))

    def issue(
        self, name: str, subject_names: Sequence[x509.GeneralName], uses: Sequence[x509.ObjectIdentifier]
    ) -> tuple[bytes, bytes]:
        """A certificate and its key."""
        key = ec.generate_private_key(ec.SECP256R1())
        draft = (
            self._draft(_common_name(f"kvrelay {name}"), key.public_key(), is_ca=False)
            .add_extension(x509.SubjectAlternativeName(subject_names), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        pkcs8 = serialization.PrivateFormat.PKCS8
        return self._sign(draft), key.private_bytes(_PEM, pkcs8, serialization.NoEncryption())

    def _draft(
        self, subject: x509.Name, key: ec.EllipticCurvePublicKey, is_ca: bool
    ) -> x509.CertificateBuilder:
        usage = x509.KeyUsage(
            digital_signature=True,
            key_cert_sign=is_ca,
            crl_sign=is_ca,
            content_commitment=False,
            key_encipherment=False,
            data_encipherment=False,
            key_agreement=False,
            encipher_only=False,
            decipher_only=False,
        )
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            x509.CertificateBuilder(self._name, subject, key, x509.random_serial_number())
            .not_valid_before(self._validity[0])
            .not_valid_after(self._validity[1])
            .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
            .add_extension(signer, critical=False)
        )

    def _sign(self, draft: x509.CertificateBuilder) -> bytes:
        return draft.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


def _common_name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
