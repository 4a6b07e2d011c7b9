//! Drills of a command. The faulty clients are shell loops around a `send` that never retries.

use rustix::process::{Pid, Signal, test_kill_process};

use super::{Drilled, drill};
use crate::support::{Sandbox, until};

const BINARY: &str = env!("CARGO_BIN_EXE_stormless");

/// Drills `script`, in which `once` makes one attempt.
async fn script(only: &str, deadline: &str, script: &str) -> Drilled {
    let script = format!(
        "once() {{ \"$0\" send --max-attempts 1 -X {{method}} \"$@\" {{url}}; }}; {script}"
    );
    drill(
        &Sandbox::new(),
        &["--only", only, "--deadline", deadline, "--", "/bin/sh", "-c", &script, BINARY],
    )
    .await
}

#[tokio::test]
async fn send_passes_everything() {
    let send = [
        BINARY,
        "send",
        "--deadline",
        "2500ms",
        "--attempt-timeout",
        "1s",
        "--idempotency-key",
        "{key}",
    ];
    let args = [&["--deadline", "4s", "--"], &send[..], &["-X", "{method}", "{url}"]].concat();
    let drilled = drill(&Sandbox::new(), &args).await;
    drilled.assert_fails("");
    assert_eq!(drilled.report["result"], "pass");
    assert_eq!(drilled.line(0, "lost-answer"), "pass 2 1 0");
    assert_eq!(drilled.line(0, "same-key"), "pass 4 2 0");
    assert!(drilled.finding(0, "same-key")["advice"].is_null());
}

#[tokio::test]
async fn a_loop_that_retries_anything_at_once_fails() {
    let checks = "retry-after retry-after-date retry-after-long lost-answer error-after-write client-errors outage";
    let drilled =
        script(&checks.replace(' ', ","), "15s", "for n in 1 2 3 4 5 6; do once && exit; done")
            .await;
    drilled.assert_fails(checks);
    assert_eq!(drilled.line(0, "error-after-write"), "fail 2 2 1");
    assert_eq!(drilled.line(0, "outage"), "fail 30 0 0");
}

#[tokio::test]
async fn a_retry_after_a_timeout_makes_a_duplicate() {
    script("write-timeout", "15s", "once --deadline 1s || once")
        .await
        .assert_fails("write-timeout");
}

#[tokio::test]
async fn a_key_or_a_body_that_changes_fails() {
    let new_key = "once --idempotency-key auto || once --idempotency-key auto";
    script("lost-answer,same-key", "15s", new_key).await.assert_fails("lost-answer same-key");
    let new_body = "once --idempotency-key {key} -d 1 || once --idempotency-key {key} -d 2";
    script("lost-answer,same-key", "15s", new_body).await.assert_fails("same-key");
}

#[tokio::test]
async fn one_key_for_every_call_fails() {
    let drilled = script("same-key", "15s", "once --idempotency-key abc").await;
    drilled.assert_fails("same-key");
    assert!(drilled.detail(0, "same-key").contains("had one key"));
}

#[tokio::test]
async fn a_key_that_the_service_refuses_fails() {
    let drilled = script("lost-answer,same-key", "15s", "once -H 'Idempotency-Key: a {key}'").await;
    drilled.assert_fails("lost-answer same-key");
    assert_eq!(drilled.line(0, "lost-answer"), "fail 1 0 0");
    assert!(drilled.detail(0, "lost-answer").contains("refused the client's key"));
}

#[tokio::test]
async fn a_retry_to_another_path_or_query_is_a_retry() {
    let twice = |flags: &str, first: &str, second: &str| {
        let send = format!("\"$0\" send --max-attempts 1 {flags} {{url}}");
        format!("{send}{first} || {send}{second}")
    };
    let checks = "retry-after-long lost-answer client-errors";
    let slash = twice("-X {method}", "", "/");
    script(&checks.replace(' ', ","), "15s", &slash).await.assert_fails(checks);
    for (first, second, expected) in
        [("/1", "/2", "fail 2 2 1"), ("?id=1", "?id=2", "fail 2 2 1"), ("/1", "/1", "pass 2 2 0")]
    {
        let drilled = script("lost-answer", "15s", &twice("-X PUT", first, second)).await;
        assert_eq!(drilled.line(0, "lost-answer"), expected, "{second}");
    }
    let keyed = twice("-X POST --idempotency-key {key}", "/1", "/2");
    script("same-key", "15s", &keyed).await.assert_fails("same-key");
    let looked_up = script("lost-answer", "15s", "once || \"$0\" send {url}/1").await;
    assert!(looked_up.detail(0, "lost-answer").contains("looked it up"));
}

#[tokio::test]
async fn backoff_without_jitter_fails() {
    let send = "\"$0\" send --jitter none --base 1500ms --max-attempts 2 {url}";
    script("spread", "15s", send).await.assert_fails("spread");
}

