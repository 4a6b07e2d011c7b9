//! Finds the differences between a `stormless.toml` and the API's OpenAPI document.

use std::{collections::HashMap, ptr, sync::Arc};

use indexmap::IndexMap;
use stormless_core::{
    __private::{KeyTermsInternals, StatusCheckInternals},
    Safety,
    config::{CheckKind, file::Node},
    routing::{Contract, ResolvedUpstream, path},
};

use super::{
    Code, Inventory,
    findings::{Findings, Subject},
    inventory::EndpointEntry,
    readiness::carrier,
};
use crate::{
    openapi::{Api, Carrier, Operation, Server},
    template,
    text::one_line,
};

/// A document's operations, each mapped to an upstream of the inventory.
#[derive(Debug)]
pub struct Drift<'a> {
    inventory: &'a Inventory,
    /// By the upstream's name.
    mapped: IndexMap<&'a str, Vec<MappedOperation<'a>>>,
}

#[derive(Debug)]
struct MappedOperation<'a> {
    operation: &'a Operation,
    /// Its template, below the upstream's URL.
    path: String,
    /// The endpoint that its requests match.
    matched: Option<&'a Contract>,
}

impl<'a> Drift<'a> {
    /// Compares `api` with the upstream called `name`. With no name, that is the one with the
    /// document's URL, or else the one that lists most of its operations.
    ///
    /// # Errors
    ///
    /// If there is no such upstream.
    pub fn new(inventory: &'a Inventory, api: &'a Api, name: Option<&str>) -> Result<Self, String> {
        let upstreams: Vec<_> = match name {
            Some(name) => {
                vec![
                    inventory
                        .routes
                        .listed_upstream(name)
                        .map_err(|it| one_line(&it.to_string()))?,
                ]
            }
            None => inventory.routes.upstreams().iter().collect(),
        };
        let mut groups: IndexMap<Option<&Server>, Vec<&Operation>> = IndexMap::new();
        for operation in &api.operations {
            groups.entry(operation.server.as_ref()).or_default().push(operation);
        }
        groups.sort_by_key(|server, _| server.is_some());
        let mut mapped = IndexMap::<&str, Vec<_>>::new();
        for (server, operations) in &groups {
            let servers = server.map_or(&api.servers[..], std::slice::from_ref);
            let has_url = |upstream: &Arc<ResolvedUpstream>| {
                let url = upstream.url.as_ref().map(ToString::to_string);
                // A server that some operations name as their own is not the URL of the other
                // operations.
                let is_separate =
                    |own: &Server| server.is_none() && groups.contains_key(&Some(own));
                url.is_some() && servers.iter().any(|own| own.url == url && !is_separate(own))
            };
            let mut candidates: Vec<_> = upstreams
                .iter()
                .map(|upstream| (*upstream, map_operations(upstream, servers, operations)))
                .collect();
            if candidates.iter().any(|(upstream, _)| has_url(upstream)) {
                candidates.retain(|(upstream, _)| has_url(upstream));
            } else {
                let is_plausible =
                    |upstream: &Arc<ResolvedUpstream>, mapped_there: &[MappedOperation<'_>]| {
                        upstreams.len() == 1
                            || count_listed(mapped_there) > 0
                            || mapped.contains_key(&*upstream.name)
                    };
                candidates.retain(|(upstream, mapped_there)| is_plausible(upstream, mapped_there));
                candidates
                    .sort_by_cached_key(|(_, mapped)| std::cmp::Reverse(count_listed(mapped)));
                candidates.truncate(1);
            }
            if candidates.is_empty() {
                return Err("no upstream has the document's URL or any of its operations; add one, or name it with --upstream".into());
            }
            for (upstream, operations) in candidates {
                mapped.entry(&upstream.name).or_default().extend(operations);
            }
        }
        Ok(Self { inventory, mapped })
    }

    pub(super) fn report(&self, findings: &mut Findings<'_>) {
        for (name, operations) in &self.mapped {
            let upstream = self.inventory.routes.upstream_named(name);
            let Some(table) = self.inventory.table_of(upstream) else { continue };
            let subject = Subject { table: Some(table), upstream: Some(name), endpoint: None };
            let mut reached = HashMap::<_, Vec<_>>::new();
            for mapped in operations {
                if let Some(contract) = mapped.matched {
                    reached.entry(ptr::from_ref(contract)).or_default().push(mapped);
                }
                if !mapped.is_listed() {
                    let (method, path) = (&mapped.operation.method, &mapped.path);
                    let is_write = Safety::of_method(method).is_write();
                    findings.add(
                        subject,
                        if is_write { Code::UnlistedWrite } else { Code::UnlistedRead },
                        table,
                        &format!("the API has `{method} {path}`, which upstream `{name}` lacks"),
                        "add its endpoint; `stormless init --openapi FILE --output -` drafts it",
                    );
                }
            }
            for entry in self.inventory.entries_of(upstream) {
                let served =
                    reached.remove(&ptr::from_ref(entry.route.contract)).unwrap_or_else(|| {
                        operations.iter().filter(|mapped| mapped.covers(&entry)).collect()
                    });
                compare(&entry, &served, findings);
            }
        }
    }
}

