import os
import re
import ssl
import subprocess

import pytest
from stormless import _child
from support import KINDS, Client, Service, proxies, until


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if re.search("_PROXY$|_CA_BUNDLE$|^AWS_|^OPENAI_", name.upper()):
            monkeypatch.delenv(name)
    yield
    _child._stop_all()
    until(lambda: not proxies())


@pytest.fixture
def service():
    with Service() as service:
        yield service


@pytest.fixture(params=KINDS)
def make(request):
    clients = []

    def make(settings=None, **arguments):
        clients.append(Client(request.param, settings, **arguments))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A folder with ca.pem, and with own.pem and own.key, which serve either side."""
    folder = tmp_path_factory.mktemp("certificates")
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for rest in (
        "-subj /CN=authority -keyout ca.key -out ca.pem",
        f"-subj /CN=own -keyout own.key -out own.pem -CA ca.pem -CAkey ca.key {extensions}",
    ):
        subprocess.run(f"{new} {rest}".split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def tls_service(certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates / "own.pem", certificates / "own.key")
    context.load_verify_locations(certificates / "ca.pem")
    with Service(context) as service:
        service.context = context
        yield service
