//! TLS to the upstream, and `HTTPS_PROXY`.

use std::sync::Arc;

use http::Version;
use rustls::ServerConfig;
use stormless_faults::{Accept, Server, Step};

use crate::support::{Authority, Proxy, Sandbox, closed, server};

fn secure(config: Arc<ServerConfig>) -> Server {
    Server::builder().tls(config).start([Step::status(200).body("safe")]).unwrap()
}

/// A sandbox whose system trusts only `authority`.
fn trusting(authority: &Authority) -> Sandbox {
    Sandbox::new().file("roots.pem", authority.pem()).env("SSL_CERT_FILE", "roots.pem")
}

#[tokio::test]
async fn the_version_is_negotiated_unless_it_is_set() {
    let authority = Authority::new();
    for (offered, protocol, version) in [
        (&["h2", "http/1.1"][..], "auto", Version::HTTP_2),
        (&["h2", "http/1.1"], "http1", Version::HTTP_11),
        (&[], "auto", Version::HTTP_11),
    ] {
        let server = secure(authority.server(offered));
        let flags = [
            "--upstream",
            &server.url(""),
            "--listen",
            "0",
            "--protocol",
            protocol,
            "--threads",
            "1",
        ];
        let proxy = Proxy::start(trusting(&authority), &flags).await;
        for _ in 0..3 {
            assert_eq!(proxy.get("/").await.body, "safe");
        }
        assert_eq!((server.requests()[2].version(), server.connection_count()), (version, 1));
    }
}

#[tokio::test]
async fn a_ca_file_replaces_the_systems_roots() {
    let (system, private) = (Authority::new(), Authority::new());
    let pasted = format!("\u{feff}  {}", private.pem().replace('\n', "\r\n  "));
    let sandbox = trusting(&system).file("ca.pem", pasted);
    let (public, internal) = (secure(system.server(&[])), secure(private.server(&[])));
    assert_eq!(sandbox.send(&[&public.url("/")]).await.code, 0);
    assert_eq!(sandbox.send(&[&internal.url("/")]).await.code, 1);
    assert_eq!(sandbox.send(&["--ca-file", "ca.pem", &internal.url("/")]).await.code, 0);
    assert_eq!(sandbox.send(&["--ca-file", "ca.pem", &public.url("/")]).await.code, 1);
}

#[tokio::test]
async fn a_handshake_that_is_reset_or_stalls_is_retried_for_any_method() {
    let authority = Authority::new();
    let server = Server::builder()
        .tls(authority.server(&[]))
        .accept([Accept::Reset, Accept::Stall])
        .start([])
        .unwrap();
    let ran = trusting(&authority)
        .send(&["--connect-timeout", "1s", "-d", "a=1", &server.url("/")])
        .await;
    assert_eq!((ran.summary().as_str(), server.request_count()), ("exit 0 answered - x3", 1));
    assert_eq!(
        [0, 1].map(|attempt| ran.report["attempts"][attempt]["fault"].clone()),
        ["tls", "connect-timeout"]
    );
}

#[tokio::test]
async fn a_post_that_is_still_connecting_at_the_deadline_has_failed() {
    let authority = Authority::new();
    let server =
        Server::builder().tls(authority.server(&[])).accept([Accept::Stall]).start([]).unwrap();
    let ran =
        trusting(&authority).send(&["--deadline", "500ms", "-d", "a=1", &server.url("/")]).await;
    assert_eq!(ran.summary(), "exit 1 failed deadline-exhausted x1");
}

#[tokio::test]
async fn a_bad_certificate_is_one_attempt_and_a_clear_error() {
    let authority = Authority::new();
    for (server, words) in [
        (secure(authority.server_as("127.0.0.1", 2001, false, &[])), "expired"),
        (secure(authority.server_as("other.example", 4000, false, &[])), "not valid for name"),
        (secure(Authority::new().server(&[])), "invalid peer certificate"),
    ] {
        let ran = trusting(&authority).send(&["-d", "a=1", &server.url("/")]).await;
        assert_eq!(
            (ran.summary().as_str(), server.connection_count()),
            ("exit 1 failed not-transient x1", 1)
        );
        assert!(
            ran.stderr.contains("certificate was not accepted") && ran.stderr.contains(words),
            "{}",
            ran.stderr
        );
    }
}

