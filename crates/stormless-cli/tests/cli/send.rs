//! `stormless send` as a stand-in for curl.

use std::{fs, os::unix::fs::FileTypeExt};

use stormless_faults::Step;

use crate::support::{Sandbox, lines_of, ms, noise, send, server};

#[tokio::test]
async fn a_body_implies_a_method_and_a_media_type() {
    for (flags, method, media_type, body) in [
        (&[][..], "GET", None, ""),
        (&["-d", "a=1"], "POST", Some("application/x-www-form-urlencoded"), "a=1"),
        (&["--json", "{}"], "POST", Some("application/json"), "{}"),
        (
            &["-X", "put", "-d", "-1", "-H", "Content-Type: text/plain"],
            "PUT",
            Some("text/plain"),
            "-1",
        ),
        (&["-d", "@body", "-H", "Content-Type:"], "POST", None, "\u{feff}a\r\n"),
        (&["-X", "POST"], "POST", None, ""),
    ] {
        let server = server([Step::status(200).body("out")]);
        let ran = Sandbox::new()
            .file("body", "\u{feff}a\r\n")
            .send(&[flags, &[&server.url("/a b?c=é#d")]].concat())
            .await;
        assert_eq!((ran.code, ran.text(), ran.stderr.as_str()), (0, "out", ""));
        let request = &server.requests()[0];
        assert_eq!(
            (request.method().as_str(), request.header("content-type"), request.body()),
            (method, media_type, body.as_bytes())
        );
        assert_eq!(request.uri(), "/a%20b?c=%C3%A9");
        assert_eq!(
            request.header("content-length"),
            (method != "GET").then(|| body.len().to_string()).as_deref()
        );
    }
}

#[tokio::test]
async fn headers_come_from_flags_and_files() {
    let server = server([]);
    let sandbox = Sandbox::new().file("headers", "\u{feff}X-A: 2\r\n\r\nHost: orders.example\r\n");
    assert_eq!(
        sandbox
            .send(&["-H", "x-a:1", "-H", "@headers", "-H", "X-Empty;", &server.url("/")])
            .await
            .code,
        0
    );
    let requests = server.requests();
    assert_eq!(lines_of(&requests, "x-a"), [["1", "2"]]);
    assert_eq!(
        (requests[0].header("host"), requests[0].header("x-empty")),
        (Some("orders.example"), Some(""))
    );
}

#[tokio::test]
async fn the_exit_code_follows_the_status() {
    for (status, code) in
        [(200, 0), (204, 0), (303, 0), (304, 0), (301, 1), (307, 1), (404, 1), (500, 1)]
    {
        let server = server([Step::status(status)]);
        let ran = send(&[&server.url("/")]).await;
        assert_eq!((ran.code, &ran.report["status"]), (code, &status.into()));
        assert_eq!(ran.stderr.contains(&status.to_string()), code == 1, "{}", ran.stderr);
    }
}

#[tokio::test]
async fn redirects_are_followed_without_taking_credentials_to_another_origin() {
    let far = server([Step::status(503), Step::status(200).body("there")]);
    let near = server([
        Step::status(301).header("location", "b?x=1"),
        Step::status(307).header("location", far.url("/c")),
    ]);
    let headers = ["-HAuthorization: a", "-HCookie: c", "-HX-Token: t", "-HAccept: text/csv"];
    let ran = send(&[&headers[..], &["-L", &near.url("/dir/a")]].concat()).await;
    assert_eq!((ran.summary().as_str(), ran.text()), ("exit 0 answered - x4", "there"));

    let (same, other) = (&near.requests()[1], &far.requests()[1]);
    assert_eq!(
        (same.uri().to_string().as_str(), other.header("accept")),
        ("/dir/b?x=1", Some("text/csv"))
    );
    for name in ["authorization", "cookie", "x-token"] {
        assert!(same.header(name).is_some() && other.header(name).is_none(), "{name}");
    }
}

#[tokio::test]
async fn a_writes_redirect_is_its_final_answer() {
    for (status, code) in [(303, 0), (307, 1)] {
        let server = server([Step::status(status).header("location", "/next")]);
        let ran = send(&["-L", "-d", "a=1", &server.url("/")]).await;
        assert_eq!(
            (ran.summary(), server.request_count()),
            (format!("exit {code} answered - x1"), 1)
        );
    }
}

