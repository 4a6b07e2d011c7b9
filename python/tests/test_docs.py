"""The snippets in the README and the guide, and the drill."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from stormless._child import find_binary
from support import CHECKOUT, KINDS, answer, lose, run, snippet, write_config


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("README.md", "Python"),
        ("docs/guides/python.md", "## httpx"),
        ("docs/guides/python.md", "## Async"),
        ("docs/guides/python.md", "## requests"),
    ],
)
def test_a_snippet_reports_a_lost_write_and_sends_it_once(service, page, heading):
    service.steps = [lose, answer(201)]
    assert "unknown" in run(snippet(page, heading, {"https://orders.example": service.url}))
    assert len(service.ledger) == 1


def test_the_journals_snippet_waits_for_its_write(service):
    write_config(f"{service.url}/v1", "", "deliver_for = '1h'")
    code = snippet("docs/guides/python.md", "## Keep", {"https://orders.example": service.url})
    assert run(code).split() == ["answered", "201"]


def test_a_users_program_passes_a_type_check():
    program = """import httpx, httpx2, requests, stormless
httpx.Client(transport=stormless.Transport(deadline=3))
httpx2.AsyncClient(transport=stormless.AsyncTransport(preset="stripe"))
requests.Session().mount("https://", stormless.Adapter())
stormless.Transport(deadline="3s")
"""
    Path("program.py").write_text(program)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    lines = subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["program.py:5:", "Found"], lines


@pytest.mark.parametrize("kind", KINDS)
def test_the_drill_passes(kind):
    client = [sys.executable, CHECKOUT / "python/benches/drill_client.py", f"stormless-{kind}"]
    drill = [find_binary(), "drill", "--json", "--deadline=3s", "--start-timeout=120s", "--"]
    ran = subprocess.run(
        [*drill, *client, "{method}", "{url}", "2.8"], capture_output=True, check=False
    )
    assert json.loads(ran.stdout)["result"] == "pass", ran.stdout.decode()
