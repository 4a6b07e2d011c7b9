"""What a call returns or raises, on each kind of client."""

import asyncio
import gzip
import io
import pickle
import threading
import time
from datetime import datetime, timedelta, timezone
from pathlib import Path

import anyio
import httpx
import pytest
import requests
import stormless
import trio
from support import PATIENCE, Client, Service, answer, cut, lose, stall, until, write_config


def unknown_of(call, *arguments, **keywords):
    with pytest.raises(stormless.UnknownOutcome) as caught:
        call(*arguments, **keywords)
    return caught.value


def test_a_read_is_retried_and_comes_back_as_it_was_sent(make, service):
    zipped = answer(200, gzip.compress(b"lemon"), content_encoding="gzip", set_cookie="a=1")
    service.steps = [lose, answer(503), answer(302, location="/b?c=%2F"), zipped]
    client = make()
    response = client.get(f"{service.url}/a#top", headers={"x-mine": "1"})
    assert (response.content, str(response.url).split("#")[0]) == (
        b"lemon",
        f"{service.url}/b?c=%2F",
    )
    assert [it.path for it in service.requests] == ["/a", "/a", "/a", "/b?c=%2F"]
    assert (service.requests[0].headers["x-mine"], client.client.cookies["a"]) == ("1", "1")


@pytest.mark.parametrize("fault", [lose, answer(500, b"oops"), cut], ids=["lost", "500", "cut"])
def test_a_write_in_doubt_is_unknown_and_is_sent_once(make, service, fault):
    service.steps = [fault, answer(201)]
    client, before = make(), datetime.now(timezone.utc) - timedelta(seconds=1)
    write = unknown_of(
        client.post, f"{service.url}/k-1?hunter2", headers={"Idempotency-Key": "k-1"}
    )
    assert service.ledger == ["k-1"]
    assert write.key == "k-1" and before < write.first_sent < datetime.now(timezone.utc)
    assert write.journal_id is None and not isinstance(write, client.network_error)
    assert "hunter2" not in repr(write) and "k-1" not in repr(write)
    assert pickle.loads(pickle.dumps(write)).first_sent == write.first_sent
    if write.response.status_code == 500:
        assert write.response.content == b"oops"


def test_a_keyed_write_is_retried_and_can_be_resumed(make, service):
    service.steps, service.honours_keys = [lose], True
    write_config(service.url, "safety = 'key'\nkey.header = 'X-Key'\npolicy.base = '1ms'")
    client = make()
    write = unknown_of(client.post, f"{service.url}/orders")
    service.steps = [answer(201)]
    headers = {"X-Key": write.key, "Stormless-First-Sent": write.first_sent.isoformat()}
    assert client.post(f"{service.url}/orders", headers=headers).status_code == 201
    assert [it.headers["x-key"] for it in service.requests] == [write.key] * 5


def test_a_call_that_failed_gives_the_clients_own_error_or_the_last_response(
    make, service, monkeypatch
):
    monkeypatch.setenv("STORMLESS_PAUSES", "off")
    with Service() as gone:
        client = make()
    for method in "POST", "HEAD":
        with pytest.raises(client.connect_error):
            client.request(method, gone.url)
    service.steps = [answer(503, stormless_error="upstream-failed")]
    response = client.get(service.url)
    assert (response.status_code, response.headers["stormless-outcome"]) == (503, "failed")
    service.steps = [cut]
    with pytest.raises(client.network_error):
        client.get(service.url)


def test_the_clients_timeout_ends_the_call_with_the_proxys_verdict(make, service):
    service.steps = [stall]
    client = make(journal=Path("writes.db"))
    with pytest.raises(client.timeout_error):
        client.get(service.url, timeout=0.2)
    assert unknown_of(client.post, service.url, timeout=1).journal_id
    unknown_of(make().post, service.url, iter([b"a"]), timeout=0.5)
    until(lambda: len(service.ledger) == 2)


