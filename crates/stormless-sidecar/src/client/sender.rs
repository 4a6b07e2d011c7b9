//! Finds a connection for a request, sends it once, and counts that send in its probe.

use std::{
    future::poll_fn,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, header};
use http_body::Body;
use http_body_util::{BodyExt, Either, Full};
use hyper::{client::conn::http1, ext::ReasonPhrase};
use hyper_util::rt::TokioIo;
use stormless_core::{
    __private::ProbeInternals,
    Fault, Probe, TransportError,
    config::{network::Protocol, url::BaseUrl},
    http::wire,
};

use super::{
    body::{ClientBody, DirectBody, Source},
    connect::{Connected, Connector},
    direct::{DirectConnection, WholeRequest, codec},
    failure::Failure,
    faults, http2, multiplex,
    pool::{BoxedBody, Http1Connection, Pool},
    streamed_body::{HeldConnection, StreamedBody},
    tasks::Tasks,
    version,
};

/// A write takes an HTTP/1.1 connection only if it has been idle for less than this. A server that
/// closes an idle connection just as a write goes out leaves the write in doubt, and common
/// servers wait for two seconds or more.
pub(super) const WRITE_MAX_IDLE: Duration = Duration::from_secs(1);
pub(super) const MAX_IDLE: Duration = Duration::from_secs(30);

/// A request extension: over HTTP/1.1, the request gets a new connection, which ends with it.
#[derive(Clone, Copy, Debug)]
pub struct OwnConnection;

pub(super) struct Sender {
    pub url: BaseUrl,
    host: HeaderValue,
    protocol: Protocol,
    connector: Connector,
    pub pool: Arc<Pool>,
    pub tasks: Tasks,
    /// Where HTTP/2 is expected, one call connects and the others wait to share its connection.
    expects_http2: AtomicBool,
    connecting: tokio::sync::Mutex<()>,
}

enum Connection {
    Http1(Http1Connection),
    Http2(multiplex::Stream),
}

/// What a call gets when the pool has nothing for it.
enum Opened {
    Http1(Connected),
    /// `is_new` is false if another call has opened the connection meanwhile.
    Http2 {
        stream: multiplex::Stream,
        is_new: bool,
    },
}

impl Sender {
    pub(super) fn new(
        url: BaseUrl,
        host: HeaderValue,
        protocol: Protocol,
        connector: Connector,
        pool: Arc<Pool>,
    ) -> Self {
        let expects_http2 = AtomicBool::new(protocol == Protocol::Http2);
        let (tasks, connecting) = Default::default();
        Self { url, host, protocol, connector, pool, tasks, expects_http2, connecting }
    }

    /// Sends a request over a direct connection, or else as [`send_streamed`](Self::send_streamed) does.
    pub(super) async fn send_whole(
        &self,
        request: WholeRequest<'_>,
        probe: &Probe,
    ) -> Result<Response<ClientBody>, TransportError> {
        let stated = if self.expects_http2.load(Relaxed) { None } else { request.stated() };
        // The rare paths are boxed, so that the usual one does not carry their futures' bulk.
        let Some(stated) = stated else {
            return Box::pin(self.send_streamed(to_owned(&request), probe)).await;
        };
        probe.hold();
        let limit = max_idle(probe, request.wants_own_connection);
        let mut connection = match limit.and_then(|limit| self.pool.take_direct(limit)) {
            Some(connection) => connection,
            // An idle connection of either kind is used before a new one is opened. Some servers
            // serve one connection at a time, and would never accept the new one.
            None if let Some(idle) = limit.and_then(|limit| self.pool.take(limit)) => {
                let first = Some((Connection::Http1(idle), false));
                return Box::pin(self.send_on(first, to_owned(&request), probe)).await;
            }
            None => match Box::pin(self.open(false)).await? {
                Opened::Http1(Connected { io, refusal, .. }) => DirectConnection::new(io, refusal),
                Opened::Http2 { stream, is_new } => {
                    let first = Some((Connection::Http2(stream), is_new));
                    return Box::pin(self.send_on(first, to_owned(&request), probe)).await;
                }
            },
        };
        // The send is counted before the first byte can leave.
        probe.release()?;
        match connection.exchange(&request, stated, &self.host).await {
            Ok(head) => self.direct_response(head, connection, &request, probe),
            Err(error) => match connection.refusal.as_ref().and_then(|refusal| refusal.get()) {
                // A server that refuses our certificate has read no request.
                Some(refusal) => {
                    probe.take_back();
                    Err(refusal.clone())
                }
                None => Err(error),
            },
        }
    }

