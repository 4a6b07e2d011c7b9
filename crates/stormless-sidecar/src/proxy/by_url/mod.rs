//! One address for all upstreams. The URL on each request's line says where it goes.

mod describe;
mod headers;
mod table;

use std::{
    convert::Infallible,
    future::ready,
    sync::Arc,
    task::{Context, Poll},
};

use arc_swap::ArcSwap;
use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use stormless::Engine;
use stormless_core::{config::network::ListenAddress, http::grpc};
use stormless_journal::{__private::RESULTS_PATH, Journal};
use tower_service::Service;

use self::table::Table;
use super::{
    journaled::{no_journal, result},
    layout::ByUrl,
    service::{ProxyFuture, ProxyResponse, refusal, relay},
};
use crate::{
    Problem, StartError,
    journal::Listed,
    server::{AbsoluteForm, Limits, Port, Server},
};

/// The port or the socket, once it is open.
pub(super) struct ByUrlPort {
    limits: Limits,
    open: Option<(Server<ListenAddress>, ByUrlService)>,
}

#[derive(Clone)]
struct ByUrlService(Arc<ArcSwap<Table>>);

impl ByUrlPort {
    pub(super) fn new(limits: Limits) -> Self {
        Self { limits, open: None }
    }

    /// Serves the upstreams of `engine` from each connection's next request on. Returns their clients.
    pub(super) fn set(
        &mut self,
        engine: &Engine,
        by_url: ByUrl,
        journal: Option<&Journal>,
    ) -> Result<Vec<Listed>, StartError> {
        let mut networks = by_url.networks.iter().chain(&by_url.any_origin);
        let preserves_case = networks.any(|network| network.preserve_header_case);
        let (listen, is_owner_only) = (by_url.listen.clone(), by_url.any_origin.is_some());
        let table = Arc::new(Table::new(engine, by_url, journal)?);
        let clients = table.clients();
        if let Some((server, service)) = &self.open {
            service.0.store(table);
            server.preserve_case(preserves_case);
            return Ok(clients);
        }
        let port = Port::bind_either(&listen, is_owner_only)
            .map_err(|error| StartError::BindByUrl(listen, error))?;
        let (addr, service) = (port.addr(), ByUrlService(Arc::new(ArcSwap::new(table))));
        tracing::info!(listen = %addr, "forwarding {addr} to the upstream that each URL names");
        if matches!(addr, ListenAddress::Tcp(addr) if !addr.ip().is_loopback()) {
            tracing::warn!("{addr} is not loopback: whoever can reach it can call the upstreams");
        }
        let server = port.preserving_case(preserves_case).serve(service.clone(), self.limits);
        self.open = Some((server, service));
        Ok(clients)
    }

    /// Closes it, and waits for the last connection.
    pub(super) async fn drain(self) {
        if let Some((server, _)) = self.open {
            server.start_drain();
            server.drained().await;
        }
    }
}

impl Service<Request<Incoming>> for ByUrlService {
    type Response = ProxyResponse;
    type Error = Infallible;
    type Future = ProxyFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Incoming>) -> ProxyFuture {
        let grpc = grpc::Caller::of(request.method(), request.headers());
        let called = dispatch(&self.0.load(), request).unwrap_or_else(|problem| {
            let mut response = refusal(problem);
            if let Some(caller) = grpc {
                super::grpc::for_caller(caller, &mut response);
            }
            Box::pin(ready(Ok(response)))
        });
        Box::pin(async { called.await.map(headers::mark_own_error) })
    }
}

fn dispatch(table: &Table, mut request: Request<Incoming>) -> Result<ProxyFuture, Problem> {
    if request.method() == Method::CONNECT {
        return Err(Problem::bad_request(
            StatusCode::METHOD_NOT_ALLOWED,
            "a tunnel would hide its requests; put the https URL on the request line instead",
        ));
    }
    if let Some(rest) = request.uri().path().strip_prefix(RESULTS_PATH) {
        let journal = table.journal.clone().ok_or_else(no_journal)?;
        let (method, rest) = (request.method().clone(), rest.to_owned());
        return Ok(Box::pin(async move {
            Ok(result(&journal, &method, &rest).await.map_or_else(refusal, |it| relay(it, None)))
        }));
    }
    let destination = table.find(request.uri())?;
    // In HTTP/2 too, the scheme and the host are the upstream's own.
    request.extensions_mut().insert(AbsoluteForm { local: None });
    let is_question = headers::take_described_method(&mut request)?;
    let overrides = headers::take_overrides(&mut request, &destination)?;
    let forwarder = destination.forwarder;
    if is_question {
        return Ok(Box::pin(async move {
            Ok(describe::describe(&forwarder, request, overrides).await.unwrap_or_else(refusal))
        }));
    }
    Ok(forwarder.call(request, overrides))
}
