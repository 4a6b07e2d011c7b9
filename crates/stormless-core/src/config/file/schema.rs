//! The tables and keys of the file. Their comments are what an editor shows.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use toml::Spanned;

use super::{
    guard::{GuardTable, is_on},
    rule::{RuleTable, into_rules},
    values::{
        Amount, AnyStatus, Count, Flag, Header, HeaderText, JournalUrl, Limit, Listen, MethodName,
        OneOrMore, OrGuard, Parsed, Share, Size, Status, Switch, Wait, Whole, check_backoff,
    },
};
use crate::{
    Breaker, Budget, Concurrent, Config, ConfigError, Endpoint, InFlightLimit, Jitter, KeyScope,
    KeyTerms, Policy, Preset, Safety, SharedPause, StatusCheck, Upstream,
    config::{
        database::Database,
        delivery::{Delivery, JournalName, NotifyUrl},
        dialect::Dialect,
        key_terms::Carrier,
        network::{Address, MAX_ADDRESSES, Network, Protocol},
        policy::StatusSet,
        url::BaseUrl,
    },
    http::{body_field::BodyField, form, json::Pointer},
};

const MAX_HEADERS: usize = 100;

type Opt<T> = Option<Parsed<T>>;
type Statuses = Option<Vec<Parsed<Status>>>;

/// What each endpoint promises, and how long a call may take.
#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    /// Where `proxy` and `send` record their writes: sqlite:PATH or a postgres URL. Default: nowhere.
    journal: Opt<JournalUrl>,
    /// Where the journal posts the state of a write that has ended in the background.
    notify: Opt<NotifyUrl>,
    /// The limits for every call. An upstream or an endpoint may override each.
    #[serde(default)]
    policy: PolicyTable,
    /// A service that calls go to.
    #[serde(default)]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<UpstreamTable>"))]
    upstream: Vec<Spanned<UpstreamTable>>,
    /// The settings of `stormless guard --config`.
    #[cfg_attr(feature = "schema", schemars(with = "Option<GuardTable>"))]
    pub guard: Option<Spanned<GuardTable>>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table of policy keys")]
