//! Handles one request at the server, as its step says.

use std::{future::pending, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Channel, Full, channel::Sender};
use hyper::{body::Incoming, upgrade::OnUpgrade};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpStream, sync::mpsc::UnboundedSender, time::sleep};

use super::{
    state::Shared,
    step::{Action, End, Payload},
};
use crate::{
    BoxError, Received,
    body::{Body, FLUSH_TIME},
    hang_up::HangUp,
    lock,
};

const UNREAD_TIME: Duration = Duration::from_millis(500);

pub(super) async fn respond(
    mut request: Request<Incoming>,
    connection: usize,
    shared: Arc<Shared>,
    hang_up: UnboundedSender<HangUp>,
) -> Result<Response<Body>, BoxError> {
    let upgraded = hyper::upgrade::on(&mut request);
    let (head, body) = request.into_parts();
    let protocol = head.headers.get(header::UPGRADE).cloned();
    let received = Received::new(head, connection);
    let step = lock(&shared.script)(&received);
    let entry = {
        let mut log = lock(&shared.log);
        log.push(received);
        log.len() - 1
    };

    let mut response = Response::new(Body::default());
    *response.headers_mut() = step.headers;
    if matches!(step.action, Action::Echo) {
        *response.body_mut() = body.map_err(Into::into).boxed_unsync();
    } else if step.before_body {
        tokio::spawn(async move {
            sleep(UNREAD_TIME).await;
            record(body, entry, &shared).await
        });
    } else {
        record(body, entry, &shared).await?;
    }
    pause(step.delay).await;

    match step.action {
        Action::Echo => {}
        Action::Stall => pending().await,
        Action::RefuseStream => return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into()),
        Action::HangUp(how) => {
            hang_up.send(how)?;
            pending().await
        }
        Action::Respond(status) => {
            *response.status_mut() = status;
            *response.body_mut() = payload(step.body, response.headers_mut());
        }
        Action::Upgrade => {
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            response.headers_mut().insert(header::CONNECTION, header::UPGRADE.into());
            response.headers_mut().extend(protocol.map(|protocol| (header::UPGRADE, protocol)));
            tokio::spawn(echo_bytes(upgraded));
        }
        Action::Tunnel(to) => {
            let mut far = TcpStream::connect(to).await?;
            tokio::spawn(async move {
                let mut near = TokioIo::new(upgraded.await?);
                Ok::<_, BoxError>(tokio::io::copy_bidirectional(&mut near, &mut far).await?)
            });
        }
    }
    Ok(response)
}

async fn record(mut body: Incoming, entry: usize, shared: &Shared) -> Result<(), hyper::Error> {
    while let Some(frame) = body.frame().await.transpose()? {
        let received = &mut lock(&shared.log)[entry];
        match frame.into_data() {
            Ok(data) => received.body.extend_from_slice(&data),
            Err(frame) => received.trailers = frame.into_trailers().unwrap_or_default(),
        }
    }
    lock(&shared.log)[entry].is_complete = true;
    Ok(())
}

/// Sleeps unless `time` is zero, since even a sleep of zero waits for the timer's next tick.
async fn pause(time: Duration) {
    if !time.is_zero() {
        sleep(time).await;
    }
}

async fn echo_bytes(upgraded: OnUpgrade) -> Result<u64, BoxError> {
    let (mut from, mut to) = tokio::io::split(TokioIo::new(upgraded.await?));
    Ok(tokio::io::copy(&mut from, &mut to).await?)
}

fn payload(payload: Payload, headers: &mut HeaderMap) -> Body {
    if payload.is_sized {
        let whole = Bytes::from(payload.chunks.concat());
        if payload.end == End::Clean {
            return Full::new(whole).map_err(Into::into).boxed_unsync();
        }
        headers.entry(header::CONTENT_LENGTH).or_insert((whole.len() + 1).into());
    }
    let (sender, body) = Channel::new(1);
    tokio::spawn(stream(payload, sender));
    body.boxed_unsync()
}

async fn stream(payload: Payload, mut sender: Sender<Bytes, BoxError>) -> Result<(), BoxError> {
    let count = if payload.end == End::Repeat { usize::MAX } else { payload.chunks.len() };
    for (index, chunk) in payload.chunks.iter().cycle().take(count).enumerate() {
        if index > 0 {
            pause(payload.gap).await;
        }
        sender.send_data(chunk.clone()).await?;
    }
    match payload.end {
        End::Stall => pending().await,
        End::Cut => {
            sleep(FLUSH_TIME).await;
            sender.abort("the script cuts the body here".into());
        }
        End::Clean | End::Repeat if payload.trailers.is_empty() => {}
        End::Clean | End::Repeat => sender.send_trailers(payload.trailers).await?,
    }
    Ok(())
}