def test_a_short_connect_timeout_is_kept_to(make):
    # It takes connections, and never starts their TLS handshake.
    with Service() as silent:
        silent.shutdown()
        Path("stormless.toml").write_text("[policy]\nconnect_timeout = '60s'\nmax_attempts = 1")
        client, began = make(deadline=60), time.monotonic()
        timeout = (0.1, 60) if "requests" in client.library.__name__ else (0.1, 60, 60, 60)
        with pytest.raises(client.timeout_error):
            client.post(silent.url.replace("http", "https"), timeout=timeout)
    assert time.monotonic() - began < PATIENCE


def test_the_deadline_and_the_preset_reach_the_proxy(make, service):
    service.steps, service.honours_keys = [lose, answer(201), stall], True
    assert make(preset="stripe").post(service.url).status_code == 201
    assert len(service.ledger) == 1
    client = make(deadline=timedelta(milliseconds=200))
    with pytest.raises(client.timeout_error):
        client.get(service.url, timeout=None)
    assert int(service.requests[-1].headers["stormless-timeout-ms"]) <= 200


def test_bodies_stream_in_both_directions(make, service):
    has_first = threading.Event()

    def in_two_parts(handler):
        handler.start(200, {"transfer-encoding": "chunked"})
        handler.chunk(b"first")
        handler.chunk(b"second" if has_first.wait(PATIENCE) else b"too late")
        handler.chunk(b"")

    service.steps = [in_two_parts, answer(201)]
    client = make()
    chunks = client.chunks(service.url)
    assert next(chunks) == b"first"
    has_first.set()
    assert b"".join(chunks) == b"second"
    client.post(service.url, (bytes([n]) * 100_000 for n in range(30)))
    assert service.requests[1].body == b"".join(bytes([n]) * 100_000 for n in range(30))


def test_pauses_can_be_turned_off_after_the_client_was_used(make, service, monkeypatch):
    service.steps = [answer(200), answer(429, retry_after=25), answer(200)]
    client, began = make(), time.monotonic()
    client.get(service.url)
    monkeypatch.setenv("STORMLESS_PAUSES", "off")
    assert client.get(service.url, timeout=None).status_code == 200
    assert time.monotonic() - began < PATIENCE


def test_a_journals_entry_can_be_awaited(make, service):
    service.steps = [stall]
    write_config(service.url, "safety = 'key'\npolicy.deadline = '500ms'", "deliver_for = '1h'")
    service.honours_keys, client = True, make(journal="sqlite:writes.db")
    accepted = client.post(f"{service.url}/orders", headers={"Prefer": "respond-async"})
    journal_id = accepted.headers["stormless-journal-id"]
    with pytest.raises(TimeoutError):
        client.wait(client.transport.wait_for(journal_id, timeout=0.05))
    service.steps = [answer(201, b"done")]
    entry = client.wait(client.transport.wait_for(journal_id, timeout=PATIENCE))
    assert (entry.state, entry.status, entry.content) == ("answered", 201, b"done")
    assert len(service.ledger) == 1

    service.steps = [lose]
    journal_id = unknown_of(client.post, f"{service.url}/other").journal_id
    unknown_of(lambda: client.wait(client.transport.wait_for(journal_id, timeout=PATIENCE)))
    for missing in "0" * len(journal_id), "../a", None:
        with pytest.raises(stormless.Error):
            client.wait(client.transport.wait_for(missing))


@pytest.mark.parametrize("runtime", ["asyncio", "trio"])
def test_a_cancelled_call_is_cut_at_the_upstream_and_the_client_goes_on(service, runtime):
    async def main():
        async with httpx.AsyncClient(transport=stormless.AsyncTransport()) as client:
            async with anyio.create_task_group() as group:
                group.start_soon(client.post, service.url)
                await anyio.to_thread.run_sync(until, lambda: service.requests)
                group.cancel_scope.cancel()
            until(lambda: hasattr(service.requests[0], "was_hung_up_on"))
            return await client.get(service.url)

    service.steps = [stall, answer(200)]
    response = trio.run(main) if runtime == "trio" else asyncio.run(main())
    assert (response.status_code, len(service.ledger)) == (200, 1)