    fn direct_response(
        &self,
        head: codec::Head,
        mut connection: Box<DirectConnection>,
        request: &WholeRequest<'_>,
        probe: &Probe,
    ) -> Result<Response<ClientBody>, TransportError> {
        let codec::Head { mut response, reason, body, is_reusable } = head;
        if body.remaining().is_none() {
            check_codings(response.status(), response.headers(), probe)?;
        }
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Err(unasked_upgrade());
        }
        if let Some(Ok(reason)) = reason.map(ReasonPhrase::try_from) {
            response.extensions_mut().insert(reason);
        }
        let is_reusable = is_reusable && !request.wants_own_connection;
        let source = match connection.take_whole_body(&body) {
            Some(data) => {
                if is_reusable {
                    self.pool.put_direct(connection);
                }
                Source::Whole(data)
            }
            None => {
                let pool = is_reusable.then(|| self.pool.clone());
                Source::Direct(Box::new(DirectBody { connection, decoder: body, pool }))
            }
        };
        Ok(response.map(|()| ClientBody(source)))
    }

    /// Sends a request with any body, through hyper or h2.
    pub(super) async fn send_streamed(
        &self,
        request: Request<BoxedBody>,
        probe: &Probe,
    ) -> Result<Response<ClientBody>, TransportError> {
        probe.hold();
        self.send_on(None, request, probe).await
    }

    /// `first` is a connection to use, and whether this call opened it.
    async fn send_on(
        &self,
        mut first: Option<(Connection, bool)>,
        mut request: Request<BoxedBody>,
        probe: &Probe,
    ) -> Result<Response<ClientBody>, TransportError> {
        let is_upgrade = wire::has(request.headers(), &header::UPGRADE);
        let wants_own_connection = request.extensions().get::<OwnConnection>().is_some();
        let mut response = loop {
            let pooled = || Some((self.pooled(probe, is_upgrade, wants_own_connection)?, false));
            let (connection, is_new) = match first.take().or_else(pooled) {
                Some(found) => found,
                None => {
                    Box::pin(self.connect(is_upgrade, max_idle(probe, wants_own_connection)))
                        .await?
                }
            };
            let exchanged = match connection {
                Connection::Http1(connection) => {
                    version::to_http1(&mut request, &self.host);
                    if wants_own_connection && !is_upgrade {
                        request
                            .headers_mut()
                            .append(header::CONNECTION, HeaderValue::from_static("close"));
                    }
                    probe.release()?;
                    self.over_http1(connection, request, is_upgrade, probe).await
                }
                Connection::Http2(stream) => {
                    version::to_http2(&mut request, &self.url)?;
                    probe.release()?;
                    self.over_http2(stream, request).await
                }
            };
            match exchanged {
                Ok(response) => break response,
                Err(Failure::Unsent(_, returned)) if !is_new => {
                    probe.take_back();
                    request = *returned;
                }
                Err(Failure::Unsent(error, _) | Failure::Unprocessed(error)) => {
                    probe.take_back();
                    return Err(error);
                }
                Err(Failure::InDoubt(error)) => return Err(error),
            }
        };
        poll_fn(|cx| response.body_mut().poll_if_empty(cx)).await;
        Ok(response.map(|body| ClientBody(Source::Streamed(body))))
    }

    async fn over_http1(
        &self,
        mut connection: Http1Connection,
        request: Request<BoxedBody>,
        is_upgrade: bool,
        probe: &Probe,
    ) -> Result<Response<Box<StreamedBody>>, Failure> {
        // An upload of unknown length may be waiting for the response to end.
        let is_sized_upload = request.body().size_hint().exact().is_some_and(|size| size > 0);
        let response = connection.sender.try_send_request(request).await.map_err(|mut error| {
            // hyper hands a request back only if it never left its queue.
            let failure = match error.take_message() {
                Some(request) => Failure::Unsent(faults::of_http1(error.error()), request.into()),
                None => Failure::InDoubt(faults::of_http1(error.error())),
            };
            failure.or_refusal(connection.refusal.as_ref())
        })?;
        if !response.body().is_end_stream() {
            check_codings(response.status(), response.headers(), probe)
                .map_err(Failure::InDoubt)?;
        }
        let held = if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            let awaits_upload = is_sized_upload && response.status().is_success();
            Some(HeldConnection::Http1 { connection, pool: self.pool.clone(), awaits_upload })
        } else if is_upgrade {
            // The task has yet to hand the socket over to the tunnel.
            connection.detach();
            None
        } else {
            return Err(Failure::InDoubt(unasked_upgrade()));
        };
        Ok(response.map(|body| Box::new(StreamedBody::new(Either::Left(body), held))))
    }

    async fn over_http2(
        &self,
        mut stream: multiplex::Stream,
        request: Request<BoxedBody>,
    ) -> Result<Response<Box<StreamedBody>>, Failure> {
        match http2::exchange(&mut stream, request, &self.tasks).await {
            Ok(response) => {
                let held = Some(HeldConnection::Http2 { _stream: stream.answered() });
                Ok(response.map(|body| Box::new(StreamedBody::new(Either::Right(body), held))))
            }
            Err(failure) => Err(failure.or_refusal(stream.certificate_refusal())),
        }
    }

    fn pooled(
        &self,
        probe: &Probe,
        is_upgrade: bool,
        wants_own_connection: bool,
    ) -> Option<Connection> {
        if !is_upgrade
            && self.expects_http2.load(Relaxed)
            && let Some(shared) = self.pool.multiplex.take()
        {
            return Some(Connection::Http2(shared));
        }
        if self.protocol == Protocol::Http2 {
            return None;
        }
        self.pool.take(max_idle(probe, wants_own_connection)?).map(Connection::Http1)
    }

    /// A connection for hyper or h2, and whether this call opened it. A direct connection that has
    /// been idle for less than `max_idle` is handed to hyper for good.
    async fn connect(
        &self,
        is_upgrade: bool,
        max_idle: Option<Duration>,
    ) -> Result<(Connection, bool), TransportError> {
        let (Connected { io, refusal, .. }, is_new) = match max_idle
            .and_then(|limit| self.pool.take_direct(limit))
        {
            Some(idle) => (idle.into_connected(), false),
            None => match self.open(is_upgrade).await? {
                Opened::Http1(connected) => (connected, true),
                Opened::Http2 { stream, is_new } => return Ok((Connection::Http2(stream), is_new)),
            },
        };
        // These are the same settings as a direct connection has.
        let (sender, connection) = http1::Builder::new()
            .max_headers(codec::MAX_HEADERS)
            .allow_spaces_after_header_name_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(TokioIo::new(io))
            .await
            .map_err(|error| faults::of_http1(&error))?;
        let task = Some(self.tasks.spawn(connection.with_upgrades()));
        Ok((Connection::Http1(Http1Connection { sender, task, refusal }), is_new))
    }

    async fn open(&self, is_upgrade: bool) -> Result<Opened, TransportError> {
        let protocol = if is_upgrade { Protocol::Http1 } else { self.protocol };
        let mut _connecting = None;
        if !is_upgrade && self.expects_http2.load(Relaxed) {
            _connecting = Some(self.connecting.lock().await);
            if let Some(stream) = self.pool.multiplex.take() {
                return Ok(Opened::Http2 { stream, is_new: false });
            }
        }
        let connected = self.connector.connect(protocol).await?;
        let is_http2 = connected.is_http2;
        let opened = if is_http2 {
            let added = self.pool.multiplex.add(connected.io, connected.refusal, &self.tasks).await;
            Opened::Http2 { stream: added.map_err(|error| faults::of_http2(&error))?, is_new: true }
        } else {
            Opened::Http1(connected)
        };
        if !is_upgrade {
            self.expects_http2.store(is_http2, Relaxed);
        }
        Ok(opened)
    }
}

