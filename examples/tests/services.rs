//! Each order service makes one order for one key, and still knows the key after a crash.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

struct Service(Child);

impl Drop for Service {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

async fn check(program: &str, database: &str) {
    let (folder, mut answers) = (tempfile::tempdir().unwrap(), Vec::new());
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let key = folder.path().file_name().unwrap().to_str().unwrap();
    for _ in 0..2 {
        let mut command = Command::new(program);
        command
            .arg("127.0.0.1:0")
            .env("DATABASE_URL", database)
            .current_dir(&folder)
            .stdout(Stdio::piped());
        let (mut service, mut line) = (Service(command.spawn().unwrap()), String::new());
        BufReader::new(service.0.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        for _ in 0..2 {
            let post =
                client.post(format!("{}/orders", line.trim().trim_start_matches("listening on ")));
            let response = post
                .header("x-account-id", "ann")
                .header("idempotency-key", key)
                .body("A1")
                .send()
                .await
                .unwrap();
            assert_eq!(
                (
                    response.status().as_u16(),
                    response.headers().contains_key("idempotent-replayed")
                ),
                (201, !answers.is_empty())
            );
            answers.push(response.text().await.unwrap());
        }
    }
    assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
}

#[tokio::test]
async fn on_sqlite() {
    check(env!("CARGO_BIN_EXE_orders-on-sqlite"), "").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run .ci/with-stores"]
async fn in_one_transaction() {
    check(
        env!("CARGO_BIN_EXE_orders-in-transaction"),
        &std::env::var("STORMLESS_TEST_POSTGRES").unwrap(),
    )
    .await;
}
