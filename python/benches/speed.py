"""Times one client, and prints the seconds for its first call and for each later one, as JSON:
speed.py CLIENT URL METHOD ROUNDS CALLS. Each round times the bare client too."""

import asyncio
import importlib
import json
import sys
import time
from typing import Any

import stormless

kind, url, method = sys.argv[1:4]
rounds, calls = map(int, sys.argv[4:])
is_async = kind.endswith("-async")
library = importlib.import_module(kind.removesuffix("-async"))
content = b"a" * 200 if method == "POST" else None
body = {"data" if kind == "requests" else "content": content}


async def time_calls(client: Any, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        response = client.request(method, url, **body)
        (await response if is_async else response).raise_for_status()
    return (time.perf_counter() - began) / count


async def main() -> None:
    if kind == "requests":
        ours, bare = library.Session(), library.Session()
        ours.mount(url, stormless.Adapter())
        # Otherwise most of a call's time goes into reading the environment, on both sides.
        ours.trust_env = bare.trust_env = False
    else:
        client = library.AsyncClient if is_async else library.Client
        transport = stormless.AsyncTransport() if is_async else stormless.Transport()
        ours, bare = client(transport=transport), client()
    first = await time_calls(ours, 1)
    pairs = [[await time_calls(it, calls) for it in (ours, bare)] for _ in range(rounds)]
    print(json.dumps({"first": first, "pairs": pairs}))


asyncio.run(main())
