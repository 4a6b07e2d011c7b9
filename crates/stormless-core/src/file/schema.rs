//! The tables and keys of the file.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use toml::Spanned;

use super::values::{
    Amount, AnyStatus, Count, Flag, Header, Limit, Listen, MethodName, OrGuard, Parsed, Share,
    Size, Status, Switch, Wait, Whole, check_backoff,
};
use crate::{
    Breaker, Budget, Concurrent, Config, ConfigError, Endpoint, InFlightLimit, Jitter, KeyScope,
    KeyTerms, Policy, Preset, Safety, SharedPause, StatusCheck, Upstream,
    dialect::Dialect,
    json::Pointer,
    key_terms::Carrier,
    policy::StatusSet,
    upstream::{BaseUrl, Network, Protocol},
};

type Opt<T> = Option<Parsed<T>>;
type Statuses = Option<Vec<Parsed<Status>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    #[serde(default)]
    policy: PolicyTable,
    #[serde(default)]
    upstream: Vec<Spanned<UpstreamTable>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of policy keys")]
struct PolicyTable {
    deadline: Opt<Limit>,
    attempt_timeout: Opt<Limit>,
    connect_timeout: Opt<Limit>,
    idle_timeout: Opt<Limit>,
    min_attempt_time: Opt<Wait>,
    max_attempts: Opt<Count>,
    base: Opt<Wait>,
    cap: Option<Spanned<Parsed<Wait>>>,
    jitter: Opt<Jitter>,
    retry_on: Statuses,
    replay_limit: Opt<Size>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[upstream]] table")]