/// Maps `operations` to the endpoints of `upstream`.
///
/// The API's base path may be part of the upstream's URL or of its endpoints' paths, and a gateway
/// may use a different one. So each base path is tried, and the one that matches the most
/// operations wins.
fn map_operations<'a>(
    upstream: &'a Arc<ResolvedUpstream>,
    servers: &[Server],
    operations: &[&'a Operation],
) -> Vec<MappedOperation<'a>> {
    let own_base = upstream.url.as_ref().map_or("", |url| url.path());
    let under = |base: &str| -> Vec<_> {
        let map_one = |operation: &&'a Operation| {
            let relative = template::from_openapi(&operation.path);
            let whole = format!("{base}{relative}");
            let path = path::below(&whole, own_base).map_or(relative, str::to_owned);
            let contract = upstream.route(&operation.method, &template::sample(&path)).contract;
            // Only a listed endpoint has a name.
            let matched = if contract.name.is_some() { Some(&**contract) } else { None };
            MappedOperation { operation, path, matched }
        };
        operations.iter().map(map_one).collect()
    };
    let bases = servers.iter().take(8).map(|server| server.base_path.as_str());
    // On a tie `max_by_key` picks the last, which leaves the paths as they are.
    bases.chain([own_base]).map(under).max_by_key(|mapped| count_listed(mapped)).unwrap_or_default()
}

fn count_listed(operations: &[MappedOperation<'_>]) -> usize {
    operations.iter().filter(|mapped| mapped.is_listed()).count()
}

impl MappedOperation<'_> {
    /// Whether the file has an endpoint for this very operation. `/orders/bulk` matches
    /// `/orders/{id}`, but is not what that endpoint describes.
    fn is_listed(&self) -> bool {
        self.matched.and_then(|contract| contract.name.as_deref()).is_some_and(|name| {
            name.contains("{*") || name.matches('{').count() <= self.path.matches('{').count()
        })
    }

    /// Whether `entry` is for some of this operation's requests, as `/jobs/mail` is for `/jobs/{kind}`.
    fn covers(&self, entry: &EndpointEntry<'_>) -> bool {
        if self.operation.method != entry.method {
            return false;
        }
        let mut own = entry.template().split('/');
        for segment in self.path.split('/') {
            match own.next() {
                Some(_) if segment.starts_with("{*") => return true,
                Some(own)
                    if own == segment || segment.starts_with('{') && segment.ends_with('}') => {}
                _ => return false,
            }
        }
        own.next().is_none()
    }
}

/// Compares an endpoint with the operations that it serves.
fn compare(
    entry: &EndpointEntry<'_>,
    served: &[&MappedOperation<'_>],
    findings: &mut Findings<'_>,
) {
    let (name, route) = (entry.name(), entry.route);
    let at = entry.table.get("key").or(entry.table.get("safety")).unwrap_or(entry.path);
    if served.is_empty() {
        let message = format!("the API has no `{name}`");
        let help = "correct its method or its path, or remove it";
        findings.add(entry.into(), Code::UnknownEndpoint, entry.path, &message, help);
    }
    if route.safety != Safety::Key {
        let key = served.first().and_then(|mapped| mapped.operation.keys.first());
        let is_shared = |key: &&_| served.iter().all(|mapped| mapped.operation.keys.contains(key));
        if let (Some(key), Safety::Never, None) =
            (key.filter(is_shared), route.safety, entry.table.get("key"))
        {
            let message =
                format!("the API declares a key in {}, which `{name}` does not use", key.carrier);
            let help = "set `safety = \"key\"` and its `key`, so that it can be retried";
            findings.add(entry.into(), Code::UnusedKey, at, &message, help);
        }
        return;
    }
    // The guard and a preset are known to honour their keys, whatever the document declares.
    let carrier = carrier(&route.contract.key);
    let is_preset_header = |header: &Node| carrier == Carrier::Header(header.text().into());
    if route.status_check.is_some_and(|check| check.kind() == CheckKind::Guard)
        || entry
            .layers
            .in_preset("safety")
            .and(entry.layers.in_preset("key.header"))
            .is_some_and(is_preset_header)
    {
        return;
    }
    let declared = served
        .iter()
        .flat_map(|mapped| &mapped.operation.keys)
        .filter(|key| key.carrier == carrier);
    // A generated key is a UUID, unless the file says that it must be shorter.
    let generated_length = route.contract.key.longest().min(36);
    if let Some(limit) = declared
        .filter_map(|key| key.max_length)
        .min()
        .filter(|limit| (*limit as usize) < generated_length)
    {
        let message = format!(
            "`{name}` generates keys of {generated_length} characters, but the API takes at most {limit}"
        );
        findings.add(
            entry.into(),
            Code::UndeclaredKey,
            at,
            &message,
            &format!("add `max_length = {limit}` to its `key`"),
        );
    }
    let lacking =
        served.iter().find(|it| !it.operation.keys.iter().any(|key| key.carrier == carrier));
    if lacking.is_some() || served.is_empty() {
        let mut message =
            format!("`{name}` relies on a key in {carrier}, which the API does not declare");
        if let Some(other) = lacking.filter(|mapped| mapped.path != entry.template()) {
            message += &format!(" for `{}`", other.path);
        }
        let help = match lacking.and_then(|mapped| mapped.operation.keys.first()) {
            Some(key) => format!("use the one that it declares, in {}", key.carrier),
            None => {
                "set `safety = \"never\"`: a key that the server ignores lets a write run twice"
                    .into()
            }
        };
        findings.add(entry.into(), Code::UndeclaredKey, at, &message, &help);
    }
}
