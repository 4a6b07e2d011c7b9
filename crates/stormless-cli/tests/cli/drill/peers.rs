//! Drills of well-known clients, whose behaviour has been measured by other means.

use std::process::Command;

use super::{Drilled, drill};
use crate::support::Sandbox;

async fn peer(command: &[&str]) -> Drilled {
    let sandbox = Sandbox::new().env("PATH", std::env::var("PATH").unwrap());
    drill(&sandbox, &[&["--deadline", "4s", "--"], command].concat()).await
}

#[tokio::test]
#[ignore = "needs curl"]
async fn curl_duplicates_a_post_has_no_jitter_and_waits_out_retry_after() {
    let drilled = peer(&["curl", "--retry", "3", "-X", "{method}", "{url}"]).await;
    assert_eq!(drilled.line(0, "error-after-write"), "fail 2 2 1");
    assert_eq!(drilled.finding(0, "spread")["verdict"], "fail");
    assert_eq!(drilled.line(0, "retry-after"), "pass 2 0 0");
    assert_eq!(drilled.line(0, "retry-after-date"), "pass 2 0 0");
}

#[tokio::test]
#[ignore = "needs Python, and installs urllib3 from PyPI"]
async fn urllib3_makes_no_duplicate_and_sleeps_past_the_deadline() {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/urllib3");
    let python = format!("{folder}/bin/python");
    let run = |program: &str, args: &[&str]| {
        assert!(Command::new(program).args(args).status().unwrap().success())
    };
    run("python3", &["-m", "venv", folder]);
    run(&python, &["-m", "pip", "install", "--quiet", "urllib3>=2,<3"]);
    let call = "import urllib3 as u; u.request('{method}', '{url}', retries=u.Retry(total=3, status_forcelist=[429, 503]))";
    let drilled = peer(&[&python, "-c", call]).await;
    assert!(drilled.findings().all(|finding| finding["duplicates"] == 0));
    assert_eq!(drilled.line(0, "error-after-write"), "pass 1 1 0");
    assert_eq!(drilled.line(0, "retry-after-long"), "fail 1 0 0");
    assert_eq!(drilled.finding(0, "retry-after-long")["calls"][0]["stopped_by_drill"], true);
}
