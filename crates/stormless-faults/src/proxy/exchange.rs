//! Handles one request at the proxy, and applies its fault.

use std::{
    future::pending,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, Version, header};
use http_body_util::{BodyExt, Channel, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use tokio::{
    sync::mpsc::UnboundedSender,
    time::{sleep, timeout},
};

use super::{
    Shared,
    fault::{Fault, Hint, Kind},
    upstream::remove_hop_by_hop,
};
use crate::{
    BoxError, Received,
    body::{Body, FLUSH_TIME},
    hang_up::HangUp,
    lock,
};

/// The whole request is buffered, so that it can be delivered after its client has disconnected.
const MAX_BODY: usize = 64 << 20;
/// How long the body of a discarded response is still read, so that the service does not see a
/// broken connection.
const DRAIN_TIME: Duration = Duration::from_secs(30);
/// The last second of the year 9999.
const LAST_DATE: u64 = 253_402_300_799;

/// Starts to refuse connections when it is dropped, which happens even if the client disconnects.
struct RefusalAfter<'a>(&'a Shared, Duration);

impl Drop for RefusalAfter<'_> {
    fn drop(&mut self) {
        if !self.1.is_zero() {
            self.0.listener.refuse(self.1);
        }
    }
}

pub(super) async fn respond(
    request: Request<Incoming>,
    connection: usize,
    shared: Arc<Shared>,
    hang_up: UnboundedSender<HangUp>,
) -> Result<Response<Body>, BoxError> {
    let (mut head, body) = request.into_parts();
    let mut received = Received::new(head.clone(), connection);
    let body = match Limited::new(body, MAX_BODY).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => {
            return Ok(proxy_response(
                StatusCode::PAYLOAD_TOO_LARGE,
                "a request's body may be up to 64 MiB",
            ));
        }
        Err(error) => return Err(error),
    };
    (received.body, received.is_complete) = (body.to_vec(), true);
    let (fault, refusal) = if shared.only.as_ref().is_none_or(|only| only(&received)) {
        lock(&shared.schedule).next()
    } else {
        (Fault::pass(), Duration::ZERO)
    };
    shared.requests.fetch_add(1, SeqCst);
    if let Some(watcher) = &shared.watcher {
        watcher(&received, &fault);
    }
    drop(received);

    let is_http1 = head.version < Version::HTTP_2;
    remove_hop_by_hop(&mut head.headers);
    let result = {
        let _refusal = RefusalAfter(&shared, refusal);
        apply_fault(&fault, Request::from_parts(head, body), &shared).await
    };
    match result {
        Ok(mut response) => {
            if is_http1 && !refusal.is_zero() {
                response
                    .headers_mut()
                    .insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            Ok(response)
        }
        Err(how) => {
            hang_up.send(how)?;
            pending().await
        }
    }
}

async fn apply_fault(
    fault: &Fault,
    request: Request<Bytes>,
    shared: &Arc<Shared>,
) -> Result<Response<Body>, HangUp> {
    let served = match fault.kind {
        _ if !fault.delivers => Ok(Response::default()),
        // Deliver in this task, so that the service sees a disconnect as it would without the
        // proxy. With a fault, a separate task finishes the delivery even if the client
        // disconnects.
        Kind::Pass => deliver(request, shared).await,
        kind => {
            let shared = shared.clone();
            let delivery = tokio::spawn(async move {
                if let Kind::Delay(time) = kind {
                    sleep(time).await;
                }
                deliver(request, &shared).await
            });
            delivery.await.unwrap_or_else(|panic| Err(panic.into()))
        }
    };
    // If the service itself failed, report that, since the fault would hide it. Leave out the
    // error's text, which may hold a URL.
    let Ok(response) = served else {
        return Ok(proxy_response(StatusCode::BAD_GATEWAY, "the service sent no response"));
    };
    match fault.kind {
        Kind::Pass | Kind::Delay(_) | Kind::Refuse(_) => Ok(response),
        Kind::StallFor(time) => {
            sleep(time).await;
            Ok(response)
        }
        Kind::Cut => cut(response).await.ok_or(HangUp::After(Bytes::new())),
        Kind::Status(status, hint) => {
            discard(response.into_body());
            let mut response = proxy_response(status, "this response is injected");
            if let Some(hint) = hint {
                response.headers_mut().insert(header::RETRY_AFTER, retry_after(hint));
            }
            Ok(response)
        }
        Kind::Stall | Kind::Drop | Kind::Reset => {
            discard(response.into_body());
            match fault.kind {
                Kind::Stall => pending().await,
                Kind::Reset => Err(HangUp::Reset),
                _ => Err(HangUp::After(Bytes::new())),
            }
        }
    }
}

async fn deliver(request: Request<Bytes>, shared: &Shared) -> Result<Response<Body>, BoxError> {
    shared.deliveries.fetch_add(1, SeqCst);
    let mut response = (shared.service)(request).await?;
    *response.version_mut() = Version::HTTP_11;
    remove_hop_by_hop(response.headers_mut());
    Ok(response)
}

fn discard(mut body: Body) {
    tokio::spawn(timeout(DRAIN_TIME, async move { while let Some(Ok(_)) = body.frame().await {} }));
}

/// Returns the response with its body cut in the middle of the first chunk, or `None` if it has no
/// body.
async fn cut(response: Response<Body>) -> Option<Response<Body>> {
    let (mut head, mut body) = response.into_parts();
    if let Some(length) = hyper::body::Body::size_hint(&body).exact() {
        head.headers.entry(header::CONTENT_LENGTH).or_insert(length.into());
    }
    let first = loop {
        let piece = body.frame().await?.ok()?.into_data().ok()?;
        if !piece.is_empty() {
            break piece;
        }
    };
    discard(body);
    let (mut sender, body) = Channel::<Bytes, BoxError>::new(1);
    tokio::spawn(async move {
        let _ = sender.send_data(first.slice(..first.len() / 2)).await;
        sleep(FLUSH_TIME).await;
        sender.abort("the fault cuts the body here".into());
    });
    Some(Response::from_parts(head, body.boxed_unsync()))
}

fn retry_after(hint: Hint) -> HeaderValue {
    let seconds = |time: Duration| time.as_secs().saturating_add((time.subsec_nanos() > 0).into());
    match hint {
        Hint::Seconds(wait) => seconds(wait).into(),
        Hint::Date(wait) => {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
            let date = Duration::from_secs(seconds(now.saturating_add(wait)).min(LAST_DATE));
            httpdate::fmt_http_date(UNIX_EPOCH + date).try_into().expect("a date is plain text")
        }
    }
}

fn proxy_response(status: StatusCode, text: &str) -> Response<Body> {
    let has_body = !matches!(status.as_u16(), 204 | 205 | 304);
    let text = if has_body { format!("stormless faults: {text}\n") } else { String::new() };
    let mut response = Response::new(Full::from(text).map_err(Into::into).boxed_unsync());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