#[tokio::test]
async fn a_client_with_no_deadline_fails() {
    let drilled = script("retry-after-long,deadline,stall", "1s", "once || /bin/sleep 20").await;
    drilled.assert_fails("retry-after-long deadline stall");
    assert_eq!(drilled.finding(0, "stall")["calls"][0]["stopped_by_drill"], true);
}

#[tokio::test]
async fn one_retry_with_a_new_token_is_no_fault() {
    let drilled =
        script("client-errors", "15s", "once -H 'Authorization: a' || once -H 'Authorization: b'")
            .await;
    assert!(
        drilled.finding(0, "client-errors")["detail"]
            .as_str()
            .unwrap()
            .contains("retried 400, 403,")
    );
}

#[tokio::test]
async fn a_client_that_never_retries_is_reported_as_that() {
    let drilled = script("retry-after,spread,lost-answer,same-key", "15s", "once").await;
    assert_eq!((drilled.code, drilled.report["result"].as_str()), (0, Some("never-retries")));
    assert_eq!(
        [drilled.with("no-retry"), drilled.with("skipped")],
        ["retry-after spread", "same-key"]
    );
}

#[tokio::test]
async fn a_read_cannot_pass_a_check_of_writes() {
    let drilled = script("lost-answer", "15s", "\"$0\" send {url}").await;
    assert_eq!((drilled.code, drilled.line(0, "lost-answer")), (3, "unknown 2 0 0".into()));
}

#[tokio::test]
async fn what_cannot_be_drilled_is_an_error() {
    let twice = format!("{BINARY} send {{url}}; {BINARY} send {{url}}");
    let noisy = "echo \"$NOISE\" \"$0\" >&2; exit 7 # {url}";
    for (args, words) in [
        (&["--", "/bin/true", "{url}"][..], "never connected: it ended (exit status: 0)"),
        (&["--", "/bin/sh", "-c", noisy, "hunter2"], "\n  | no \\u{1b}[2J http://*"),
        (
            &["--start-timeout", "200ms", "--", "/bin/sh", "-c", "/bin/sleep 20 # {url}"],
            "no request in 200 ms",
        ),
        (&["--", "./missing", "{url}"], "cannot run `./missing`"),
        (&["/bin/true", "--retry", "3"], "needs {url}"),
        (&["--", "/bin/sh", "-c", &twice], "must make one call"),
        (&["--only", "replay", "--", "/bin/true", "{url}"], "replay is not part of this drill"),
        (&["--only", "jitter"], "expected one of retry-after,"),
        (&["--config", "a.toml", "--", "/bin/true", "{url}"], "cannot be used with"),
        (&["--html", "missing/page.html"], "--html: cannot write"),
    ] {
        let sandbox = Sandbox::new().env("NOISE", "no \x1b[2J http://a:hunter3@b/?hunter3");
        let ran = sandbox.run(&[&["drill"], args].concat()).await;
        assert!(ran.code == 2 && ran.stderr.contains(words), "{args:?}: {}", ran.stderr);
        assert!(ran.stdout.is_empty() && !ran.stderr.contains("hunter"), "{}", ran.stderr);
    }
}

#[tokio::test]
async fn an_interrupted_drill_leaves_no_process_behind() {
    let sandbox = Sandbox::new();
    let script = "/bin/sleep 60 & echo $! > pid; wait # {url}";
    let running = sandbox.spawn(&["drill", "--", "/bin/sh", "-c", script]);
    let pid = || std::fs::read_to_string(sandbox.path("pid")).ok()?.trim().parse().ok();
    until("it has started", || pid().is_some()).await;
    running.signal(Signal::INT);
    assert_eq!(running.end().await.code, 3);
    // An orphan stays a zombie where nothing reaps it.
    let is_zombie = |pid| {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|it| it.contains(") Z"))
    };
    let pid: i32 = pid().unwrap();
    until("it is dead", || {
        test_kill_process(Pid::from_raw(pid).unwrap()).is_err() || is_zombie(pid)
    })
    .await;
}

#[tokio::test]
async fn a_command_stays_text_and_keeps_its_secrets() {
    let (sandbox, name) = (Sandbox::new(), "./<b>\x1b[2J");
    std::os::unix::fs::symlink(BINARY, sandbox.path(name)).unwrap();
    let command = [name, "send", "-H", "Authorization: hunter2", "-X", "{method}", "{url}"];
    let flags = ["drill", "--only", "lost-answer", "--html", "page.html", "-v", "--"];
    let ran = sandbox.run(&[&flags[..], &command].concat()).await;
    let page = std::fs::read_to_string(sandbox.path("page.html")).unwrap();
    assert!(
        ran.text().starts_with("./<b>\\u{1b}[2J send -H … -X {method} {url} (deadline 30s)\n"),
        "{}",
        ran.text()
    );
    assert!(page.contains("<svg") && page.contains("&#60;b&#62;") && !page.contains("<b>"));
    for output in [ran.text(), &page] {
        assert!(output.contains("its connection closed with no response"));
        assert!(!output.contains("hunter2") && !output.contains('\x1b'));
    }
}