/// How long a pooled HTTP/1.1 connection may have been idle, unless the request needs a new one.
fn max_idle(probe: &Probe, wants_own_connection: bool) -> Option<Duration> {
    // What broke one pooled connection has often broken them all.
    if wants_own_connection || probe.follows_fault() {
        return None;
    }
    Some(if probe.is_write() { WRITE_MAX_IDLE } else { MAX_IDLE })
}

fn to_owned(whole: &WholeRequest<'_>) -> Request<BoxedBody> {
    let mut request =
        Request::new(Full::new(whole.body.clone()).map_err(Into::into).boxed_unsync());
    (*request.method_mut(), *request.uri_mut()) = (whole.method.clone(), whole.uri.clone());
    *request.headers_mut() = whole.headers.clone();
    if whole.wants_own_connection {
        request.extensions_mut().insert(OwnConnection);
    }
    request
}

/// Refuses a body in any transfer coding but `chunked`. None was asked for, and the header is not
/// passed on, so the caller would get bytes that nothing says how to read.
fn check_codings(
    status: StatusCode,
    headers: &HeaderMap,
    probe: &Probe,
) -> Result<(), TransportError> {
    let is_known = |coding: &[u8]| {
        coding.eq_ignore_ascii_case(b"chunked") || coding.eq_ignore_ascii_case(b"identity")
    };
    if wire::members(headers, &header::TRANSFER_ENCODING).all(is_known) {
        return Ok(());
    }
    if status.is_success() {
        probe.note_success();
    }
    let detail = "the response has a transfer coding other than chunked";
    Err(TransportError::new(Fault::Other).detail(detail).permanent())
}

fn unasked_upgrade() -> TransportError {
    TransportError::new(Fault::Other).detail("the server switched protocols unasked")
}
