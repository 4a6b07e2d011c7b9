"""The recipes in the manual, with the real SDKs."""

import httpx
import pytest
import stormless
import stripe
from support import answer, cut, kill_proxy, lose, snippet

RETRIES_ON = {
    "Stripe in Python": {"max_network_retries=0": "max_network_retries=2"},
    "OpenAI in Python": {"max_retries=0": "max_retries=2"},
    "boto3": {'"total_max_attempts": 1': '"total_max_attempts": 3'},
}
FAULTS = {"lost": lose, "cut": cut, "500": answer(500, b'{"error":{}}'), "killed": kill_proxy}


@pytest.fixture
def recipe(tls_service, certificates, monkeypatch, capsys):
    """Runs a recipe against `tls_service`, and returns the first word that it prints."""
    ca = str(certificates / "ca.pem")
    monkeypatch.setattr(stripe, "ca_bundle_path", ca)
    monkeypatch.setattr(stripe.HTTPClient, "INITIAL_DELAY", 0)
    for name in "STRIPE_API_KEY", "OPENAI_API_KEY", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "test")
    for name in "OPENAI_BASE_URL", "AWS_ENDPOINT_URL":
        monkeypatch.setenv(name, tls_service.url)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("SSL_CERT_FILE", ca)
    monkeypatch.setenv("STORMLESS_PAUSES", "off")

    def recipe(name, steps, replacements):
        tls_service.steps, tls_service.honours_keys = steps, "Stripe" in name
        if "Stripe" in name:
            local = f"base_addresses={{'api': '{tls_service.url}'}}, http_client="
            replacements = {"http_client=": local, **replacements}
        exec(snippet("docs/guides/sdks.md", f"## {name}", replacements), {})
        return capsys.readouterr().out.split()[0]

    return recipe


@pytest.mark.parametrize("name", RETRIES_ON)
def test_a_write_goes_through_the_proxy(recipe, tls_service, name):
    assert recipe(name, [answer(200)], {}) == "created"
    assert [it.headers["via"] for it in tls_service.requests] == ["1.1 stormless"]


@pytest.mark.parametrize("has_retries", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", RETRIES_ON)
def test_unknown_reaches_the_program_and_the_write_runs_once(
    recipe, tls_service, name, fault, has_retries
):
    assert recipe(name, [FAULTS[fault]], RETRIES_ON[name] if has_retries else {}) == "unknown"
    assert len(tls_service.ledger) == 1


def test_stripes_lost_response_is_fetched_again_with_its_key(recipe, tls_service):
    assert recipe("Stripe in Python", [lose, answer(200)], {}) == "created"
    assert (len(tls_service.requests), len(tls_service.ledger)) == (2, 1)


def test_openais_retry_after_a_redirect_does_not_repeat_the_write(recipe, tls_service):
    steps = [answer(303, location="/job"), lose]
    assert recipe("OpenAI in Python", steps, RETRIES_ON["OpenAI in Python"]) == "unknown"
    assert len(tls_service.ledger) == 1


def test_boto3s_signature_holds_and_throttling_is_retried(recipe, tls_service):
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    throttled = answer(400, b'{"__type": "ThrottlingException"}')
    assert recipe("boto3", [throttled, answer(200)], {}) == "created"
    got = tls_service.requests[1]
    _, names, signature = (it.split("=")[1] for it in got.headers["authorization"].split(", "))
    signed = {name: got.headers[name] for name in names.split(";")}
    request = AWSRequest("POST", tls_service.url + got.path, signed, got.body)
    request.context["timestamp"] = got.headers["x-amz-date"]
    auth = SigV4Auth(Credentials("test", "test"), "sqs", "us-east-1")
    text = auth.string_to_sign(request, auth.canonical_request(request))
    assert "host" in signed and auth.signature(text, request) == signature


@pytest.mark.parametrize(
    ("first", "retry"),
    [
        ({"x-stainless-retry-count": "0"}, {"x-stainless-retry-count": "1"}),
        ({"x-stainless-lang": "python"},) * 2,
        ({"user-agent": "Stripe/v1", "idempotency-key": "k"},) * 2,
    ],
)
def test_an_sdk_that_retries_any_exception_does_not_repeat_the_write(service, first, retry):
    service.steps = [lose, answer(201)]
    with httpx.Client(transport=stormless.Transport()) as client:
        for headers in first, retry, retry:
            with pytest.raises(stormless.UnknownOutcome):
                client.post(service.url, content=b"a", headers=headers)
        assert len(service.ledger) == 1
        other = retry | {"idempotency-key": "other"}
        assert client.post(service.url, content=b"b", headers=other).status_code == 201