#[tokio::test]
async fn a_client_certificate_is_presented() {
    let authority = Authority::new();
    let (cert, key) = authority.client();
    let sandbox = trusting(&authority)
        .file("cert.pem", &cert)
        .file("key.pem", &key)
        .file("both.pem", cert + &key);
    for offered in ["h2", "http/1.1"] {
        let server = secure(authority.server_as("127.0.0.1", 4000, true, &[offered]));
        let url = server.url("/");
        assert_eq!(
            sandbox
                .send(&["--client-cert", "cert.pem", "--client-key", "key.pem", &url])
                .await
                .code,
            0
        );
        assert_eq!(sandbox.send(&["--client-cert", "both.pem", &url]).await.code, 0);
        assert_eq!((sandbox.send(&[&url]).await.code, server.request_count()), (1, 2));
    }

    let server = secure(authority.server_as("127.0.0.1", 4000, true, &[]));
    let config = format!(
        "[[upstream]]\nurl = '{}'\nlisten = 0\nca_file = 'roots.pem'\nclient_cert = 'both.pem'",
        server.url("")
    );
    let file = sandbox.path("sidecar.toml");
    std::fs::write(&file, config).unwrap();
    let elsewhere = Proxy::start(Sandbox::new(), &["--config", file.to_str().unwrap()]).await;
    assert_eq!(elsewhere.get("/").await.body, "safe");
}

#[tokio::test]
async fn files_that_are_not_certificates_are_refused_before_anything_is_sent() {
    let authority = Authority::new();
    let ((cert, _), (_, other_key)) = (authority.client(), authority.client());
    let damaged = other_key.replace("-----END", "!!");
    let sandbox = trusting(&authority)
        .file("cert.pem", cert)
        .file("other.pem", &other_key)
        .file("damaged.pem", damaged);
    let server = secure(authority.server(&[]));
    for (flags, words) in [
        (&["--ca-file", "missing.pem"][..], "missing.pem"),
        (&["--ca-file", "other.pem"], "holds no certificate"),
        (&["--client-cert", "cert.pem"], "holds no unencrypted private key"),
        (
            &["--client-cert", "cert.pem", "--client-key", "other.pem"],
            "cannot be used with the client certificate",
        ),
        (&["--client-cert", "cert.pem", "--client-key", "damaged.pem"], "damaged"),
    ] {
        let ran = sandbox.send(&[flags, &[&server.url("/")]].concat()).await;
        assert!(ran.code == 2 && ran.stderr.contains(words), "{}", ran.stderr);
    }
    assert_eq!(server.connection_count(), 0);
}

#[tokio::test]
async fn https_goes_through_https_proxy_unless_no_proxy_exempts_it() {
    let authority = Authority::new();
    let upstream = secure(authority.server(&["h2"]));
    let tunnel = server([Step::status(502), Step::tunnel(upstream.addr())]);
    let through =
        |name| trusting(&authority).env(name, format!("http://ann:hunter2@{}", tunnel.addr()));

    let ran = through("HTTPS_PROXY").send(&["-d", "a=1", &upstream.url("/")]).await;
    assert_eq!((ran.summary().as_str(), upstream.request_count()), ("exit 0 answered - x2", 1));
    assert!(
        ran.stderr.contains("through HTTPS_PROXY") && !ran.stderr.contains("hunter2"),
        "{}",
        ran.stderr
    );
    let connect = &tunnel.requests()[1];
    assert_eq!(
        format!("{} {}", connect.method(), connect.uri()),
        format!("CONNECT {}", upstream.addr())
    );
    assert_eq!(connect.header("proxy-authorization"), Some("Basic YW5uOmh1bnRlcjI="));
    assert_eq!(upstream.requests()[0].header("proxy-authorization"), None);

    let proxy =
        Proxy::start(through("https_proxy"), &["--upstream", &upstream.url(""), "--listen", "0"])
            .await;
    assert_eq!((proxy.get("/").await.status, tunnel.request_count()), (200, 3));

    for exempt in ["other.example, 127.0.0.0/8", "*"] {
        assert_eq!(
            through("HTTPS_PROXY").env("NO_PROXY", exempt).send(&[&upstream.url("/")]).await.code,
            0
        );
    }
    let plain = server([]);
    assert_eq!(
        (through("HTTPS_PROXY").send(&[&plain.url("/")]).await.code, tunnel.request_count()),
        (0, 3)
    );
}

#[tokio::test]
async fn an_https_proxy_that_cannot_be_used_is_never_bypassed() {
    let (authority, dead) = (Authority::new(), closed());
    let upstream = secure(authority.server(&[]));
    for (value, code) in
        [(format!("socks5://{}", dead.addr()), 2), ("not a url".into(), 2), (dead.url(""), 1)]
    {
        assert_eq!(
            trusting(&authority).env("HTTPS_PROXY", value).send(&[&upstream.url("/")]).await.code,
            code
        );
    }
    assert_eq!(upstream.connection_count(), 0);
}

#[tokio::test]
async fn a_key_that_is_given_in_place_of_its_path_is_not_shown() {
    let config = "[[upstream]]\nname = 'a'\nurl = 'https://127.0.0.1:1'\nclient_cert = '${KEY}'";
    for key in ["-----BEGIN PRIVATE KEY-----\nhunter2", "LS0tLS1CRUdJThunter2"] {
        let sandbox = trusting(&Authority::new()).file("stormless.toml", config).env("KEY", key);
        let ran = sandbox.run(&["proxy", "--by-url", "0"]).await;
        assert!(ran.stderr.contains("path is wanted") && !ran.stderr.contains("hunter2"));
    }
}
