//! The flags of `stormless drill --server`.

use std::{ffi::OsString, time::Duration};

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, header};
use stormless_core::{
    config::{file::values::MethodName, network::Network, url::BaseUrl},
    time::FOREVER,
};
use stormless_lab::drill::server::{MAX_WRITES, Target, WRITES};
use stormless_sidecar::client::basic_auth;
use url::{Position, Url};

use crate::{
    args::NetworkArgs,
    exit::Usage,
    log,
    send::{apply_headers, read_whole},
};

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_BODY: u64 = 10 << 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Drilling a server's Idempotency-Key contract")]
pub struct ServerArgs {
    /// The endpoint to test. The drill sends real writes to it
    #[arg(long, value_name = "URL", requires = "data")]
    server: Option<String>,
    /// The write's body, or @FILE. {key} in it stands for the request's key
    #[arg(short, long, value_name = "BODY", requires = "server")]
    data: Option<OsString>,
    /// A valid body that means something else [default: the first, with one more field]
    #[arg(long, value_name = "BODY", requires = "server")]
    other_data: Option<OsString>,
    /// The write's method [default: POST]
    #[arg(short = 'X', long = "request", value_name = "METHOD", requires = "server")]
    method: Option<MethodName>,
    /// A header as 'Name: value', or @FILE with one on each line
    #[arg(short = 'H', long = "header", value_name = "HEADER", requires = "server")]
    headers: Vec<String>,
    /// Send the key in double quotes, as the IETF draft has it
    #[arg(long, requires = "server")]
    quote_key: bool,
    /// A URL on that server whose GET gives the number of writes, or a JSON list of them
    #[arg(long, value_name = "URL", requires = "server")]
    count: Option<String>,
    /// Agree that real writes are sent
    #[arg(long, requires = "server")]
    yes: bool,
    #[command(flatten)]
    network: NetworkArgs,
}

impl ServerArgs {
    pub fn target(
        &self,
        key_header: HeaderName,
        deadline: Option<Duration>,
    ) -> Result<Option<Target>, Usage> {
        let network = self.network.over(Network::default());
        let (Some(url), Some(data)) = (&self.server, &self.data) else {
            if network != Network::default() {
                return Err(Usage::new("the connection flags are for --server"));
            }
            return Ok(None);
        };
        let url = Url::parse(url.trim()).map_err(|_| {
            Usage::of("--server", "expected a URL like https://orders.example/orders")
        })?;
        let origin: BaseUrl =
            url[..Position::BeforePath].parse().map_err(|error| Usage::of("--server", error))?;
        let count = self.count.as_ref().map(|count| match url.join(count) {
            // The count request carries the write's credentials, so it must go to the same origin.
            Ok(count) if count.origin() == url.origin() => path_of("--count", &count),
            _ => Err(Usage::of(
                "--count",
                "expected a path, or a URL with the host and port of --server",
            )),
        });
        let method = self.method.as_ref().map_or(Method::POST, |method| method.0.clone());
        if method.is_safe() || method == Method::CONNECT {
            return Err(Usage::of("-X", "keys are for writes, such as POST and PATCH"));
        }
        let body = read_whole(data, MAX_BODY)?;
        let other_body =
            self.other_data.as_ref().map(|data| read_whole(data, MAX_BODY)).transpose()?;
        if other_body.as_ref() == Some(&body) {
            return Err(Usage::of("--other-data", "it must differ from -d"));
        }

        let is_json = matches!(body.trim_ascii_start().first(), Some(b'{' | b'['));
        let media_type =
            if is_json { "application/json" } else { "application/x-www-form-urlencoded" };
        let agent = concat!("stormless-drill/", env!("CARGO_PKG_VERSION"));
        let defaults = [
            (header::CONTENT_TYPE, media_type),
            (header::USER_AGENT, agent),
            (header::ACCEPT, "*/*"),
        ];
        let mut headers: HeaderMap = defaults
            .map(|(name, value)| (name, HeaderValue::from_static(value)))
            .into_iter()
            .collect();
        headers.extend(basic_auth(&origin).map(|credentials| (header::AUTHORIZATION, credentials)));
        apply_headers(&mut headers, &self.headers)?;
        if headers.contains_key(&key_header) {
            return Err(Usage::of("-H", "leave the key out; the drill makes its own"));
        }
        Ok(Some(Target {
            path: path_of("--server", &url)?,
            count: count.transpose()?,
            quotes_key: self.quote_key,
            deadline: deadline.unwrap_or(DEADLINE).min(FOREVER),
            origin,
            network,
            method,
            headers,
            body,
            other_body,
            key_header,
        }))
    }

    pub fn confirm(&self, target: &Target) -> Result<(), Usage> {
        let warning = format!(
            "this sends real writes to {target} and does not undo them: up to {WRITES} if the server honours keys, and {MAX_WRITES} if it does not"
        );
        if !self.yes {
            return Err(Usage::new(format!("{warning}. Use a test account, and add --yes")));
        }
        log::say(format_args!("stormless: {warning}"));
        Ok(())
    }
}

fn path_of(flag: &str, url: &Url) -> Result<Uri, Usage> {
    url[Position::BeforePath..Position::AfterQuery].parse().map_err(|error| Usage::of(flag, error))
}
