import shutil
import stat

import pytest
from cryptography import x509

from coordinator.access import Access
from kvrelay.tools.certificates import make_certificates
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import StartupError


def test_keys_are_private_and_nothing_is_replaced_unasked(tmp_path):
    files = make_certificates(tmp_path / "new", ["llm.example", "192.0.2.1"])
    keys = [path for path in files if b"PRIVATE KEY" in path.read_bytes()]
    assert [path.name for path in keys] == ["server-key.pem", "member-key.pem"]
    server = x509.load_pem_x509_certificate((tmp_path / "new/server.pem").read_bytes())
    names = server.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {"localhost", "127.0.0.1", "llm.example", "192.0.2.1"} < {str(name.value) for name in names}
    assert {stat.S_IMODE(path.stat().st_mode) for path in keys} == {0o600}

    before = [path.read_bytes() for path in files]
    with pytest.raises(StartupError, match="--force"):
        make_certificates(tmp_path / "new")
    assert before == [path.read_bytes() for path in files]
    keys[0].chmod(0o644)
    make_certificates(tmp_path / "new", replace=True)
    assert not set(before) & {path.read_bytes() for path in files}
    assert stat.S_IMODE(keys[0].stat().st_mode) == 0o600

    with pytest.raises(StartupError, match="no scheme or port"):
        make_certificates(tmp_path / "bad", ["llm.example:8000"])
    assert not (tmp_path / "bad").exists()


def test_files_that_cannot_work_are_refused_at_the_start(tmp_path, certs, other_certs):
    mixed = shutil.copytree(certs, tmp_path / "mixed")
    shutil.copy(other_certs / "ca.pem", mixed)
    for settings, words in (
        ({"tls_dir": tmp_path}, "ca.pem.*No such file.*--tls-dir"),
        ({"tls_dir": mixed}, "other members would refuse"),
        ({"ssl_keyfile": certs / "server-key.pem"}, "needs --ssl-certfile"),
        ({"ssl_certfile": certs / "server.pem"}, "--ssl-keyfile"),
        (
            {"ssl_certfile": certs / "server.pem", "ssl_keyfile": certs / "member-key.pem"},
            "its unencrypted key",
        ),
    ):
        with pytest.raises(StartupError, match=words):
            Access(ClusterSettings(**settings))
