//! One upstream's endpoints, with every layer applied.

use std::{sync::Arc, time::Duration};

use http::{HeaderMap, HeaderName, Method, header};
use matchit::Router;

use super::{
    Origin, Reading, Route, Templates,
    templates::{encoded, explain},
};
use crate::{
    __private::{KeyTermsInternals, StatusCheckInternals},
    Config, ConfigError, Endpoint, KeyTerms, Safety, StatusCheck, Upstream,
    config::{
        CheckKind,
        delivery::{Delivery, NotifyUrl},
        dialect::Dialect,
        policy::{ResolvedPolicy, StatusSet},
        rule::{Meaning, Rule},
        url::BaseUrl,
    },
    control,
    http::wire,
    routing::path,
    time::FOREVER,
};

const CREDENTIAL_HEADERS: [HeaderName; 5] = [
    header::AUTHORIZATION,
    header::COOKIE,
    HeaderName::from_static("x-api-key"),
    HeaderName::from_static("api-key"),
    HeaderName::from_static("x-goog-api-key"),
];

/// One upstream's contracts.
#[derive(Debug)]
pub struct ResolvedUpstream {
    /// Its place in the configuration. The entry that stands for all unlisted origins has none.
    pub index: Option<usize>,
    /// Its name in logs and metrics.
    pub name: Arc<str>,
    /// Its storm control.
    pub control: control::Settings,
    /// The request headers that tell its callers apart.
    pub credential_headers: Vec<HeaderName>,
    /// The headers that a request gets if it has none of their names.
    pub headers: HeaderMap,
    /// What its responses mean beyond the usual.
    pub dialect: Dialect,
    /// Whether a hop on the way to it may send one request more than once.
    pub retrying_hop: bool,
    /// Its URL, if it has one.
    pub url: Option<BaseUrl>,
    loose_base: String,
    /// Whether loosening changes neither its base path nor any template.
    pub(super) is_plain: bool,
    templates: Templates,
    contracts: Vec<Arc<Contract>>,
    /// What its preset says of whole methods.
    preset: Vec<(Method, Arc<Contract>)>,
    fallback: Arc<Contract>,
    /// The status check that its listed endpoints may inherit.
    status_check: Option<StatusCheck>,
}

/// An endpoint with every layer applied.
#[derive(Clone, Debug)]
pub struct Contract {
    /// The method and the path's template, unless the endpoint is not listed.
    pub name: Option<Arc<str>>,
    /// Its name in logs and metrics, if it is listed or a preset covers it.
    pub label: Option<Arc<str>>,
    /// How it takes keys.
    pub key: KeyTerms,
    /// Its policy.
    pub policy: ResolvedPolicy,
    /// What a person should do about an `unknown`.
    pub on_unknown: Option<Arc<str>>,
    /// For how long a journal may go on sending a write.
    pub deliver_for: Option<Duration>,
    /// Where a journal posts the end of an entry.
    pub notify: Option<Arc<NotifyUrl>>,
    /// Its response rules: its own, then its upstream's, then its preset's.
    pub rules: Arc<[Rule]>,
    safety: Option<Safety>,
    not_applied: StatusSet,
    /// Where its writes can be looked up. A request may use it only if its [`Route`] has it too.
    pub status_check: Option<StatusCheck>,
    /// Its own path alone, if its status check names a parameter.
    parameters: Option<Router<()>>,
}

impl Contract {
    /// The parameters that its status check may need, from a `path` below the upstream's URL.
    pub fn parameters(&self, path: &str) -> Vec<(String, String)> {
        let matched = self.parameters.as_ref().and_then(|router| router.at(path).ok());
        let pairs = matched.iter().flat_map(|matched| matched.params.iter());
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    }

