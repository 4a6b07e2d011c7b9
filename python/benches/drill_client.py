"""Makes one call for `stormless drill`: drill_client.py CLIENT METHOD URL DEADLINE.

Each peer has the settings of its own documentation's example, and the deadline wherever it has a
setting for one. Each imports only what it needs, since the drill starts it 35 times at once.
"""

import importlib
import sys

name, method, url = sys.argv[1:4]
deadline = float(sys.argv[4])


def with_stormless(kind: str) -> None:
    import stormless

    if kind == "requests":
        import requests

        session = requests.Session()
        session.mount("http://", stormless.Adapter(deadline=deadline))
        session.request(method, url)
        return
    httpx = importlib.import_module(kind.removesuffix("-async"))
    if kind.endswith("-async"):
        import asyncio

        transport = stormless.AsyncTransport(deadline=deadline)
        asyncio.run(httpx.AsyncClient(transport=transport).request(method, url))
    else:
        httpx.Client(transport=stormless.Transport(deadline=deadline)).request(method, url)


def with_decorator() -> None:
    import httpx

    client = httpx.Client(timeout=deadline)

    def call() -> None:
        client.request(method, url).raise_for_status()

    if name == "stamina":
        import stamina

        stamina.retry(on=httpx.HTTPError, attempts=3, timeout=deadline)(call)()
    else:
        import tenacity

        tenacity.retry(
            retry=tenacity.retry_if_exception_type(httpx.HTTPError),
            wait=tenacity.wait_random_exponential(multiplier=0.5, max=60),
            stop=tenacity.stop_after_attempt(5) | tenacity.stop_before_delay(deadline),
        )(call)()


def with_httpx_retries() -> None:
    import httpx
    from httpx_retries import Retry, RetryTransport

    retry = Retry(total=5, backoff_factor=0.5, total_timeout=deadline)
    httpx.Client(transport=RetryTransport(retry=retry), timeout=deadline).request(method, url)


def with_urllib3() -> None:
    import urllib3

    retries = urllib3.Retry(total=3, backoff_factor=0.1, status_forcelist=[502, 503, 504])
    urllib3.request(method, url, retries=retries, timeout=urllib3.Timeout(total=deadline))


if name.startswith("stormless-"):
    with_stormless(name.removeprefix("stormless-"))
else:
    {
        "tenacity": with_decorator,
        "stamina": with_decorator,
        "httpx-retries": with_httpx_retries,
        "urllib3": with_urllib3,
    }[name]()
