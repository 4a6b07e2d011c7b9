//! Format 1, byte for byte. What a release has stored must open in every later one, so these values
//! may never change.

use axum::body::Body;
use http::Request;
use stormless_guard::{
    Guard, scope,
    scope::Scope,
    store::{Claim, MemoryStore, SqliteStore, State, Store, Token},
};

use crate::support::{Setup, anyone, ms, post, reply};

const ID: &str = "f79259481caf894e0d7b2634e044020546546d2169970fe675a591ba29591806";
const SUMMARY: &str = r#"{"fingerprint":"b948c25b3fb340e68d42fbcc78c2d7a2e414c4b4f357f2d98273c36f800bd482","method":"POST","path":"/orders"}"#;
const ANSWER: &[u8] = b"\x00\xc9\x01\0\0\0\x01\0\0\0\x08location\0\0\0\x02/1\0\0\0\0made";

async fn stored(
    scope: Scope,
    request: http::request::Builder,
    body: &'static str,
) -> (String, State) {
    let (store, id) = (MemoryStore::new(1), scope.id_of(&"k1".parse().unwrap()));
    let answer = |_, _| async {
        http::Response::builder()
            .status(201)
            .header("location", "/1")
            .header("set-cookie", "a")
            .body(Body::from("made"))
            .unwrap()
    };
    Setup::new(Guard::builder(store.clone(), move |_: &_| Some(scope.clone())), answer)
        .send(request, body)
        .await;
    store.get(&id).await.unwrap().map(|record| (record.request, record.state)).unwrap()
}

#[tokio::test]
async fn ids_fingerprints_and_answers_are_as_documented() {
    let key = "k1".parse().unwrap();
    assert_eq!(Scope::identity("ann").id_of(&key).to_string(), ID);
    assert_eq!(
        Scope::anonymous().id_of(&key).to_string(),
        "fdce136354438df984986870c9e6173431cb13ed2454187c08f651baafcc2329"
    );
    assert_eq!(
        stored(Scope::identity("ann"), post("k1"), "sku").await,
        (SUMMARY.into(), State::Done(ANSWER.into()))
    );

    let typed = |media_type| post("k1").uri("/orders?a=1").header("content-type", media_type);
    for (request, body, fingerprint) in [
        (
            typed("application/json; v=2"),
            r#"{"b": [1.0, null], "a": "\u00e9"}"#,
            "a66db244a196744cec109e0a3c1d875bfff92ee63c4e5e5e65bcddb49fc4cb16",
        ),
        (
            typed("multipart/form-data; boundary=x"),
            "--x\r\n\r\n1\r\n--x--",
            "c3eddfc25e8506bb46aee7fc78fb2e0373cbc39418d95ade47349d111582b7ed",
        ),
    ] {
        assert!(
            stored(Scope::identity("ann"), request, body).await.0.contains(fingerprint),
            "{body}"
        );
    }

    let head = Request::builder()
        .header("cookie", "a=1")
        .header("cookie", "b=2")
        .header("authorization", "t")
        .body(())
        .unwrap()
        .into_parts()
        .0;
    let scope =
        scope::credentials([http::header::COOKIE, http::header::AUTHORIZATION])(&head).unwrap();
    assert!(stored(scope, post("k1"), "sku").await.0.contains(
        r#""binding":"0e8aeb31d9c606683ff914741479451bd955598b29bded8d78451cfbf08da7fd""#
    ));
}

#[tokio::test]
async fn a_sqlite_file_of_format_1_replays() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("keys.db");
    let old = rusqlite::Connection::open(&path).unwrap();
    old.execute_batch(
        "PRAGMA application_id = 1398035021; PRAGMA user_version = 1;
         CREATE TABLE keys (id BLOB NOT NULL UNIQUE, token BLOB NOT NULL, state TEXT NOT NULL, claimed_at INTEGER NOT NULL,
             ends_at INTEGER NOT NULL, request TEXT NOT NULL, answer BLOB) STRICT;
         CREATE INDEX keys_by_expiry ON keys (ends_at) WHERE state <> 'running';
         CREATE INDEX keys_claimed ON keys (id) WHERE state = 'running'",
    )
    .unwrap();
    old.execute(
        "INSERT INTO keys VALUES (unhex(?1), zeroblob(16), 'done', 1, 99999999999999, ?2, ?3)",
        (ID, SUMMARY, ANSWER),
    )
    .unwrap();
    drop(old);

    let setup =
        Setup::new(Guard::builder(SqliteStore::open(path).await.unwrap(), anyone), |_, _| async {
            reply(500, "ran")
        });
    assert_eq!(setup.post("k1").await, "201 made replayed");
}

#[tokio::test]
async fn a_record_that_cannot_be_read_is_never_taken_for_an_absent_one() {
    let id = Scope::identity("ann").id_of(&"k1".parse().unwrap());
    let cut_answers = (0..ANSWER.len() - "made".len()).map(|length| (SUMMARY, &ANSWER[..length]));
    for (summary, answer) in cut_answers.chain([("{", ANSWER)]) {
        let (store, token) = (MemoryStore::new(1), Token::from_bytes([0; 16]));
        store.claim(&Claim::running(id, token, summary.into(), ms(9000))).await.unwrap();
        store.finish(&id, &token, answer, ms(9000)).await.unwrap();
        let setup = Setup::new(Guard::builder(store, anyone), |_, _| async { reply(201, "ran") });
        assert_eq!(setup.post("k1").await, "500 record-damaged unknown");
    }
}
