//! `stormless plan`.

use serde_json::Value;

use crate::support::{Ran, Sandbox, until};

const VECTORS: &str = include_str!("../data/plan-vectors.jsonl");

async fn plan(input: impl AsRef<[u8]>) -> Ran {
    Sandbox::new().spawn(&["plan"]).feed(input).await.end().await
}

/// The answer for a GET that got a 503, with these fields on top.
async fn answer(fields: &str) -> String {
    let ran = plan(format!(
        r#"{{"method":"GET","status":503,"attempt":0,"nowMs":0,"deadlineMs":9000,{fields}}}"#
    ))
    .await;
    ran.text().trim().to_owned()
}

#[tokio::test]
async fn every_vector_gets_its_answer() {
    let vectors: Vec<Value> =
        VECTORS.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let column =
        |name| vectors.iter().map(|vector| format!("{}\n", vector[name])).collect::<String>();
    assert_eq!(vectors.len(), 250);
    for input in [column("input"), VECTORS.to_owned()] {
        let ran = plan(input).await;
        assert_eq!((ran.code, ran.text()), (0, column("expect").as_str()));
    }
}

#[tokio::test]
async fn extreme_numbers_get_finite_answers() {
    assert_eq!(
        answer(r#""baseMs":0,"attempt":1100,"maxAttempts":2000"#).await,
        r#"{"retry":true,"delayMs":0,"backoffMs":0}"#
    );
    assert_eq!(
        answer(r#""attempt":1e300,"maxAttempts":1e301"#).await,
        r#"{"retry":true,"delayMs":1000,"backoffMs":2000}"#
    );
    assert_eq!(
        answer(r#""baseMs":0.75,"retryAfterMs":0.5"#).await,
        r#"{"retry":true,"delayMs":0.5,"backoffMs":0.75}"#
    );
}

#[tokio::test]
async fn invalid_values_are_named_in_the_rules_order() {
    for (fields, reason) in [
        (r#""method":"post","attempt":-1"#, "unknown-result"),
        (r#""method":"QUERY","attempt":"1","nowMs":null"#, "invalid-attempt"),
        (r#""attempt":3,"nowMs":null"#, "max-attempts"),
        (r#""deadlineMs":1e999,"retryAfterMs":-1"#, "invalid-delay"),
        (r#""randomUnit":"NaN""#, "invalid-delay"),
        (r#""retryAfterMs":1e999,"deadlineMs":0"#, "invalid-retry-after"),
    ] {
        assert_eq!(
            answer(fields).await,
            format!(r#"{{"retry":false,"reason":"{reason}"}}"#),
            "{fields}"
        );
    }
}

#[tokio::test]
async fn a_bad_line_is_reported_with_its_number_and_the_rest_are_answered() {
    let long = format!("{{\"method\":\"{}\"}}", "A".repeat(1 << 20));
    let lines = [
        "\u{feff}{\"method\":\"POST\",\"id\":7}",
        "",
        "{oops",
        "[1]",
        "{}",
        r#"{"method":"GET","retry_after_ms":5}"#,
        r#"{"method":"POST","idempotencyKey":"false"}"#,
        &long,
        r#"{"method":"GET"}"#,
    ];
    let ran = plan(lines.join("\r\n")).await;
    assert_eq!(ran.code, 2);
    insta::assert_snapshot!(format!("{}{}", ran.text(), ran.stderr));
}

/// `text` as Windows saves it: UTF-16 with a byte order mark.
fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
}

#[tokio::test]
async fn utf16_input_gets_the_same_answers_as_utf8() {
    let expected = plan(VECTORS).await;
    for to_bytes in [u16::to_le_bytes, u16::to_be_bytes] {
        let sandbox = Sandbox::new().file("input", utf16(&VECTORS.replace('\n', "\r\n"), to_bytes));
        let ran = sandbox.run(&["plan", "input"]).await;
        assert_eq!((ran.code, ran.text()), (0, expected.text()));
    }
}

#[tokio::test]
async fn utf16_input_is_answered_line_by_line() {
    let sandbox = Sandbox::new();
    let input = utf16("{\"method\":\"POST\"}\n{\"meth", u16::to_le_bytes);
    let running = sandbox.spawn(&["plan"]).feed(input).await;
    until("it answers", || running.stdout().contains("unknown-result")).await;
}

#[tokio::test]
async fn a_line_that_is_not_text_is_named_as_such() {
    let good = "{\"method\":\"POST\"}\n";
    let latin1 = [good.as_bytes(), b"{\"method\":\"GET\",\"note\":\"caf\xe9\"}\n"].concat();
    let half_a_character = [utf16(good, u16::to_le_bytes), vec![b'{']].concat();
    for input in [latin1, half_a_character] {
        let ran = plan(input).await;
        assert_eq!((ran.code, ran.text().lines().count()), (2, 2));
        assert_eq!(ran.stderr, "error: line 2: not UTF-8 text; save it as UTF-8\n");
    }
}

#[tokio::test]
async fn each_answer_is_out_before_the_next_line_is_read() {
    let sandbox = Sandbox::new();
    let running = sandbox.spawn(&["plan"]).feed("{\"method\":\"POST\"}\n{\"meth").await;
    until("it answers", || running.stdout().contains("unknown-result")).await;
}
