//! Every public future can be spawned. Most of what these tests show is that they compile.

use std::{sync::Arc, time::SystemTime};

use http_body_util::BodyExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use stormless::{
    Attempt, CheckAnswer, Engine, Fault, Outcome, ResponseExt, Safety, Signal, UnknownWrite,
    hyper::HyperClient,
};
use stormless_faults::{Server, Step};
use tower::{BoxError, Layer, ServiceExt};

use crate::mock::ms;

struct Sdk;

impl Sdk {
    async fn charge<'a>(&self, card: &'a str, _key: Option<&str>) -> Result<&'a str, BoxError> {
        tokio::task::yield_now().await;
        Ok(card)
    }
}

#[tokio::test]
async fn an_operation_can_be_spawned_whatever_its_closures_borrow() {
    let (engine, sdk) = (Engine::default(), Arc::new(Sdk));
    let outcomes = tokio::spawn(async move {
        let (card, sdk) = (String::from("visa"), &*sdk);
        let card = card.as_str();
        let plain =
            engine
                .operation("payments", Safety::Key)
                .run(
                    |attempt| async move {
                        sdk.charge(card, attempt.key().map(|key| key.expose())).await
                    },
                    |result, _| {
                        if result.is_ok() { Signal::success() } else { Signal::rejection() }
                    },
                )
                .await;
        let annotated = engine
            .operation("payments", Safety::Never)
            .run(|_: Attempt<'_>| async { Ok::<_, &str>(1) }, |_, _| Signal::success())
            .await;
        let checked = engine
            .operation("payments", Safety::StatusCheck)
            .status_check(ms(1), |attempt| async move {
                let found = sdk.charge(card, attempt.key().map(|key| key.expose())).await;
                found.map_or(CheckAnswer::Nothing, CheckAnswer::Applied)
            })
            .run(|_| sdk.charge(card, None), |_, _| Signal::from_fault(Fault::Timeout))
            .await;
        let outcome = |report: &stormless::Report| report.outcome();
        [plain.unwrap().report(), annotated.unwrap().report(), checked.unwrap().report()]
            .map(outcome)
    });
    assert_eq!(outcomes.await.unwrap(), [Outcome::Answered, Outcome::Answered, Outcome::Applied]);
}

#[tokio::test]
async fn calls_and_look_ups_over_http_can_be_spawned() {
    let server = Server::start([Step::status(201).body("new")]).unwrap();
    let (url, engine) = (server.url("/orders"), Engine::default());
    let outcomes = tokio::spawn(async move {
        let write = || UnknownWrite::new(SystemTime::now());
        let request = || http::Request::post(&url).body(String::new()).unwrap();
        let hyper = HyperClient::new(Client::builder(TokioExecutor::new()).build_http());
        let tower = engine.layer().layer(hyper);
        let response = tower.clone().oneshot(request()).await.unwrap();
        let first = response.outcome().unwrap();
        response.into_body().collect().await.unwrap();
        let reqwest = engine.reqwest(reqwest::Client::builder().no_proxy()).unwrap().build();
        [
            first,
            reqwest.post(&url).send().await.unwrap().outcome().unwrap(),
            tower.reconcile(request(), write()).await.outcome(),
            stormless::reqwest::reconcile(reqwest.post(&url), write()).await.unwrap().outcome(),
        ]
    });
    use Outcome::{Answered, Unknown};
    assert_eq!(outcomes.await.unwrap(), [Answered, Answered, Unknown, Unknown]);
}