struct PolicyTable {
    /// The time for a whole call. Default: 30s.
    deadline: Opt<Limit>,
    /// The time for one attempt. Default: all that remains.
    attempt_timeout: Opt<Limit>,
    /// The time for DNS, TCP and TLS in one attempt. Default: 3s.
    connect_timeout: Opt<Limit>,
    /// The longest silence within a streamed response. Default: 60s.
    idle_timeout: Opt<Limit>,
    /// The call ends if a pause would leave less than this for the next attempt. Default: 20ms.
    min_attempt_time: Opt<Wait>,
    /// How long a call waits for an upstream that refuses connections. Default: 0s.
    wait_for_ready: Opt<Wait>,
    /// The number of requests, the first included. Default: 4.
    max_attempts: Opt<Count>,
    /// The backoff before the first retry. Default: 100ms.
    base: Opt<Wait>,
    /// The longest backoff. Default: 2s.
    #[cfg_attr(feature = "schema", schemars(with = "Option<Parsed<Wait>>"))]
    cap: Option<Spanned<Parsed<Wait>>>,
    /// How a pause is drawn from the backoff. Default: full.
    jitter: Opt<Jitter>,
    /// The transient statuses. Default: 408, 429, 502 to 504, and 520 to 524.
    retry_on: Statuses,
    /// The largest request body that is kept for another attempt. Default: 1MiB.
    replay_limit: Opt<Size>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an [[upstream]] table")]
struct UpstreamTable {
    /// Its name in logs and metrics. Default: the URL's host and port.
    name: Option<String>,
    /// Its origin and base path.
    url: Opt<BaseUrl>,
    /// A well-known API whose promises are the starting point.
    preset: Opt<Preset>,
    /// Where `stormless proxy` serves it. A port alone means loopback.
    #[cfg_attr(feature = "schema", schemars(with = "Option<Parsed<Listen>>"))]
    listen: Option<Spanned<Parsed<Listen>>>,
    /// The HTTP version to speak to it. Default: auto.
    protocol: Opt<Protocol>,
    /// A PEM file of certificates to trust in place of the system's.
    ca_file: Option<PathBuf>,
    /// A PEM file with the certificate chain to present.
    client_cert: Option<PathBuf>,
    /// A PEM file with that certificate's key. Default: `client_cert`.
    client_key: Option<PathBuf>,
    /// Where its replicas listen: HOST:PORT or unix:PATH. Default: the URL's host and port.
    addresses: Option<OneOrMore<Address>>,
    /// How long a connection takes new requests. Default: 5m.
    max_connection_age: Opt<Limit>,
    /// Whether headers keep their letter case over HTTP/1.1. Default: false.
    preserve_header_case: Opt<Flag>,
    /// Whether the proxy maps URLs in `Location`, `Content-Location` and `Link` to itself. Default: false.
    rewrite_urls: Opt<Flag>,
    /// The statuses that prove, for all its endpoints, that a request was not applied.
    not_applied: Statuses,
    /// Whether a balancer or gateway on the way may send one request more than once. Default: false.
    retrying_hop: Opt<Flag>,
    /// The idempotency key settings that its endpoints inherit.
    key: Option<KeyTable>,
    /// Where a write is looked up by its key, for its endpoints whose safety is key or status-check.
    status_check: Option<OrGuard<StatusCheckTable>>,
    /// What a person should do when a write may have happened, unless its endpoint says.
    on_unknown: Option<String>,
    /// The person or team that owns its endpoints, unless they say.
    #[expect(dead_code, reason = "the audit reads it from the file as written")]
    owner: Option<String>,
    /// A header of its own that means what `X-Should-Retry` does.
    should_retry_header: Opt<Header>,
    /// The statuses to treat as a 429 when they come with a hint such as `Retry-After`.
    throttled_on: Statuses,
    /// How long to wait after a 429 that has no hint.
    throttle_wait: Opt<Wait>,
    /// The limits for all its endpoints.
    #[serde(default)]
    policy: PolicyTable,
    /// The retry budget, or false for none.
    budget: Option<Switch<BudgetTable>>,
    /// Which other calls also wait after a 429. Default: endpoint.
    shared_pause: Opt<SharedPause>,
    /// The circuit breaker. Default: off.
    breaker: Option<Switch<BreakerTable>>,
    /// The most attempts in flight. Default: no limit.
    max_in_flight: Opt<Count>,
    /// The most calls that may queue when `max_in_flight` is reached. Default: `max_in_flight`.
    max_queued: Opt<Whole>,
    /// More headers that identify a caller, in addition to the usual credential headers.
    #[serde(default)]
    credential_headers: Vec<Parsed<Header>>,
    /// Headers for each request that has none of their names. The journal does not store them.
    #[serde(default)]
    #[cfg_attr(feature = "schema", schemars(with = "BTreeMap<String, String>"))]
    headers: BTreeMap<Spanned<String>, Parsed<HeaderText>>,
    /// For how long the journal may go on sending a write after its call has ended. Default: 0s.
    deliver_for: Opt<Wait>,
    /// Where the journal posts the state of a write that has ended in the background.
    notify: Opt<NotifyUrl>,
    /// The findings of `stormless check` about this upstream that are accepted, with reasons.
    #[expect(dead_code, reason = "the audit reads it from the file as written")]
    allow: Option<BTreeMap<String, String>>,
    /// What one kind of response means, for all its endpoints.
    #[serde(default)]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<RuleTable>"))]
    rule: Vec<Spanned<RuleTable>>,
    /// The contract of one operation.
    #[serde(default)]
    endpoint: Vec<EndpointTable>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct BudgetTable {
    /// The size of the bucket. A retry takes one token. Default: 50.
    tokens: Opt<Count>,
    /// The tokens that an answered call adds. Default: 0.1.
    per_success: Opt<Amount>,
}

#[derive(Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
struct BreakerTable {
    /// The share of failures that opens the circuit. Default: 0.5.
    failure_rate: Opt<Share>,
    /// The fewest calls that the failure rate is computed from. Default: 20.
    min_calls: Opt<Count>,
    /// How long the circuit stays open. Default: 5s.
    open_for: Opt<Limit>,
    /// The timeouts in a row, with no answer since they began, that also open it. Default: off.
    timeouts: Opt<Count>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "an [[upstream.endpoint]] table")]
#[expect(dead_code, reason = "some keys are there for the people who read the file")]
struct EndpointTable {
    /// One method. A GET endpoint also covers HEAD.
    method: Parsed<MethodName>,
    /// Below the upstream's URL. `{name}` matches within a segment, and `{*rest}` all that follows.
    #[cfg_attr(feature = "schema", schemars(with = "String"))]
    path: Spanned<String>,
    /// Whether it may be repeated after an attempt that may have arrived. Default: by the method.
    safety: Opt<Safety>,
    /// Its idempotency key settings.
    key: Option<KeyTable>,
    /// Where a write that is in doubt can be looked up.
    status_check: Option<OrGuard<StatusCheckTable>>,
    /// The statuses that prove that a request was not applied.
    not_applied: Statuses,
    /// What one kind of response means. These rules come before the upstream's.
    #[serde(default)]
    #[cfg_attr(feature = "schema", schemars(with = "Vec<RuleTable>"))]
    rule: Vec<Spanned<RuleTable>>,
    /// What a person should do when a write may have happened.
    on_unknown: Option<String>,
    /// For how long the journal may go on sending a write after its call has ended. Default: the upstream's.
    deliver_for: Opt<Wait>,
    /// Where the journal posts the state of a write that has ended in the background.
    notify: Opt<NotifyUrl>,
    /// The limits for this endpoint.
    #[serde(default)]
    policy: PolicyTable,
    /// Its side effect, which a duplicate would cause twice.
    effect: Option<String>,
    /// The person or team that owns it.
    owner: Option<String>,
    /// The reason for a safety that the method does not imply.
    why: Option<String>,
    /// The findings of `stormless check` that are accepted here, with reasons.
    allow: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table such as { header = \"Idempotency-Key\" }")]
struct KeyTable {
    /// The header that carries the key. Default: Idempotency-Key.
    header: Opt<Header>,
    /// The place in a JSON body that carries the key, in place of a header.
    #[cfg_attr(feature = "schema", schemars(with = "Option<Parsed<Pointer>>"))]
    json: Option<Spanned<Parsed<Pointer>>>,
    /// The field of a URL-encoded form that carries the key, in place of a header.
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    form: Option<Spanned<Parsed<form::Field>>>,
    /// Whether the header holds the key in quotes. Default: false.
    quoted: Opt<Flag>,
    /// The longest key that the server takes, from 16.
    max_length: Opt<Count>,
    /// A header that tells the server when the key was first sent.
    first_sent_header: Opt<Header>,
    /// How long the server remembers a key.
    retention: Opt<Limit>,
    /// Which requests share a namespace of keys on the server.
    scope: Opt<KeyScope>,
    /// Whether two requests with one key can run at once.
    concurrent: Opt<Concurrent>,
    /// The statuses that say that another request with the key is still running.
    in_use: Statuses,
}

#[derive(Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, expecting = "a table with `path` and `settle`")]
struct StatusCheckTable {
    /// What to GET. It may use the endpoint's parameters, `{key}` and `{json:/pointer}`.
    path: String,
    /// How long a write can take to appear. Until then, its absence proves nothing.
    settle: Parsed<Wait>,
    /// The statuses that say that the write was applied. Default: 200.
    applied: Option<Vec<Parsed<AnyStatus>>>,
    /// The statuses that say that there is no such write. Default: 404.
    absent: Option<Vec<Parsed<AnyStatus>>>,
}

fn statuses(list: Statuses) -> Option<StatusSet> {
    list.map(|list| list.into_iter().flat_map(|Parsed(Status(range))| range).collect())
}

fn delivery(deliver_for: Opt<Wait>, notify: Opt<NotifyUrl>) -> Delivery {
    Delivery { deliver_for: deliver_for.map(|time| time.0.0), notify: notify.map(|url| Ok(url.0)) }
}

impl File {
    pub(super) fn into_config(self, folder: &Path) -> Result<Config, ConfigError> {
        let mut config = Config::new().policy(self.policy.into_policy()?);
        config.journal =
            self.journal.map(|url| JournalName(Ok(Database::relative_to(&url.0.0, folder))));
        config.notify = self.notify.map(|Parsed(url)| url);
        let mut listeners = BTreeMap::new();
        for table in self.upstream {
            let span = Some(table.span());
            let table = table.into_inner();
            let listen_span = table.listen.as_ref().map(Spanned::span);
            let upstream = table.into_upstream(folder).map_err(|error| {
                let span = error.span.clone().or(span.clone());
                error.at(span)
            })?;
            // Port 0 asks for any free port, so it may repeat.
            let listen = upstream.network.listen.filter(|address| address.port() != 0);
            if let Some(first) = listen.and_then(|it| listeners.insert(it, upstream.name.clone())) {
                let message = format!("upstream `{first}` already listens on this address");
                return Err(ConfigError::new(message).at(listen_span));
            }
            config = config.upstream(Upstream { span, ..upstream });
        }
        Ok(config)
    }
}

impl PolicyTable {
    fn into_policy(self) -> Result<Policy, ConfigError> {
        let limit = |value: Opt<Limit>| value.map(|Parsed(Limit(limit))| limit);
        let wait = |value: Opt<Wait>| value.map(|Parsed(Wait(wait))| wait);
        let cap_span = self.cap.as_ref().map(Spanned::span);
        let policy = Policy {
            skips_pauses: false,
            deadline: limit(self.deadline),
            attempt_timeout: limit(self.attempt_timeout),
            connect_timeout: limit(self.connect_timeout),
            idle_timeout: limit(self.idle_timeout),
            min_attempt_time: wait(self.min_attempt_time),
            wait_for_ready: wait(self.wait_for_ready),
            max_attempts: self.max_attempts.map(|Parsed(Count(count))| count),
            base: wait(self.base),
            cap: wait(self.cap.map(Spanned::into_inner)),
            jitter: self.jitter.map(|Parsed(jitter)| jitter),
            retry_on: statuses(self.retry_on),
            replay_limit: self.replay_limit.map(|Parsed(Size(bytes))| bytes),
        };
        check_backoff(&policy).map_err(|error| error.at(cap_span))?;
        Ok(policy)
    }
}

impl UpstreamTable {
    fn into_upstream(self, folder: &Path) -> Result<Upstream, ConfigError> {
        let url = self.url.map(|Parsed(url)| url);
        let name = self.name.map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
        let name = name
            .or_else(|| url.as_ref().map(|url| url.authority().to_string()))
            .ok_or_else(|| ConfigError::new("an upstream needs a `url`"))?;
        if url.is_none() && self.listen.is_some() {
            return Err(ConfigError::new("an upstream with `listen` needs a `url` to forward to"));
        }
        if url.is_none() && self.addresses.is_some() {
            return Err(ConfigError::new(
                "an upstream with `addresses` needs a `url`, which gives its host name",
            ));
        }
        if self.client_key.is_some() && self.client_cert.is_none() {
            return Err(ConfigError::new("an upstream with `client_key` needs `client_cert`"));
        }
        let mut addresses = self.addresses.map(|list| list.0).unwrap_or_default();
        if addresses.len() > MAX_ADDRESSES {
            return Err(ConfigError::new(format!(
                "an upstream may have {MAX_ADDRESSES} `addresses` at most"
            )));
        }
        addresses.iter_mut().for_each(|address| address.make_relative_to(folder));
        let relative_to_file = |path: Option<PathBuf>| path.map(|path| folder.join(path));
        let mut upstream = Upstream {
            url: url.map(Ok),
            not_applied: statuses(self.not_applied),
            retrying_hop: is_on(&self.retrying_hop),
            rules: into_rules(self.rule)?,
            key: KeyTable::into_terms(self.key)?,
            status_check: self.status_check.map(OrGuard::into_check),
            on_unknown: self.on_unknown,
            dialect: Dialect {
                should_retry_header: self.should_retry_header.map(|Parsed(Header(name))| name),
                throttled_on: statuses(self.throttled_on),
                throttle_wait: self.throttle_wait.map(|Parsed(Wait(wait))| wait),
            },
            shared_pause: self.shared_pause.map(|Parsed(sharing)| sharing),
            credential_headers: self
                .credential_headers
                .into_iter()
                .map(|Parsed(Header(name))| name)
                .collect(),
            endpoints: self
                .endpoint
                .into_iter()
                .map(EndpointTable::into_endpoint)
                .collect::<Result<_, _>>()?,
            delivery: delivery(self.deliver_for, self.notify),
            network: Network {
                listen: self.listen.map(|listen| listen.into_inner().0.0),
                protocol: self.protocol.map(|Parsed(protocol)| protocol),
                ca_file: relative_to_file(self.ca_file),
                client_cert: relative_to_file(self.client_cert),
                client_key: relative_to_file(self.client_key),
                addresses,
                max_connection_age: self.max_connection_age.map(|Parsed(Limit(age))| age),
                preserve_header_case: is_on(&self.preserve_header_case),
                rewrite_urls: is_on(&self.rewrite_urls),
                spellings: self
                    .headers
                    .keys()
                    .map(|name| name.get_ref().trim().to_owned())
                    .collect(),
            },
            ..Upstream::named(name).policy(self.policy.into_policy()?)
        };
        if self.headers.len() > MAX_HEADERS {
            return Err(ConfigError::new(format!(
                "an upstream may have {MAX_HEADERS} `headers` at most"
            )));
        }
        for (name, Parsed(HeaderText(value))) in self.headers {
            let at_name = |error: ConfigError| error.at(Some(name.span()));
            let Header(parsed) = name.get_ref().parse().map_err(at_name)?;
            if upstream.headers.contains_key(&parsed) {
                return Err(at_name(ConfigError::new("this header is given twice")));
            }
            // So `${NAME:-}` makes a header optional.
            if !value.is_empty() {
                upstream = upstream.header(parsed, value);
            }
        }
        if let Some(Parsed(preset)) = self.preset {
            upstream = upstream.preset(preset);
        }
        let control = &mut upstream.control;
        if let Some(Switch(table)) = self.budget {
            control.budget = table.map_or(Budget::unlimited(), BudgetTable::into_budget);
        }

        control.breaker =
            self.breaker.and_then(|Switch(table)| table).map(BreakerTable::into_breaker);
        control.in_flight = match (self.max_in_flight, self.max_queued) {
            (None, None) => None,
            (None, Some(_)) => {
                return Err(ConfigError::new(
                    "an upstream with `max_queued` needs `max_in_flight`",
                ));
            }
            (Some(Parsed(Count(attempts))), queue) => Some(
                InFlightLimit::new(attempts)
                    .max_queued(queue.map_or(attempts, |Parsed(Whole(calls))| calls)),
            ),
        };
        Ok(upstream)
    }
}

impl BudgetTable {
    fn into_budget(self) -> Budget {
        let budget =
            self.tokens.map_or(Budget::new(), |Parsed(Count(tokens))| Budget::new().tokens(tokens));
        self.per_success.map_or(budget, |Parsed(Amount(tokens))| budget.per_success(tokens))
    }
}

impl BreakerTable {
    fn into_breaker(self) -> Breaker {
        let breaker = Breaker::new();
        let breaker =
            self.failure_rate.map_or(breaker, |Parsed(Share(share))| breaker.failure_rate(share));
        let breaker =
            self.min_calls.map_or(breaker, |Parsed(Count(count))| breaker.min_calls(count));
        let breaker = self.timeouts.map_or(breaker, |Parsed(Count(count))| breaker.timeouts(count));
        self.open_for.map_or(breaker, |Parsed(Limit(time))| breaker.open_for(time))
    }
}

impl EndpointTable {
    fn into_endpoint(self) -> Result<Endpoint, ConfigError> {
        Ok(Endpoint {
            method: self.method.0.0,
            span: Some(self.path.span()),
            path: self.path.into_inner(),
            safety: self.safety.map(|Parsed(safety)| safety),
            key: KeyTable::into_terms(self.key)?,
            status_check: self.status_check.map(OrGuard::into_check),
            not_applied: statuses(self.not_applied),
            rules: into_rules(self.rule)?,
            on_unknown: self.on_unknown,
            delivery: delivery(self.deliver_for, self.notify),
            policy: self.policy.into_policy()?,
        })
    }
}

impl KeyTable {
    fn into_terms(table: Option<Self>) -> Result<KeyTerms, ConfigError> {
        let Some(table) = table else { return Ok(KeyTerms::new()) };
        let mut carrier = table.header.map(|Parsed(Header(name))| Carrier::Header(name));
        let json = table.json.map(|it| (it.span(), BodyField::Json(it.into_inner().0)));
        let form = table.form.map(|it| (it.span(), BodyField::Form(it.into_inner().0)));
        for (span, field) in json.into_iter().chain(form) {
            if carrier.replace(Carrier::Body(Ok(field))).is_some() {
                let message = "a key goes in only one of `header`, `json` and `form`";
                return Err(ConfigError::new(message).at(Some(span)));
            }
        }
        Ok(KeyTerms {
            carrier,
            quoted: table.quoted.map(|Parsed(Flag(is_quoted))| is_quoted),
            max_length: table.max_length.map(|Parsed(Count(length))| length),
            first_sent_header: table.first_sent_header.map(|Parsed(Header(name))| name),
            retention: table.retention.map(|Parsed(Limit(retention))| retention),
            scope: table.scope.map(|Parsed(scope)| scope),
            concurrent: table.concurrent.map(|Parsed(concurrent)| concurrent),
            in_use: statuses(table.in_use),
        })
    }
}

impl OrGuard<StatusCheckTable> {
    fn into_check(self) -> StatusCheck {
        let Some(table) = self.0 else { return StatusCheck::guard() };
        let codes = |list: Vec<Parsed<AnyStatus>>| list.into_iter().map(|status| status.0.0);
        let mut check = StatusCheck::new(&table.path, table.settle.0.0);
        if let Some(list) = table.applied {
            check = check.applied(codes(list));
        }
        if let Some(list) = table.absent {
            check = check.absent(codes(list));
        }
        check
    }
}
