//! Each adapter, as a caller uses it.

use std::{path::PathBuf, process::Stdio, time::SystemTime};

use http::Response;
use http_body_util::BodyExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use reqwest_middleware::ClientWithMiddleware;
use stormless::{
    Engine, Fault, Outcome, Overrides, RequestBody, ResponseExt, Signal, UnknownWrite,
    hyper::HyperClient, reqwest::ErrorExt, tower::Retry,
};
use tokio::{io::AsyncWriteExt, process::Command};
use tower::{Layer, ServiceExt};

use crate::{
    arms::{Adapter, Arm, BINARY, Wire},
    writes::{Body, Payload, Write},
};

/// What a caller was told.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub outcome: Outcome,
    pub status: Option<u16>,
    /// None if there is none, or if it broke off where the caller could see that.
    pub body: Option<String>,
    /// The adapter's own account of the call.
    #[allow(dead_code, reason = "it is printed with a history")]
    pub account: String,
}

impl Verdict {
    fn without_response(outcome: Outcome, account: impl ToString) -> Self {
        Self { outcome, status: None, body: None, account: account.to_string() }
    }

    async fn of(
        outcome: Outcome,
        response: Response<impl http_body::Body>,
        account: String,
    ) -> Self {
        let status = Some(response.status().as_u16());
        let body = response.into_body().collect().await.ok();
        let body = body.map(|body| String::from_utf8_lossy(&body.to_bytes()).into_owned());
        Self { outcome, status, body, account }
    }
}

fn outcome_named(name: &str) -> Outcome {
    let all = [Outcome::Answered, Outcome::Applied, Outcome::Failed, Outcome::Unknown];
    all.into_iter().find(|outcome| outcome.as_str() == name).expect(name)
}

pub struct Callers {
    adapter: Adapter,
    /// The folder with `stormless.toml`.
    folder: PathBuf,
    /// The upstream's URL, and the proxy's.
    urls: (String, String),
    engine: Engine,
    tower: Retry<HyperClient<HttpsConnector<HttpConnector>>>,
    reqwest: ClientWithMiddleware,
    bare: Client<HttpConnector, Body>,
}

impl Callers {
    pub fn new(
        arm: &Arm,
        folder: PathBuf,
        urls: (String, String),
        tls: rustls::ClientConfig,
    ) -> Self {
        let engine = Engine::new(stormless::read_config(folder.join("stormless.toml")).unwrap());
        let (engine, is_http2) = (engine.unwrap(), arm.wire != Wire::Http1);
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let https = HttpsConnectorBuilder::new().with_tls_config(tls.clone()).https_or_http();
        let https = https.enable_http2().wrap_connector(tcp.clone());
        let hyper: Client<_, RequestBody> =
            Client::builder(TokioExecutor::new()).http2_only(is_http2).build(https);

        let mut tls = tls;
        tls.alpn_protocols = vec![b"h2".to_vec()];
        let builder = reqwest::Client::builder().no_proxy().tls_backend_preconfigured(tls);
        let builder = if is_http2 { builder.http2_prior_knowledge() } else { builder };
        let reqwest = if arm.adapter == Adapter::UsersReqwest {
            reqwest_middleware::ClientBuilder::new(builder.build().unwrap())
                .with(engine.middleware())
        } else {
            engine.reqwest(builder).unwrap()
        };
        Self {
            adapter: arm.adapter,
            folder,
            urls,
            tower: engine.layer().layer(HyperClient::new(hyper)),
            reqwest: reqwest.build(),
            bare: Client::builder(TokioExecutor::new()).build(tcp),
            engine,
        }
    }

    /// Makes `write` at `path`.
    pub async fn call(&self, write: &Write, path: &str) -> Verdict {
        let url = format!("{}{path}", self.urls.0);
        match self.adapter {
            Adapter::Proxy => self.through_proxy(write, path).await,
            Adapter::Send => self.through_send(write, &url).await,
            Adapter::Hyper => self.through_tower(write, &url).await,
            Adapter::Reqwest | Adapter::UsersReqwest => self.through_reqwest(write, &url).await,
            Adapter::Closure => self.through_closure(write, path, &url).await,
        }
    }

    /// Asks what became of `write`, and cancels it if it has not arrived.
    pub async fn reconcile(&self, write: &Write, path: &str, first_sent: SystemTime) -> Verdict {
        let url = format!("{}{path}", self.urls.0);
        if self.adapter == Adapter::Send {
            let time = stormless_core::http::date::format(first_sent);
            let mut command = self.command("reconcile", write, &url);
            let ran = command.args(["--cancel", "--first-sent", &time]).output().await.unwrap();
            let outcome = match ran.status.code() {
                Some(0) => Outcome::Applied,
                Some(1) => Outcome::Failed,
                _ => Outcome::Unknown,
            };
            return Verdict::without_response(outcome, String::from_utf8_lossy(&ran.stderr));
        }
        let unknown = UnknownWrite::new(first_sent).cancel(true);
        let report = self.tower.reconcile(write.request(&url, String::new()), unknown).await;
        Verdict::without_response(report.outcome(), report)
    }

