//! WebSocket upgrades.

use http::{HeaderMap, HeaderValue, Request, Response, Version, header};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use stormless_core::http::wire;

use crate::{BoxError, server::ConnectionPermit};

/// The caller's side of a tunnel that the upstream has yet to agree to.
#[derive(Debug)]
pub struct Tunnel {
    caller: OnUpgrade,
    permit: Option<ConnectionPermit>,
}

impl Tunnel {
    /// Other upgrades, `h2c` above all, are declined: requests sent through one would pass by
    /// the engine and by the upstream's base path.
    pub(super) fn asked_for<B>(request: &mut Request<B>) -> Option<Self> {
        let headers = request.headers();
        let is_asked = request.version() == Version::HTTP_11
            && wire::has_member(headers, &header::UPGRADE, "websocket")
            && wire::is_hop_by_hop(headers, &header::UPGRADE);
        is_asked.then(|| Self {
            caller: hyper::upgrade::on(&mut *request),
            permit: request.extensions_mut().remove(),
        })
    }

    /// Joins the two connections, once `response` has reached the caller.
    pub(super) fn open<B>(self, response: &mut Response<B>) {
        announce(response.headers_mut());
        let upstream = hyper::upgrade::on(response);
        tokio::spawn(async move {
            let Self { caller, permit: _seat } = self;
            let (caller, upstream) = tokio::try_join!(caller, upstream)?;
            // Either side sees a failure as its socket closing.
            tokio::io::copy_bidirectional(&mut TokioIo::new(caller), &mut TokioIo::new(upstream))
                .await?;
            Ok::<_, BoxError>(())
        });
    }
}

/// Asks for, or grants, the upgrade on the next hop.
pub(super) fn announce(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, header::UPGRADE.into());
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}
