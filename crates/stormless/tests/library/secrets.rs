//! Nothing secret reaches an event, a `Display`, a `Debug` or an error's sources. Every secret here
//! holds `hunter2`.

use std::{error::Error, io};

use stormless::{Config, Engine, Overrides, Safety, Upstream};

use crate::{
    log,
    mock::{Mock, reply, request},
};

/// All that could be printed of `error`.
pub fn printed(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| (*error).source())
        .map(|error| format!("{error} {error:#} {error:?} {error:#?}"))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn the_tower_adapter_gives_no_secret_away() {
    let config =
        Config::new().upstream(Upstream::new("orders", "http://ann:hunter2@orders.example"));
    let engine = Engine::new(config.clone()).unwrap();
    let mock = Mock::new(&engine, |n, _| async move {
        if n == 3 {
            reply(503, &[("set-cookie", "hunter2")])
        } else {
            Err(io::Error::other("for url (/?hunter2)").into())
        }
    });
    let overrides = Overrides::new().safety(Safety::Key).key("hunter2".parse().unwrap());
    let request = request("POST")
        .uri("http://ann:hunter2@orders.example/?token=hunter2")
        .header("authorization", "hunter2");
    let error = mock.call(request.extension(overrides.clone())).await.unwrap_err();

    let all = format!(
        "{} {} {config:?} {engine:?} {overrides:?} {:?}",
        log::text(),
        printed(&error),
        mock.retry
    );
    assert!(all.contains("attempt 4 failed") && !all.contains("hunter2"), "{all}");
    assert_eq!(error.key().unwrap().expose(), "hunter2");
    assert_eq!(error.into_response().unwrap().status(), 503);
}

#[tokio::test(start_paused = true)]
async fn the_correlation_id_is_the_callers_unless_it_is_unfit_for_a_log() {
    let mock = Mock::new(&Engine::default(), |_, _| async { reply(200, &[]) });
    let long = "x".repeat(129);
    for (name, value, is_used) in [
        ("x-request-id", "r-17", true),
        ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01", true),
        ("x-request-id", "a b=c", false),
        ("x-request-id", &long, false),
    ] {
        assert_eq!(
            mock.report(request("GET").header(name, value)).await.correlation_id() == Some(value),
            is_used
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_can_be_found_in_an_error_whose_type_is_lost() {
    let mock = Mock::new(&Engine::default(), |_, _| async {
        Err(io::Error::other("for url (/?hunter2)").into())
    });
    let boxed: tower::BoxError = mock.call(request("POST")).await.unwrap_err().into();
    assert_eq!(
        stormless::Report::in_error(&*boxed).map(stormless::Report::outcome),
        Some(stormless::Outcome::Unknown)
    );
    assert!(
        !printed(&*boxed).contains("hunter2")
            && stormless::Report::in_error(&std::fmt::Error).is_none()
    );
}