    async fn through_proxy(&self, write: &Write, path: &str) -> Verdict {
        let request = write.request(&format!("{}{path}", self.urls.1), write.body());
        let response = match self.bare.request(request).await {
            Ok(response) => response,
            Err(error) => {
                // Otherwise every write would be used up while a killed proxy starts again.
                tokio::time::sleep(crate::ms(200)).await;
                return Verdict::without_response(Outcome::Unknown, format!("no proxy: {error}"));
            }
        };
        let header = |name| response.headers().get(name).map(|value| value.to_str().unwrap());
        let outcome = header("stormless-outcome").map_or(Outcome::Answered, outcome_named);
        let account = format!("{:?} x{:?}", header("stormless-stop"), header("stormless-attempts"));
        Verdict::of(outcome, response, account).await
    }

    fn command(&self, name: &str, write: &Write, url: &str) -> Command {
        let mut command = Command::new(BINARY);
        command.args([name, "-X", "POST", url]).current_dir(&self.folder).env_clear();
        for (name, value) in write.headers() {
            command.args(["-H", &format!("{name}: {value}")]);
        }
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        command
    }

    async fn through_send(&self, write: &Write, url: &str) -> Verdict {
        let report = self.folder.join(format!("{}.json", write.id));
        let mut command = self.command("send", write, url);
        command.args(["-d", "@-", "--report"]).arg(&report).stdin(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (mut input, bytes) = (child.stdin.take().unwrap(), write.bytes());
        tokio::spawn(async move { input.write_all(&bytes).await });
        let ran = child.wait_with_output().await.unwrap();
        let account = String::from_utf8_lossy(&ran.stderr).into_owned();
        let text = std::fs::read(&report).expect(&account);
        std::fs::remove_file(report).unwrap();
        let report: serde_json::Value = serde_json::from_slice(&text).unwrap();
        Verdict {
            outcome: outcome_named(report["outcome"].as_str().unwrap()),
            status: report["status"].as_u64().map(|status| status as u16),
            body: String::from_utf8(ran.stdout).ok().filter(|_| report["complete"] == true),
            account,
        }
    }

    async fn through_tower(&self, write: &Write, url: &str) -> Verdict {
        match self.tower.clone().oneshot(write.request(url, write.body())).await {
            Ok(response) => {
                let report = response.report().unwrap().clone();
                Verdict::of(report.outcome(), response, report.to_string()).await
            }
            Err(error) => Verdict::without_response(error.outcome(), error),
        }
    }

    async fn through_reqwest(&self, write: &Write, url: &str) -> Verdict {
        let mut request = self.reqwest.post(url);
        for (name, value) in write.headers() {
            request = request.header(name, value);
        }
        let request = match write.payload {
            Payload::Empty => request,
            Payload::Streamed => request.body(reqwest::Body::wrap(write.body())),
            Payload::Small | Payload::Large => request.body(write.bytes()),
        };
        match request.send().await {
            Ok(response) => {
                let report = response.report().unwrap().clone();
                Verdict::of(report.outcome(), Response::from(response), report.to_string()).await
            }
            Err(error) => {
                let error = error.into_stormless().unwrap();
                Verdict::without_response(error.outcome(), error)
            }
        }
    }

    async fn through_closure(&self, write: &Write, path: &str, url: &str) -> Verdict {
        let mut operation = self.engine.operation_for("orders", &http::Method::POST, path).unwrap();
        if let (Some(_), Ok(key)) = (write.key_header(), write.key.parse()) {
            operation = operation.overrides(Overrides::new().key(key));
        }
        let ended = operation.run(
            |_| self.bare.request(write.request(url, write.body())),
            |result, attempt| match result {
                Ok(response) => attempt.read_head(response.status(), response.headers()),
                Err(error) if error.is_connect() => {
                    Signal::from_fault(Fault::Connect).not_applied()
                }
                Err(_) => Signal::from_fault(Fault::ConnectionLost),
            },
        );
        match ended.await.map(stormless::Reported::into_parts) {
            Ok((report, response)) => {
                Verdict::of(report.outcome(), response, report.to_string()).await
            }
            Err(error) => Verdict::without_response(error.outcome(), error),
        }
    }
}