    /// The contract of `endpoint`, which is at `path`, with this one as the layer below.
    fn under(
        &self,
        endpoint: &Endpoint,
        path: &str,
        upstream_check: Option<&StatusCheck>,
    ) -> Result<Self, String> {
        let key = endpoint.key.over(&self.key);
        key.check()?;
        let (mut safety, mut parameters) = (endpoint.safety.or(self.safety), None);
        // The upstream's check finds a write by its key, so it would call any other write absent.
        let can_use = |check: &&StatusCheck| match check.kind {
            CheckKind::Guard => safety == Some(Safety::Key) && key.body_field().is_none(),
            CheckKind::Status { .. } => matches!(safety, Some(Safety::Key | Safety::StatusCheck)),
        };
        let status_check = endpoint.status_check.as_ref().or(upstream_check.filter(can_use));
        if let Some(check) = status_check {
            let template =
                check.template().map_err(|problem| format!("has a status_check that {problem}"))?;
            let has = |name: &str| {
                [format!("{{{name}}}"), format!("{{*{name}}}")].iter().any(|it| path.contains(it))
            };
            if let Some(name) = template.parameters().find(|name| !has(name)) {
                return Err(format!(
                    "has no parameter {{{}}} for its status_check",
                    name.escape_debug()
                ));
            }
            match (check.kind, safety.unwrap_or_else(|| Safety::of_method(&endpoint.method))) {
                // The guard knows a write only by its key.
                (CheckKind::Guard, Safety::Key | Safety::StatusCheck) => safety = Some(Safety::Key),
                (CheckKind::Guard, _) => {
                    return Err("needs safety = \"key\" for the guard's status_check".into());
                }
                _ if template.needs_key() && has("key") => {
                    return Err("must give its parameter {key} another name, as in a status_check that is the idempotency key".into());
                }
                _ => {}
            }
            if check.kind == CheckKind::Guard && key.body_field().is_some() {
                return Err("must take its key in a header for the guard's status_check".into());
            }
            if template.parameters().next().is_some() {
                parameters.insert(Router::new()).insert(encoded(path), ()).map_err(explain)?;
            }
        }
        let name: Arc<str> = format!("{} {path}", endpoint.method).into();
        Self {
            deliver_for: self.deliver_for,
            notify: self.notify.clone(),
            name: Some(name.clone()),
            label: Some(name),
            key,
            policy: self.policy.with(&endpoint.policy),
            on_unknown: (endpoint.on_unknown.as_deref().map(Into::into))
                .or_else(|| self.on_unknown.clone()),
            rules: match (&endpoint.rules[..], endpoint.not_applied) {
                ([], None) => self.rules.clone(),
                (own, stated) => layer_rules(own, self.rules.iter().cloned(), stated),
            },
            safety,
            not_applied: endpoint.not_applied.unwrap_or(self.not_applied),
            status_check: status_check.cloned(),
            parameters,
        }
        .with_delivery(&endpoint.delivery)
    }

    fn with_delivery(mut self, layer: &Delivery) -> Result<Self, String> {
        let time = layer.deliver_for.or(self.deliver_for);
        self.deliver_for = time.filter(|time| !time.is_zero()).map(|time| time.min(FOREVER));
        if let Some(url) = layer.notify.clone() {
            self.notify =
                Some(url.map_err(|it| format!("has a bad `notify`: {}", it.message))?.into());
        }
        Ok(self)
    }
}

/// Puts a table's `own` rules before those of the layers `below`. If it states `not_applied`, that
/// replaces all that a preset claims.
fn layer_rules(
    own: &[Rule],
    below: impl Iterator<Item = Rule>,
    not_applied: Option<StatusSet>,
) -> Arc<[Rule]> {
    let below = below.map(|rule| Rule {
        not_applied: rule.not_applied && !(rule.is_preset && not_applied.is_some()),
        ..rule
    });
    own.iter().cloned().chain(below).collect()
}

impl ResolvedUpstream {
    /// The policies of `config` come between a preset's and the upstream's own.
    pub(super) fn new(
        index: Option<usize>,
        upstream: &Upstream,
        config: &Config,
    ) -> Result<Self, ConfigError> {
        let url = upstream.url.clone().transpose().map_err(|error| {
            ConfigError::new(format!("upstream `{}`: {}", upstream.name, error.message))
        })?;
        if upstream.control.breaker.is_some_and(|breaker| !breaker.is_valid()) {
            let message = format!(
                "upstream `{}`: a breaker's failure_rate must be above 0 and at most 1",
                upstream.name
            );
            return Err(ConfigError::new(message).at(upstream.span.clone()));
        }
        let base = url.as_ref().map_or("", BaseUrl::path);
        let no_preset = Upstream::named("");
        let preset = upstream.preset.as_deref().unwrap_or(&no_preset);
        let layers = preset.policies.iter().chain(&config.policies).chain(&upstream.policies);
        let shared_pause = upstream.shared_pause.or(preset.shared_pause).unwrap_or_default();
        let refuse = |problem| {
            ConfigError::new(format!("upstream `{}` {problem}", upstream.name))
                .at(upstream.span.clone())
        };
        let is_replaced = |rule: &&Rule| {
            rule.means == Meaning::Throttled && upstream.dialect.throttled_on.is_some()
        };
        let preset_rules = (preset.rules.iter().filter(|rule| !is_replaced(rule)))
            .map(|rule| Rule { is_preset: true, ..rule.clone() });
        let mut resolved = Self {
            index,
            name: upstream.name.as_str().into(),
            control: control::Settings { shared_pause, ..upstream.control },
            dialect: upstream.dialect.over(&preset.dialect),
            retrying_hop: upstream.retrying_hop,
            credential_headers: [&CREDENTIAL_HEADERS[..], &upstream.credential_headers].concat(),
            headers: upstream.headers.clone(),
            is_plain: base.is_empty() || path::is_plain(base),
            loose_base: path::loosen(base).trim_end_matches('/').to_owned(),
            url,
            templates: Templates::default(),
            contracts: Vec::new(),
            preset: Vec::new(),
            status_check: upstream.status_check.clone(),
            fallback: Arc::new(
                Contract {
                    name: None,
                    label: None,
                    key: upstream.key.over(&preset.key),
                    policy: layers.fold(ResolvedPolicy::default(), |under, over| under.with(over)),
                    on_unknown: upstream.on_unknown.as_deref().map(Into::into),
                    deliver_for: None,
                    notify: config.notify.clone().map(Arc::new),
                    rules: layer_rules(&upstream.rules, preset_rules, upstream.not_applied),
                    safety: None,
                    not_applied: upstream.not_applied.or(preset.not_applied).unwrap_or_default(),
                    status_check: None,
                    parameters: None,
                }
                .with_delivery(&upstream.delivery)
                .map_err(refuse)?,
            ),
        };
        resolved.fallback.key.check().map_err(refuse)?;
        if let Some(check) = &upstream.status_check {
            let template =
                check.template().map_err(|it| refuse(format!("has a status_check that {it}")))?;
            if !template.needs_key() {
                return Err(refuse(
                    "needs {key} in the path of its status_check, as only that finds any endpoint's write".into(),
                ));
            }
        }
        for endpoint in &preset.endpoints {
            let contract =
                resolved.fallback.under(endpoint, &endpoint.path, None).map_err(refuse)?;
            resolved
                .preset
                .push((endpoint.method.clone(), Arc::new(Contract { name: None, ..contract })));
        }
        for endpoint in &upstream.endpoints {
            resolved.add(endpoint).map_err(|problem| {
                // The path is left out where it has a query, which may be a secret.
                let path = endpoint.path.split(['?', '#']).next().unwrap_or_default();
                let message = format!("endpoint `{} {path}` {problem}", endpoint.method);
                ConfigError::new(message).at(endpoint.span.clone())
            })?;
        }
        // One fixed key would make every write look like a repeat of the first.
        let contracts = || resolved.contracts.iter().chain([&resolved.fallback]);
        let is_fit = |name: &&HeaderName| {
            wire::can_carry_key(name) && contracts().all(|it| it.key.header_name() != *name)
        };
        if let Some(name) = resolved.headers.keys().find(|name| !is_fit(name)) {
            return Err(refuse(format!(
                "cannot have `{name}` in its `headers`, since each request has its own"
            )));
        }
        Ok(resolved)
    }

