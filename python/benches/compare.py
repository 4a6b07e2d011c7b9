"""Prints the tables of the packages' figures: compare.py speed|drill. Run it through
release/measure, in a folder where both packages are installed."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).parent
KINDS = ["httpx", "httpx2", "httpx-async", "httpx2-async", "requests"]
PYTHON_PEERS = ["tenacity", "stamina", "httpx-retries", "urllib3"]
NODE_PEERS = ["p-retry", "got", "undici"]
DEADLINE = 10.0


def output_of(*command: object) -> Any:
    ran = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=False)
    return json.loads(ran.stdout)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def drill() -> None:
    python, node = [sys.executable, HERE / "drill_client.py"], ["node", "drill-client.mjs"]
    clients = [[*python, f"stormless-{kind}"] for kind in KINDS] + [[*node, "stormless"]]
    clients += [[*python, name] for name in PYTHON_PEERS] + [[*node, name] for name in NODE_PEERS]
    print_row("Client", "Pass", "No retry", "Fail", "Duplicates", "Checks that fail or are unknown")
    for client in clients:
        command = ["stormless", "drill", "--json", f"--deadline={DEADLINE}s", "--", *client]
        report = output_of(*command, "{method}", "{url}", DEADLINE - 0.2)
        checks = report["sections"][0]["checks"]
        verdicts = [check["verdict"] for check in checks]
        counts = map(verdicts.count, ["pass", "no-retry", "fail"])
        duplicates = sum(check["duplicates"] or 0 for check in checks)
        bad = [f"`{it['check']}`" for it in checks if it["verdict"] in ("fail", "unknown")]
        print_row(client[-1], *counts, duplicates, ", ".join(bad))


def start_nginx() -> tuple[subprocess.Popen[bytes], list[str]]:
    """The fastest upstream gives the worst ratio."""
    with socket.socket() as plain, socket.socket() as tls:
        for each in plain, tls:
            each.bind(("127.0.0.1", 0))
        ports = [each.getsockname()[1] for each in (plain, tls)]
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-nodes",
            "-subj",
            "/CN=a",
            "-keyout",
            "key.pem",
            "-out",
            "cert.pem",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
            "-addext",
            "basicConstraints=CA:FALSE",
        ],
        check=True,
        capture_output=True,
    )
    Path("nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {} http { access_log off; "
        f"keepalive_requests 1000000; server {{ listen 127.0.0.1:{ports[0]}; "
        f"listen 127.0.0.1:{ports[1]} ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem; "
        f"return 200 '{'a' * 200}'; }} }}"
    )
    nginx = subprocess.Popen(["/usr/sbin/nginx", "-p", ".", "-e", "stderr", "-c", "nginx.conf"])
    time.sleep(0.5)
    # The first call over TLS loads a usual number of root certificates.
    roots = Path("/etc/ssl/certs/ca-certificates.crt").read_text()
    Path("roots.pem").write_text(roots + Path("cert.pem").read_text())
    os.environ.pop("SSL_CERT_DIR", None)
    os.environ.update(SSL_CERT_FILE="roots.pem", NODE_EXTRA_CA_CERTS="cert.pem")
    return nginx, [f"http://127.0.0.1:{ports[0]}/", f"https://127.0.0.1:{ports[1]}/"]


def speed() -> None:
    nginx, (url, tls_url) = start_nginx()
    clients = {kind: [sys.executable, HERE / "speed.py", kind] for kind in KINDS}
    print_row("Client", "First call", "First call over TLS", "GET", "POST")
    try:
        for name, client in (clients | {"fetch": ["node", "speed.mjs"]}).items():
            cells = []
            for each in url, tls_url:
                firsts = [output_of(*client, each, "POST", 0, 0)["first"] for _ in range(11)]
                cells.append(f"{median(firsts) * 1000:.0f} ms")
            for method in "GET", "POST":
                # The first rounds warm the clients up.
                pairs = output_of(*client, url, method, 30, 200)["pairs"][9:]
                ratio = median(ours / bare for ours, bare in pairs)
                cells.append(f"{ratio:.2f}× {median(bare for _, bare in pairs) * 1e6:.0f} µs")
            print_row(name, *cells)
    finally:
        nginx.terminate()


{"speed": speed, "drill": drill}[sys.argv[1]]()