def test_a_malformed_request_applies_nothing(make, service):
    client = make()
    with pytest.raises(client.network_error) as caught:
        client.post(service.url, headers={"x-a": "hunter2\r\nx-b: 2"})
    # requests refuses it itself, before the adapter sees it.
    assert "hunter2" not in str(caught.value) or client.library is requests
    if not isinstance(client.transport, stormless.Adapter):
        too_long = (time.sleep(0.1) or part for part in (b"ab", b"c"))
        unknown_of(client.post, service.url, too_long, headers={"content-length": "2"})
    broken = unknown_of(client.post, service.url, (1 / 0 for _ in "a"))
    assert isinstance(broken.__cause__, ZeroDivisionError)
    assert [it for it in service.requests if it.body] == []


def test_a_clients_limit_on_connections_holds(service):
    limits, timeout = httpx.Limits(max_connections=1), httpx.Timeout(20, pool=0.01)
    with httpx.Client(transport=stormless.Transport(), limits=limits, timeout=timeout) as client:
        with client.stream("GET", service.url), pytest.raises(httpx.PoolTimeout):
            client.post(service.url)
        assert [client.post(service.url).status_code for _ in range(2)] == [201, 201]


def test_requests_sends_each_kind_of_body(service):
    session = requests.Session()
    session.mount("http://", stormless.Adapter())
    for body in "é", io.BytesIO("é".encode()), bytearray("é".encode()), iter(["é"]):
        session.post(service.url.replace("//", "//ann:secret@"), data=body)
    assert [it.body for it in service.requests] == ["é".encode()] * 4
    assert all("authorization" in it.headers for it in service.requests)


def test_a_response_that_was_left_unread_is_not_taken_for_the_next(make, service):
    def in_two_parts(handler):
        handler.start(200, {"transfer-encoding": "chunked"})
        handler.chunk(b"first")
        stall(handler)

    service.steps, client = [in_two_parts, answer(201, b"next")], make()
    chunks = client.chunks(service.url)
    assert next(chunks) == b"first"
    chunks.close()
    assert client.post(service.url).content == b"next"
    until(lambda: hasattr(service.requests[0], "was_hung_up_on"))


@pytest.mark.parametrize("fault", [lose, answer(503), cut], ids=["lost", "503", "cut"])
def test_a_write_whose_redirect_fails_is_unknown(make, service, monkeypatch, fault):
    monkeypatch.setenv("STORMLESS_PAUSES", "off")
    service.steps = [answer(303, location="/a b"), answer(307, location="c"), fault]
    client = make()
    assert "POST" in str(unknown_of(client.post, service.url))
    service.steps = [lose]
    with pytest.raises(client.connect_error):
        client.get(f"{service.url}/c")
    assert len(service.ledger) == 1


def test_a_body_that_raises_a_connection_error_is_not_sent_again(service):
    class Download:
        starts = 0

        async def __aiter__(self):
            self.starts += 1
            yield b"a"
            raise httpx.ConnectError("its source has gone")

    client, body = Client("httpx-async"), Download()
    unknown_of(client.post, service.url, body)
    client.close()
    assert body.starts == 1


def test_an_auth_flow_does_not_repeat_a_write_whose_redirect_is_challenged(make, service):
    challenge = answer(401, www_authenticate='Digest realm="a", nonce="b", qop="auth"')
    service.steps, client = [answer(303, location="/b"), challenge, answer(200)], make()
    if client.library is requests:
        assert client.post(service.url, auth=requests.auth.HTTPDigestAuth("a", "b")).ok
    else:
        unknown_of(client.post, service.url, auth=client.library.DigestAuth("a", "b"))
    assert len(service.ledger) == 1


def test_a_write_is_unknown_whatever_comes_between_it_and_its_redirect(service):
    service.steps = [answer(303, location="other://a"), answer(200)]
    with httpx.Client(transport=stormless.Transport()) as audit:
        hooks = {"response": [lambda _: audit.get(service.url)]}
        with httpx.Client(transport=stormless.Transport(), event_hooks=hooks) as client:
            unknown_of(client.post, service.url, follow_redirects=True)
