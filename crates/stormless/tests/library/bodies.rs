//! Replaying requests, and streaming responses.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::Body as _;
use http_body_util::{BodyExt, Channel};
use stormless::{Fault, Policy};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;

use crate::mock::{Mock, engine, ms, reply, report_of, request, summary};

#[tokio::test(start_paused = true)]
async fn wherever_an_attempt_stops_reading_the_next_gets_the_whole_body() {
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let chunks: Vec<Vec<u8>> =
            (0..rng.u8(..6)).map(|chunk| vec![chunk; rng.usize(..5)]).collect();
        let (reads, has_trailers, gap) =
            ([rng.usize(..8), rng.usize(..8)], rng.bool(), ms(rng.u64(..2) * 70));
        let trailers = has_trailers.then(|| HeaderMap::from_iter([(http::header::ETAG, 1.into())]));
        let expected = (chunks.concat(), trailers.clone());
        let limit = expected.0.len() as u64;

        let (mut sender, body) = Channel::<Bytes>::new(8);
        let feed = async move {
            for chunk in chunks {
                sleep(gap).await;
                sender.send_data(chunk.into()).await.unwrap();
            }
            if let Some(trailers) = trailers {
                sender.send_trailers(trailers).await.unwrap();
            }
        };
        let abandoned = Arc::new(Mutex::new(Vec::new()));
        let kept = abandoned.clone();
        let mock = Mock::new(&engine(Policy::new().replay_limit(limit)), move |n, request| {
            let (mut body, kept, expected) = (request.into_body(), kept.clone(), expected.clone());
            async move {
                let Some(frames) = reads.get(n) else {
                    let whole = body.collect().await?;
                    assert_eq!(whole.trailers().cloned(), expected.1);
                    assert_eq!(whole.to_bytes(), expected.0);
                    return reply(200, &[]);
                };
                for _ in 0..*frames {
                    body.frame().await.transpose()?;
                }
                kept.lock().unwrap().push(body);
                reply(503, &[])
            }
        });
        let (result, ()) =
            tokio::join!(mock.retry.oneshot(request("PUT").body(body).unwrap()), feed);
        assert_eq!(summary(&report_of(result)), "answered - x3");

        let abandoned = std::mem::take(&mut *abandoned.lock().unwrap());
        for mut old in abandoned {
            assert!(
                !old.is_end_stream() && old.frame().await.unwrap().is_err(),
                "an old reader ended cleanly"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_byte_over_the_limit_is_sent_once() {
    for (body, expected) in
        [("1234", "unknown max-attempts x4"), ("12345", "unknown body-not-replayable x1")]
    {
        let mock =
            Mock::new(&engine(Policy::new().replay_limit(4)), move |_, request| async move {
                assert_eq!(request.into_body().collect().await?.to_bytes(), body);
                reply(503, &[])
            });
        let result = mock.retry.oneshot(request("PUT").body(body.to_owned()).unwrap()).await;
        assert_eq!(summary(&report_of(result)), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_is_not_retried_and_its_error_is_kept() {
    for (delay, expected) in
        [(None, "failed not-transient x1"), (Some(ms(5)), "unknown not-transient x1")]
    {
        let mock = Mock::new(&engine(Policy::new()), |_, request| async move {
            request.into_body().collect().await?;
            reply(200, &[])
        });
        let (sender, body) = Channel::<Bytes, std::fmt::Error>::new(1);
        let call = mock.retry.oneshot(request("PUT").body(body).unwrap());
        let break_off = async {
            if let Some(delay) = delay {
                sleep(delay).await;
            }
            sender.abort(std::fmt::Error);
        };
        let error = tokio::join!(biased; break_off, call).1.unwrap_err();
        assert_eq!(summary(error.report()), expected);
        assert!(error.inner_error().unwrap().is::<std::fmt::Error>());
    }
}

#[tokio::test(start_paused = true)]
async fn the_idle_timeout_counts_the_servers_silence_and_not_the_readers() {
    let mock =
        Mock::new(&engine(Policy::new().deadline(ms(100)).idle_timeout(ms(1000))), |_, _| async {
            let (mut sender, body) = Channel::new(1);
            tokio::spawn(async move {
                for silence in [900, 900, 5900, 9000] {
                    sleep(ms(silence)).await;
                    sender.send_data("x".into()).await?;
                }
                Ok::<_, http_body_util::channel::SendError>(())
            });
            Ok(Response::new(body.boxed()))
        });
    let mut body = mock.call(request("GET")).await.unwrap().into_body();
    for away in [0, 0, 5000] {
        sleep(ms(away)).await;
        body.frame().await.unwrap().unwrap();
    }
    let started = Instant::now();
    assert_eq!(body.frame().await.unwrap().unwrap_err().fault(), Fault::ResponseCut);
    assert_eq!(started.elapsed(), ms(1000));
    assert!(body.frame().await.unwrap().is_err(), "it ended cleanly when asked again");
}
