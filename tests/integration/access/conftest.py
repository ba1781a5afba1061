import pytest

from kvrelay.tools.certificates import make_certificates


@pytest.fixture(autouse=True)
def no_inherited_secrets(monkeypatch):
    for name in ("CLUSTER_TOKEN", "API_KEY", "ADMIN_KEY", "TLS_DIR", "SSL_CA_CERTS", "TORCH_PROFILER_DIR"):
        monkeypatch.delenv(f"KVRELAY_{name}", raising=False)


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certs")
    make_certificates(folder)
    return folder


@pytest.fixture(scope="session")
def other_certs(tmp_path_factory):
    """Another cluster's."""
    folder = tmp_path_factory.mktemp("other-certs")
    make_certificates(folder)
    return folder
