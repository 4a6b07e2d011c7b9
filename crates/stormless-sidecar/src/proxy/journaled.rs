//! The proxy's writes when it has a journal, and the routes at which their results are read.

use std::sync::Arc;

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use stormless::{Engine, Outcome};
use stormless_core::{http::wire, routing::ResolvedUpstream};
use stormless_journal::{
    __private::{self, Called, Lane, RESULTS_PATH, Refusal},
    Body, Journal,
};

use crate::Problem;

/// A journal, as one port uses it.
pub(super) struct Journaled {
    pub journal: Journal,
    /// It is told how the port's reads end, so that its backlog yields to them.
    pub lane: Arc<Lane>,
}

impl Journaled {
    pub(super) fn new(journal: &Journal, upstream: &ResolvedUpstream) -> Self {
        Self { journal: journal.clone(), lane: __private::lane(journal, upstream) }
    }

    pub(super) async fn call(
        &self,
        engine: &Engine,
        home: Option<usize>,
        request: Request<Body>,
    ) -> Called {
        let options = __private::Options { home, must_accept: false };
        __private::call(&self.journal, engine.clone(), request, options).await
    }
}

pub(super) fn no_journal() -> Problem {
    Problem::bad_request(StatusCode::NOT_FOUND, "there is no journal")
}

/// Answers a request for `rest`, which follows [`RESULTS_PATH`].
pub(super) async fn result(
    journal: &Journal,
    method: &Method,
    rest: &str,
) -> Result<Response<Body>, Problem> {
    if !matches!(*method, Method::GET | Method::HEAD) {
        return Err(Problem::bad_request(
            StatusCode::METHOD_NOT_ALLOWED,
            format!("{RESULTS_PATH} takes only GET and HEAD"),
        ));
    }
    let missing =
        || Problem::new(StatusCode::NOT_FOUND, "no-entry", "The journal has no such entry");
    let unreadable = |_| {
        Problem::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "journal-unreadable",
            "The journal cannot be read",
        )
    };
    let (id, wants_answer) = rest.strip_suffix("/answer").map_or((rest, false), |id| (id, true));
    let id = id.parse().map_err(|_| missing())?;
    let status = journal.status(id).await.map_err(unreadable)?.ok_or_else(missing)?;
    if !wants_answer {
        return Ok(status.to_response().map(Body::from));
    }
    let mut answer = journal.answer(id).await.map_err(unreadable)?.ok_or_else(|| {
        Problem::new(StatusCode::CONFLICT, "no-answer", "The entry has no answer")
            .with("state", status.state.as_str())
    })?;
    Called::mark(Some(id), &mut answer);
    answer.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    Ok(answer)
}

/// The response to a write for which the journal has none. `attempt_id` is the caller's.
pub(super) fn refused(
    refusal: Refusal,
    outcome: Outcome,
    id: Option<String>,
    attempt_id: Option<HeaderValue>,
) -> Response<Body> {
    let (status, code, title) = refusal.parts();
    let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    let mut problem = Problem::new(status, code, title).with("journal_id", id);
    if outcome != Outcome::Answered {
        problem = problem.with("outcome", outcome.as_str());
    }
    let mut response = problem.into_response().map(Body::from);
    let headers = response.headers_mut();
    if outcome != Outcome::Answered {
        headers.insert(wire::OUTCOME, HeaderValue::from_static(outcome.as_str()));
        headers.insert(wire::STOP, HeaderValue::from_static("journal"));
    }
    if outcome == Outcome::Failed {
        headers.extend(attempt_id.map(|id| (wire::NOT_APPLIED, id)));
    }
    if outcome == Outcome::Failed && status == StatusCode::SERVICE_UNAVAILABLE {
        headers.insert(header::RETRY_AFTER, 1.into());
    } else {
        headers.insert(wire::SHOULD_RETRY, HeaderValue::from_static("false"));
    }
    response
}
