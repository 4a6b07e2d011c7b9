//! Bad input gets one clear message and exit 2, before anything is sent.

use stormless_faults::Step;

use crate::support::{Sandbox, server};

#[tokio::test]
async fn each_mistake_is_explained_before_anything_is_sent() {
    let server = server([]);
    let (url, taken) = (server.url("/"), server.addr().to_string());
    let sandbox = Sandbox::new()
        .file("bad.toml", "[policy]\r\ndeadline = 5\r\n")
        .file("binary.toml", [0x80, 0x81]);
    let mut transcript = String::new();
    for line in [
        "send",
        "send localhost/orders",
        "send http://",
        "send --dedline 3s URL",
        "send --deadline 5 URL",
        "send --deadline 0s URL",
        "send --max-attempts 0 URL",
        "send --base 2s --cap 1s URL",
        "send --jitter some URL",
        "send --retry-on 503,200 URL",
        "send --replay-limit lots URL",
        "send -X G/T URL",
        "send -H nocolon URL",
        "send -H Content-Length:3 URL",
        "send -d a --json {} URL",
        "send -d @missing URL",
        "send -d a -o missing/out URL",
        "send -d a -o . URL",
        "send -d a --report missing/report URL",
        "send -d a --idempotency-key a -H Idempotency-Key:b URL",
        "send -d a --idempotency-key auto --first-sent 2020-01-01T00:00:00Z URL",
        "send -d a --idempotency-key a --first-sent 9000-01-01T00:00:00Z URL",
        "send --config missing.toml URL",
        "send --config bad.toml URL",
        "send --config binary.toml URL",
        "proxy",
        "proxy --config bad.toml --upstream URL",
        "proxy --upstream localhost",
        "proxy --upstream URL --listen everywhere",
        "proxy --upstream URL --threads 0",
        "plan missing.jsonl",
    ] {
        let ran = sandbox
            .run(
                &line
                    .split(' ')
                    .map(|word| if word == "URL" { &url } else { word })
                    .collect::<Vec<_>>(),
            )
            .await;
        assert_eq!(
            (ran.code, ran.text(), ran.stderr.matches("error: ").count()),
            (2, "", 1),
            "{line}: {}",
            ran.stderr
        );
        let message =
            ran.stderr.split("\nUsage:").next().unwrap().split("\nFor more").next().unwrap();
        transcript += &format!("$ stormless {line}\n{}\n\n", message.trim());
    }
    insta::assert_snapshot!(transcript);

    let ran = sandbox.run(&["proxy", "--upstream", &url, "--listen", &taken]).await;
    assert!(ran.code == 2 && ran.stderr.starts_with("error: cannot listen on"), "{}", ran.stderr);
    assert_eq!(server.connection_count(), 0);
}

#[tokio::test]
async fn a_file_as_people_save_it_just_works() {
    let server = server([Step::status(503), Step::status(201)]);
    let config = format!(
        "\u{feff}[policy]\r\ndeadline = \"1.5s\"\r\nbase = \"50 ms\"\r\njitter = \"none\"\r\n[[upstream]]\r\nurl = \"{}\"\r\n\
         [[upstream.endpoint]]\r\nmethod = \"post\"\r\npath = \"/orders\"\r\nsafety = \"key\"\r\n",
        server.url("/v1/")
    );
    let ran = Sandbox::with_config(&config).send(&["-d", "a=1", &server.url("/v1/orders")]).await;
    assert_eq!((ran.summary().as_str(), ran.pause_ms(0)), ("exit 0 answered - x2", 50));
    assert!(
        server.requests()[0].header("stormless-timeout-ms").unwrap().parse::<u64>().unwrap()
            <= 1500
    );
}

#[tokio::test]
async fn help_and_completions_name_the_flags() {
    for args in [&["send", "--help"][..], &["proxy", "--help"], &["completions", "bash"]] {
        let ran = Sandbox::new().run(args).await;
        assert!(ran.code == 0 && ran.text().contains("--max-attempts"), "{args:?}");
    }
}

#[test]
fn the_crates_require_one_another_at_exactly_this_version() {
    let manifest = include_str!("../../../../Cargo.toml");
    let ours: Vec<_> = manifest.lines().filter(|line| line.contains("path = \"crates/")).collect();
    let exact = concat!("version = \"=", env!("CARGO_PKG_VERSION"), "\"");
    assert!(!ours.is_empty() && ours.iter().all(|line| line.contains(exact)), "{ours:#?}");
}