struct UpstreamTable {
    name: Option<String>,
    url: Opt<BaseUrl>,
    preset: Opt<Preset>,
    listen: Option<Spanned<Parsed<Listen>>>,
    protocol: Opt<Protocol>,
    ca_file: Option<PathBuf>,
    client_cert: Option<PathBuf>,
    client_key: Option<PathBuf>,
    not_applied: Statuses,
    key: Option<KeyTable>,
    should_retry_header: Opt<Header>,
    throttled_on: Statuses,
    throttle_wait: Opt<Wait>,
    #[serde(default)]
    policy: PolicyTable,
    budget: Option<Switch<BudgetTable>>,
    shared_pause: Opt<SharedPause>,
    breaker: Option<Switch<BreakerTable>>,
    max_in_flight: Opt<Count>,
    max_queued: Opt<Whole>,
    #[serde(default)]
    credential_headers: Vec<Parsed<Header>>,
    #[serde(default)]
    endpoint: Vec<EndpointTable>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct BudgetTable {
    tokens: Opt<Count>,
    per_success: Opt<Amount>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct BreakerTable {
    failure_rate: Opt<Share>,
    min_calls: Opt<Count>,
    open_for: Opt<Limit>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [[upstream.endpoint]] table")]
#[expect(dead_code, reason = "some keys are there for the people who read the file")]
struct EndpointTable {
    method: Parsed<MethodName>,
    path: Spanned<String>,
    safety: Opt<Safety>,
    key: Option<KeyTable>,
    status_check: Option<OrGuard<StatusCheckTable>>,
    not_applied: Statuses,
    on_unknown: Option<String>,
    #[serde(default)]
    policy: PolicyTable,
    effect: Option<String>,
    owner: Option<String>,
    why: Option<String>,
    allow: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table such as { header = \"Idempotency-Key\" }")]
struct KeyTable {
    header: Opt<Header>,
    json: Option<Spanned<Parsed<Pointer>>>,
    quoted: Opt<Flag>,
    max_length: Opt<Count>,
    first_sent_header: Opt<Header>,
    retention: Opt<Limit>,
    scope: Opt<KeyScope>,
    concurrent: Opt<Concurrent>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table with `path` and `settle`")]
struct StatusCheckTable {
    path: String,
    settle: Parsed<Wait>,
    applied: Option<Vec<Parsed<AnyStatus>>>,
    absent: Option<Vec<Parsed<AnyStatus>>>,
}

fn statuses(list: Statuses) -> Option<StatusSet> {
    list.map(|list| list.into_iter().map(|Parsed(Status(status))| status).collect())
}

impl File {
    pub(super) fn into_config(self, folder: &Path) -> Result<Config, ConfigError> {
        let mut config = Config::new().policy(self.policy.into_policy()?);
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
            if let Some(first) = config
                .upstreams
                .iter()
                .find(|other| listen.is_some() && other.network.listen == listen)
            {
                let message = format!("upstream `{}` already listens on this address", first.name);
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
            deadline: limit(self.deadline),
            attempt_timeout: limit(self.attempt_timeout),
            connect_timeout: limit(self.connect_timeout),
            idle_timeout: limit(self.idle_timeout),
            min_attempt_time: wait(self.min_attempt_time),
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
        if self.client_key.is_some() && self.client_cert.is_none() {
            return Err(ConfigError::new("an upstream with `client_key` needs `client_cert`"));
        }
        let beside_file = |path: Option<PathBuf>| path.map(|path| folder.join(path));
        let mut upstream = Upstream {
            url: url.map(Ok),
            not_applied: statuses(self.not_applied),
            key: KeyTable::into_terms(self.key)?,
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
            network: Network {
                listen: self.listen.map(|listen| listen.into_inner().0.0),
                protocol: self.protocol.map(|Parsed(protocol)| protocol),
                ca_file: beside_file(self.ca_file),
                client_cert: beside_file(self.client_cert),
                client_key: beside_file(self.client_key),
            },
            ..Upstream::named(name).policy(self.policy.into_policy()?)
        };
        if let Some(Parsed(preset)) = self.preset {
            upstream = upstream.preset(preset);
        }
        let storm = &mut upstream.storm;
        if let Some(Switch(table)) = self.budget {
            storm.budget = table.map_or(Budget::unlimited(), BudgetTable::into_budget);
        }

        storm.breaker =
            self.breaker.and_then(|Switch(table)| table).map(BreakerTable::into_breaker);
        storm.in_flight = match (self.max_in_flight, self.max_queued) {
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
            status_check: self.status_check.map(|OrGuard(table)| {
                table.map_or_else(StatusCheck::guard, StatusCheckTable::into_check)
            }),
            not_applied: statuses(self.not_applied),
            on_unknown: self.on_unknown,
            policy: self.policy.into_policy()?,
        })
    }
}

impl KeyTable {
    fn into_terms(table: Option<Self>) -> Result<KeyTerms, ConfigError> {
        let Some(table) = table else { return Ok(KeyTerms::new()) };
        let carrier = match (table.header, table.json) {
            (Some(_), Some(json)) => {
                let message = "a key goes in a `header` or in `json`, not in both";
                return Err(ConfigError::new(message).at(Some(json.span())));
            }
            (Some(Parsed(Header(name))), None) => Some(Carrier::Header(name)),
            (None, json) => json.map(|pointer| Carrier::Json(Ok(pointer.into_inner().0))),
        };
        Ok(KeyTerms {
            carrier,
            quoted: table.quoted.map(|Parsed(Flag(is_quoted))| is_quoted),
            max_length: table.max_length.map(|Parsed(Count(length))| length),
            first_sent_header: table.first_sent_header.map(|Parsed(Header(name))| name),
            retention: table.retention.map(|Parsed(Limit(retention))| retention),
            scope: table.scope.map(|Parsed(scope)| scope),
            concurrent: table.concurrent.map(|Parsed(concurrent)| concurrent),
        })
    }
}

impl StatusCheckTable {
    fn into_check(self) -> StatusCheck {
        let codes = |list: Vec<Parsed<AnyStatus>>| list.into_iter().map(|status| status.0.0);
        let mut check = StatusCheck::new(&self.path, self.settle.0.0);
        if let Some(list) = self.applied {
            check = check.applied(codes(list));
        }
        if let Some(list) = self.absent {
            check = check.absent(codes(list));
        }
        check
    }
}
