"""The life of the proxy's process."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import stormless
from stormless._child import find_binary
from support import (
    answer,
    has_ended,
    kill,
    kill_proxy,
    proxies,
    run,
    socket_of,
    until,
    write_config,
)

CLIENT = (
    "import httpx, os, stormless, sys\nclient = httpx.Client(transport=stormless.Transport())\n"
)


@contextmanager
def started(*command):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_one_proxy_starts_on_first_use_on_a_private_socket(service):
    clients = [httpx.Client(transport=stormless.Transport()) for _ in range(8)]
    assert proxies() == []
    with ThreadPoolExecutor(8) as threads:
        assert all(it.is_success for it in threads.map(lambda it: it.post(service.url), clients))
    [proxy] = proxies()
    modes = [path.stat().st_mode & 0o777 for path in (socket_of(proxy), socket_of(proxy).parent)]
    assert modes == [0o600, 0o700]


def test_a_proxy_that_has_died_or_lost_its_socket_is_started_again(make, service):
    client = make()
    client.post(service.url)
    [first] = proxies()
    folder = socket_of(first).parent
    kill(first)
    assert client.post(service.url, iter([b"a", b"b"])).status_code == 201
    assert service.requests[1].body == b"ab" and not folder.exists()
    [second] = proxies()
    socket_of(second).unlink()
    assert make().post(service.url).status_code == 201
    until(lambda: has_ended(second))
    assert len(service.ledger) == 3


def test_a_write_that_a_dying_proxy_held_is_unknown_with_its_key_and_its_entry(make, service):
    service.steps, service.honours_keys = [kill_proxy, answer(201)], True
    write_config(service.url, "safety = 'key'", "deliver_for = '1h'")
    client = make(journal="sqlite:writes.db")
    with pytest.raises(stormless.UnknownOutcome) as caught:
        client.post(f"{service.url}/orders")
    assert client.wait(client.transport.wait_for(caught.value.journal_id, 20)).status == 201
    assert service.ledger == [caught.value.key]


def test_a_get_that_a_dying_proxy_held_is_unknown_only_if_it_writes(make, service):
    service.steps = [kill_proxy]
    write_config(service.url, "safety = 'never'", method="GET")
    client = make()
    with pytest.raises(client.network_error):
        client.get(service.url)
    with pytest.raises(stormless.UnknownOutcome):
        client.get(f"{service.url}/orders")
    assert len(service.requests) == 2


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_proxy_ends_with_its_parent_though_a_fork_lives_on(service, ending):
    code = f"""{CLIENT}client.post("{service.url}")
if os.fork() == 0:
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
import signal
signal.signal(signal.SIGUSR1, lambda *_: sys.exit())
print(flush=True)
signal.pause()"""
    with started(sys.executable, "-c", code) as parent:
        assert parent.stdout.read(2) == "\n\n"
        [proxy] = proxies(parent.pid)
        folder = socket_of(proxy).parent
        parent.send_signal(signal.SIGKILL if ending == "kill" else signal.SIGUSR1)
        parent.wait(20)
        until(lambda: has_ended(proxy) and not folder.exists())


def test_a_finished_script_exits_without_a_word(service):
    code = f"{CLIENT}with client: client.post('{service.url}')"
    with started(sys.executable, "-W", "error", "-c", code) as script:
        assert script.communicate(timeout=20) == ("", "")
    assert len(service.ledger) == 1


def test_each_of_gunicorns_workers_has_a_proxy_that_ends_with_it(service):
    Path("app.py").write_text(f"""{CLIENT}client.get("{service.url}")
def app(environ, start):
    start("200 OK", [])
    return [b"%d %d" % (client.post("{service.url}").status_code, os.getpid())]""")
    flags = ["--preload", "--workers=2", "--bind=127.0.0.1:0", "--no-control-socket"]
    with started(sys.executable, "-m", "gunicorn", *flags, "app:app") as gunicorn:
        url = next(filter(None, (re.search(r"http://\S+", line) for line in gunicorn.stderr)))[0]
        replies = []
        with ThreadPoolExecutor(4) as threads, httpx.Client() as browser:
            until(
                lambda: (
                    replies.extend(threads.map(lambda _: browser.get(url).text, range(8)))
                    or len(set(replies)) == 2
                )
            )
        assert {reply.split()[0] for reply in replies} == {"201"}
        assert len(service.ledger) == len(replies)
        everyones, worker = proxies(gunicorn.pid), int(replies[0].split()[1])
        [its_own] = proxies(worker)
        assert len(everyones) == 3
        os.kill(worker, signal.SIGKILL)
        until(lambda: has_ended(its_own))
    until(lambda: all(map(has_ended, everyones)))


@pytest.mark.parametrize("address", ["127.0.0.1:0", "unix:shared"])
def test_a_shared_proxy_is_used_in_place_of_a_child(make, service, monkeypatch, address):
    write_config(service.url, "")
    with started(find_binary(), "proxy", "--by-url", address) as shared:
        lines = (re.search(r"forwarding (\S+)", line) for line in shared.stderr)
        monkeypatch.setenv("STORMLESS_PROXY", next(filter(None, lines))[1])
        client = make(deadline=2)
        assert client.post(service.url).status_code == 201
        assert int(service.requests[0].headers["stormless-timeout-ms"]) <= 2000
        assert proxies() == []
        with pytest.raises(stormless.Error, match="no upstream"):
            client.post("http://127.0.0.1:1")
        with pytest.raises(stormless.Error, match="`journal` would have no effect"):
            make(journal="sqlite:writes.db").post(service.url)

        service.steps = [lambda _: kill(shared.pid)]
        with pytest.raises(stormless.UnknownOutcome):
            client.post(service.url)
        with pytest.raises(client.connect_error, match="stormless proxy"):
            client.post(service.url)
    assert len(service.ledger) == 2


def test_a_long_temporary_folder_and_a_change_of_folder_do_no_harm(service, tmp_path):
    (long := tmp_path / ("a" * 120)).mkdir()
    write_config(service.url, "", "headers.x-token = 't'")
    run(f"{CLIENT}os.chdir('/')\nclient.post('{service.url}')", TMPDIR=str(long))
    assert service.requests[0].headers["x-token"] == "t"


def test_a_fork_while_the_proxy_starts_does_not_hold_the_call_up(service):
    # This makes the moment last, in which the new proxy's pipes are open at both ends.
    code = f"""{CLIENT}import subprocess, threading, time
has_pipes, usual = threading.Event(), subprocess.Popen._execute_child
def slowly(*arguments):
    has_pipes.set()
    time.sleep(0.3)
    usual(*arguments)
subprocess.Popen._execute_child = slowly
call = threading.Thread(target=client.post, args=["{service.url}"])
call.start()
has_pipes.wait()
if (fork := os.fork()) == 0:
    time.sleep(30)
    os._exit(0)
call.join(10)
print(call.is_alive())
os.kill(fork, 9)"""
    assert run(code) == "False\n"