    pub(super) fn add(&mut self, endpoint: &Endpoint) -> Result<(), String> {
        let path = Templates::normalize(&endpoint.path)?;
        let contract =
            self.unlisted(&endpoint.method).under(endpoint, &path, self.status_check.as_ref())?;
        self.templates.insert(&endpoint.method, &path, self.contracts.len())?;
        self.is_plain &= path::is_plain(&path) && encoded(&path) == path;
        self.contracts.push(Arc::new(contract));
        Ok(())
    }

    /// What applies to a request for `path`, which is below the upstream's URL.
    pub fn route(self: &Arc<Self>, method: &Method, path: &str) -> Route<'_> {
        Route::strictest(path, |reading, path| self.lookup(reading, method, path))
    }

    /// What applies to an operation with no contract of its own.
    #[inline]
    pub fn unlisted_route(self: &Arc<Self>, safety: Safety) -> Route<'_> {
        Route {
            upstream: self,
            contract: &self.fallback,
            safety,
            not_applied: self.fallback.not_applied,
            trusts_rules: true,
            status_check: None,
        }
    }

    /// What applies to a request that matches none of its endpoints.
    #[inline]
    pub(super) fn method_route(self: &Arc<Self>, method: &Method) -> Route<'_> {
        self.route_under(self.unlisted(method), method)
    }

    fn unlisted(&self, method: &Method) -> &Arc<Contract> {
        let preset = self.preset.iter().find(|(covered, _)| covered == method);
        preset.map_or(&self.fallback, |(_, contract)| contract)
    }

    pub(super) fn lookup(
        self: &Arc<Self>,
        reading: Reading,
        method: &Method,
        path: &str,
    ) -> Route<'_> {
        let find = |method| self.contracts.get(self.templates.find(reading, method, path)?);
        // Servers run the GET handler for HEAD, side effects included.
        let contract = find(method)
            .or_else(|| if method == Method::HEAD { find(&Method::GET) } else { None })
            .unwrap_or_else(|| self.unlisted(method));
        self.route_under(contract, method)
    }

    /// What applies to its endpoint at `index`, from 0, which has `method`.
    pub fn listed_route(self: &Arc<Self>, index: usize, method: &Method) -> Option<Route<'_>> {
        Some(self.route_under(self.contracts.get(index)?, method))
    }

    fn route_under<'a>(
        self: &'a Arc<Self>,
        contract: &'a Arc<Contract>,
        method: &Method,
    ) -> Route<'a> {
        let safety = contract.safety.unwrap_or_else(|| Safety::of_method(method));
        Route {
            upstream: self,
            contract,
            safety,
            not_applied: contract.not_applied,
            trusts_rules: true,
            status_check: contract.status_check.as_ref(),
        }
    }

    pub(super) fn base(&self, reading: Reading) -> &str {
        match reading {
            Reading::Exact => self.url.as_ref().map_or("", BaseUrl::path),
            Reading::Loose => &self.loose_base,
        }
    }

    pub(super) fn has_origin(&self, origin: Origin<'_>) -> bool {
        self.url.as_ref().is_some_and(|url| origin.is(Origin::of(url)))
    }
}
