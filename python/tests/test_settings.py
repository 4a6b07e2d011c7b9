"""A client's TLS and proxy settings are honoured or refused, and so are bad arguments."""

import select
import socket
import ssl
from pathlib import Path

import httpx
import pytest
import stormless
from support import Handler, Service


@pytest.fixture
def forward_proxy(tls_service):
    """Tunnels to `tls_service`, whichever host it is asked for."""

    class Tunnel(Handler):
        def do_CONNECT(self):
            self.server.requests.append(self)
            with socket.create_connection(tls_service.server_address) as far:
                self.start(200, {})
                other = {self.connection: far, far: self.connection}
                while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with Service() as proxy:
        proxy.RequestHandlerClass = Tunnel
        yield proxy


def test_the_clients_ca_and_certificate_are_used(make, tls_service, certificates):
    ca, own = (
        str(certificates / "ca.pem"),
        [str(certificates / f"own.{it}") for it in ("pem", "key")],
    )
    client = make()
    with pytest.raises(client.connect_error):
        client.post(tls_service.url)
    assert make({"verify": ca}).post(tls_service.url).status_code == 201
    tls_service.context.verify_mode = ssl.CERT_REQUIRED
    assert make({"verify": ca, "cert": tuple(own)}).post(tls_service.url).status_code == 201
    assert len(tls_service.ledger) == 2


@pytest.mark.parametrize("is_in_environment", [False, True])
def test_a_forward_proxy_is_used_for_https_and_refused_for_http(
    make, service, tls_service, forward_proxy, certificates, monkeypatch, is_in_environment
):
    settings = {"verify": str(certificates / "ca.pem")}
    if is_in_environment:
        monkeypatch.setenv("ALL_PROXY", forward_proxy.url)
    else:
        settings["proxy"] = forward_proxy.url
    client = make(settings)
    assert client.post(tls_service.url).headers["via"] == "1.1 stormless"
    with pytest.raises(stormless.Error, match="NO_PROXY"):
        client.post(service.url)
    assert (len(forward_proxy.requests), service.requests) == (1, [])

    if is_in_environment:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert make(settings).post(service.url).status_code == 201


def test_a_client_that_distrusts_the_environment_has_no_proxy(make, service, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", service.url)
    client = make()
    if isinstance(client.transport, stormless.Adapter):
        client.client.trust_env = False
    else:
        client = make({"trust_env": False})
    assert client.post(service.url).status_code == 201


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ({"verify": False}, {}, "always checks"),
        ({"verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, {}, "SSLContext"),
        ({"cert": "-----BEGIN PRIVATE KEY-----"}, {}, "not their contents"),
        ({"verify": "missing.pem"}, {}, "missing.pem"),
        ({"proxy": "socks5://127.0.0.1:1"}, {}, "starts with http://"),
        ({"headers": {"Host": "other"}}, {}, "from the URL alone"),
        ({}, {"preset": "strip"}, "stripe"),
        ({}, {"config": "missing.toml"}, "missing.toml"),
        ({}, {"journal": "writes.db"}, "sqlite:"),
        ({}, {"deadline": 0}, "above 0"),
        ({}, {"deadline": "3s"}, "number of seconds"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(make, tls_service, settings, arguments, words):
    with pytest.raises(stormless.Error, match=words):
        make(settings, **arguments).post(tls_service.url)
    assert tls_service.requests == []


def test_a_mistake_in_the_file_is_shown_and_can_be_put_right(make, service):
    Path("stormless.toml").write_text("[policy]\ndedline = '1s'")
    client = make()
    with pytest.raises(stormless.Error, match="deadline"):
        client.post(service.url)
    Path("stormless.toml").write_text("[policy]\ndeadline = '10s'")
    assert client.post(service.url).status_code == 201


@pytest.mark.filterwarnings("ignore:`verify=<str>` is deprecated")
def test_a_mounted_transport_gets_the_clients_settings_and_is_never_gone_around(
    tls_service, certificates, monkeypatch
):
    settings = {
        "mounts": {"https://": stormless.Transport()},
        "verify": str(certificates / "ca.pem"),
    }
    with httpx.Client(**settings) as client:
        assert client.post(tls_service.url).headers["via"] == "1.1 stormless"
    with pytest.raises(stormless.Error, match="around stormless"):
        httpx.Client(**settings, proxy=tls_service.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with pytest.raises(stormless.Error, match="around stormless"):
        httpx.Client(**settings)
