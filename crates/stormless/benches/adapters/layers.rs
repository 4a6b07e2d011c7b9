//! The tower layer, beside tower's own retry, budget and timeout.

use std::{
    future::{Ready, ready},
    pin::Pin,
    sync::{Arc, atomic::AtomicU32},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{Empty, Full};
use tower::{
    BoxError, Layer, Service, ServiceBuilder, ServiceExt,
    retry::{
        Policy,
        budget::{Budget, TpsBudget},
    },
    service_fn,
};

use crate::{Arm, HEADERS, URL, engine, finish};

type Sent = Request<Full<Bytes>>;
type Answer = Response<Empty<Bytes>>;

#[derive(Clone)]
struct Budgeted(Arc<TpsBudget>);

impl Policy<Sent, Answer, BoxError> for Budgeted {
    type Future = Ready<()>;

    fn retry(&mut self, _: &mut Sent, result: &mut Result<Answer, BoxError>) -> Option<Ready<()>> {
        if result.as_ref().is_ok_and(|answer| !answer.status().is_server_error()) {
            self.0.deposit();
            return None;
        }
        self.0.withdraw().then(|| ready(()))
    }

    fn clone_request(&mut self, request: &Sent) -> Option<Sent> {
        Some(request.clone())
    }
}

fn answer<B>(request: Request<B>) -> Ready<Result<Answer, BoxError>> {
    drop(std::hint::black_box(request));
    ready(Ok(Response::new(Empty::new())))
}

/// The least that a layer with our interface can do. It keeps a copy of the request, times the call, gives
/// the client a shared value and the caller another, and returns a boxed future.
fn bare_interface(request: Sent) -> Pin<Box<dyn Future<Output = Result<Answer, BoxError>>>> {
    Box::pin(async move {
        let (started, probe) = (Instant::now(), Arc::new(AtomicU32::new(0)));
        let mut copy = request.clone();
        copy.extensions_mut().insert(probe.clone());
        let mut response = answer(copy).await?;
        response.extensions_mut().insert(started.elapsed());
        Ok(response)
    })
}

fn arm(name: &'static str, mut client: impl Service<Sent> + 'static) -> Arm {
    let uri = Uri::from_static(URL);
    let call = move || {
        let request = HEADERS.iter().fold(Request::get(uri.clone()), |request, (name, value)| {
            request.header(*name, *value)
        });
        finish(async { client.ready().await?.call(request.body(Full::default()).unwrap()).await });
    };
    (name, Box::new(call))
}

pub fn arms() -> Vec<Arm> {
    let peer =
        ServiceBuilder::new().timeout(Duration::from_secs(30)).retry(Budgeted(Arc::default()));
    vec![
        arm("the client alone", service_fn(answer)),
        arm("tower's retry, budget and timeout", peer.service_fn(answer)),
        arm("our interface, with no logic", service_fn(bare_interface)),
        arm(
            "stormless, without its own headers",
            engine(1, false).layer().layer(service_fn(answer)),
        ),
        arm("stormless, defaults", engine(1, true).layer().layer(service_fn(answer))),
    ]
}
