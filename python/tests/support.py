"""A service with a ledger, each kind of client behind one interface, and the proxy's process."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import httpx2
import requests
import stormless

CHECKOUT = Path(__file__).parents[2]
PATIENCE = 20
KINDS = ["httpx", "httpx2", "httpx-async", "httpx2-async", "requests"]
CREATED = {"id": "17", "MessageId": "17"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def serve(self):
        service, self.body = self.server, self.read_body()
        service.requests.append(self)
        key = self.headers.get("idempotency-key")
        if self.command == "POST" and not (service.honours_keys and key in service.ledger):
            service.ledger.append(key)
        step = service.steps.pop(0) if len(service.steps) > 1 else service.steps[0]
        with suppress(ConnectionError):
            step(self)

    do_GET = do_HEAD = do_POST = serve

    def start(self, status, headers):
        self.close_connection = True
        self.send_response(status)
        for name, value in {"connection": "close", **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))


class Service(ThreadingHTTPServer):
    """Applies each POST, and then takes the next step. The last step repeats."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.steps, self.requests, self.ledger = [answer(201)], [], []
        self.honours_keys = False
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()


def answer(status, body=None, **headers):
    body = json.dumps(CREATED).encode() if body is None else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}

    def step(handler):
        usual = {"content-type": "application/json", "content-length": len(body)}
        handler.start(status, usual | headers)
        handler.wfile.write(body)

    return step


def lose(handler):
    handler.close_connection = True


def stall(handler):
    handler.connection.settimeout(PATIENCE)
    handler.rfile.read(1)
    handler.was_hung_up_on = handler.close_connection = True


def cut(handler):
    handler.start(200, {"transfer-encoding": "chunked", "content-type": "application/json"})
    handler.chunk(b'{"id"')
    time.sleep(0.1)


def kill_proxy(_):
    """Kills every proxy that this process, or one of its children, has started."""
    for pid in proxies():
        kill(pid)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    until(lambda: has_ended(pid))


def proxies(ancestor="self"):
    found = []
    for listing in Path(f"/proc/{ancestor}/task").glob("*/children"):
        with suppress(OSError):
            for pid in map(int, listing.read_text().split()):
                is_proxy = b"--child" in Path(f"/proc/{pid}/cmdline").read_bytes()
                found += [pid] if is_proxy else proxies(pid)
    return found


def socket_of(pid):
    return Path(re.search("unix:([^\0]*)", Path(f"/proc/{pid}/cmdline").read_text())[1])


def has_ended(pid):
    """A zombie's other threads may still have its sockets open."""
    try:
        is_zombie = "State:\tZ" in Path(f"/proc/{pid}/status").read_text()
        return is_zombie and len(os.listdir(f"/proc/{pid}/task")) == 1
    except OSError:
        return True


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not (value := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def write_config(url, endpoint, upstream="", method="POST"):
    Path("stormless.toml").write_text(
        f"[[upstream]]\nname = 'orders'\nurl = '{url}'\n{upstream}\n"
        f"[[upstream.endpoint]]\nmethod = '{method}'\npath = '/orders'\n{endpoint}\n"
    )


def snippet(page, heading, replacements):
    """The first Python block after `heading`, with text replaced that must be in it."""
    text = (CHECKOUT / page).read_text().split(heading, 1)[1]
    code = text.split("```python\n", 1)[1].split("```", 1)[0]
    for old, new in replacements.items():
        assert old in code
        code = code.replace(old, new)
    return code


def run(code, **environment):
    command = [sys.executable, "-c", code]
    env = os.environ | environment
    ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=False)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


class Client:
    """`settings` are for the client itself, and `arguments` for stormless."""

    def __init__(self, kind, settings=None, **arguments):
        self.library = {"httpx": httpx, "httpx2": httpx2, "requests": requests}[kind.split("-")[0]]
        self.loop = asyncio.new_event_loop() if kind.endswith("async") else None
        self.settings = settings = dict(settings or {})
        if self.library is requests:
            self.connect_error, self.timeout_error = requests.ConnectionError, requests.ReadTimeout
            self.network_error = requests.RequestException
            if "proxy" in settings:
                settings["proxies"] = {"all": settings.pop("proxy")}
            self.transport, self.client = stormless.Adapter(**arguments), requests.Session()
            self.client.mount("http://", self.transport)
            self.client.mount("https://", self.transport)
            return
        self.connect_error, self.timeout_error = self.library.ConnectError, self.library.ReadTimeout
        self.network_error = self.library.TransportError
        self.transport = (stormless.AsyncTransport if self.loop else stormless.Transport)(
            **arguments
        )
        client = self.library.AsyncClient if self.loop else self.library.Client
        self.client = client(transport=self.transport, follow_redirects=True, **settings)

    def wait(self, result):
        return self.loop.run_until_complete(result) if self.loop else result

    def request(self, method, url, body=None, **keywords):
        if self.library is requests:
            return self.client.request(method, url, data=body, **keywords, **self.settings)
        if self.loop and hasattr(body, "__next__"):
            body = as_async(body)
        return self.wait(self.client.request(method, url, content=body, **keywords))

    def get(self, url, **keywords):
        return self.request("GET", url, **keywords)

    def post(self, url, body=b"cherry", **keywords):
        return self.request("POST", url, body, **keywords)

    def chunks(self, url):
        if self.library is requests:
            with self.client.get(url, stream=True) as response:
                yield from response.iter_content(None)
            return
        response = self.wait(self.client.send(self.client.build_request("GET", url), stream=True))
        if not self.loop:
            with closing(response):
                yield from response.iter_raw()
            return
        chunks = response.aiter_raw()
        try:
            while chunk := self.wait(anext(chunks, None)):
                yield chunk
        finally:
            self.wait(response.aclose())

    def close(self):
        if self.loop:
            self.wait(self.client.aclose())
            self.wait(self.loop.shutdown_asyncgens())
            self.loop.close()
        else:
            self.client.close()


async def as_async(chunks):
    for chunk in chunks:
        yield chunk