#[tokio::test]
async fn redirects_end_at_ten_at_a_bad_location_and_at_the_one_deadline() {
    let again = |location| Step::status(303).header("location", location);
    for (step, requests) in
        [(again("/"), 11), (again("file:///etc/hosts"), 1), (Step::status(302), 1)]
    {
        let server = server([step]);
        let ran = send(&["-L", &server.url("/")]).await;
        assert_eq!((ran.code, server.request_count()), (1, requests), "{}", ran.stderr);
    }
    let slow = server([again("/").after(ms(400))]);
    assert_eq!(
        send(&["-L", "--deadline", "1s", &slow.url("/")]).await.report["stop"],
        "deadline-exhausted"
    );
}

#[tokio::test]
async fn a_download_of_any_size_is_retried_when_cut_and_appears_whole() {
    let body = noise(2 << 20);
    let server = server([
        Step::status(200).body(noise(3 << 20)).then_cut(),
        Step::status(200).body(body.clone()),
    ]);
    let sandbox = Sandbox::new().file("out", "old");
    let ran = sandbox.send(&["-o", "out", &server.url("/")]).await;
    assert_eq!((ran.summary().as_str(), ran.text()), ("exit 0 answered - x2", ""));
    assert!(fs::read(sandbox.path("out")).unwrap() == body);
}

#[tokio::test]
async fn a_download_may_outlast_the_deadline() {
    let (server, sandbox) =
        (server([Step::status(200).chunks(["a", "b"], ms(1500))]), Sandbox::new());
    assert_eq!(sandbox.send(&["--deadline", "1s", "-o", "out", &server.url("/")]).await.code, 0);
    assert_eq!(fs::read(sandbox.path("out")).unwrap(), b"ab");
}

#[tokio::test]
async fn a_download_that_fails_leaves_the_old_file_and_no_draft() {
    for (step, code) in [
        (Step::status(200).chunks(["new"], ms(0)).then_cut(), 1),
        (Step::status(200).chunks(["new"], ms(0)).then_stall(), 1),
        (Step::status(404).body("not found"), 1),
        (Step::status(304), 0),
    ] {
        let (server, sandbox) = (server([step]), Sandbox::new().file("out", "old"));
        assert_eq!(
            sandbox.send(&["--idle-timeout", "200ms", "-o", "out", &server.url("/")]).await.code,
            code
        );
        assert_eq!(fs::read(sandbox.path("out")).unwrap(), b"old");
        assert_eq!(fs::read_dir(sandbox.path("")).unwrap().count(), 2);
    }
}

#[tokio::test]
async fn a_link_or_a_pipe_is_written_through_and_not_replaced() {
    let (server, sandbox) =
        (server([Step::status(200).body("new")]), Sandbox::new().file("real", "old"));
    std::os::unix::fs::symlink("real", sandbox.path("link")).unwrap();
    assert_eq!(sandbox.send(&["-o", "link", &server.url("/")]).await.code, 0);
    assert!(sandbox.path("link").is_symlink() && fs::read(sandbox.path("real")).unwrap() == b"new");

    let pipe = sandbox.path("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn(move || fs::read(pipe).unwrap());
    assert_eq!(sandbox.send(&["-o", "pipe", &server.url("/")]).await.code, 0);
    assert!(
        reader.join().unwrap() == b"new"
            && fs::metadata(sandbox.path("pipe")).unwrap().file_type().is_fifo()
    );
}

#[tokio::test]
async fn a_reader_that_has_had_enough_is_no_error() {
    let (server, sandbox) =
        (server([Step::status(200).chunks([noise(1 << 16)], ms(0)).endless()]), Sandbox::new());
    let mut child =
        sandbox.command(&["send", "--report", "report", &server.url("/")]).spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().await.unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
    assert!(fs::read_to_string(sandbox.path("report")).unwrap().contains("\"complete\": false"));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_hang_up_interrupts_a_write_unless_it_was_started_to_ignore_one() {
    for (disposition, code) in [("--default-signal=HUP", 3), ("--ignore-signal=HUP", 0)] {
        let (server, sandbox) = (server([Step::status(201).after(ms(1500))]), Sandbox::new());
        let mut command = tokio::process::Command::new("env");
        command.args([
            disposition,
            env!("CARGO_BIN_EXE_stormless"),
            "send",
            "-d",
            "a=1",
            &server.url("/"),
        ]);
        let mut child = command
            .current_dir(sandbox.path(""))
            .stderr(std::process::Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        crate::support::until("the write has arrived", || server.request_count() == 1).await;
        let pid = rustix::process::Pid::from_raw(child.id().unwrap() as i32).unwrap();
        rustix::process::kill_process(pid, rustix::process::Signal::HUP).unwrap();
        assert_eq!(child.wait().await.unwrap().code(), Some(code));
    }
}
