//! Writes a first `stormless.toml`.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use indexmap::IndexMap;
use stormless_core::{
    Config, ConfigError, Endpoint, Safety, Upstream,
    config::{file, url::BaseUrl},
    routing,
    routing::Routes,
};
use stormless_report::plural;

use crate::{
    openapi::{Api, Carrier, Key, Operation, Server},
    template,
    text::{one_line, toml_string},
    vendors,
};

/// The file for a user who has no OpenAPI document.
pub const STARTER: &str = include_str!("starter.toml");

const PREAMBLE: &str = "\
# Drafted by `stormless init` from an OpenAPI document. It holds only what the document says, and
# `stormless check` asks for the rest: `owner`, `on_unknown`, and a key's `retention`, `scope` and
# `concurrent`. You can set each once, on the upstream. Delete the endpoints that you never call.
#
# With no `safety` or preset, the method decides: GET is a read, PUT and DELETE are idempotent, and a
# POST or PATCH that may have arrived is never sent again.
";

/// An inventory drafted from a document.
#[derive(Debug)]
pub struct Draft {
    /// The file, which loads as it is.
    pub text: String,
    /// How many endpoints it has, and how many of them have a key.
    pub summary: String,
    /// What its user should know, a line each.
    pub warnings: Vec<String>,
}

/// An operation, and what is known so far about the endpoint that it becomes.
struct DraftEndpoint<'a> {
    operation: &'a Operation,
    path: String,
    key: Option<&'a Key>,
    fate: Fate,
    no_key_reason: Option<String>,
}

/// What becomes of an operation.
#[derive(PartialEq)]
enum Fate {
    /// It is an endpoint, which also stands for this many later operations.
    Kept(usize),
    /// An earlier operation with the same method and template stands for it.
    Merged,
    /// It cannot be an endpoint, for this reason.
    LeftOut(String),
}

impl Draft {
    /// Drafts an endpoint for each operation of `api`. `url` replaces the document's server. If it
    /// has no path, the server's base path is added to it.
    ///
    /// # Errors
    ///
    /// If the draft would not load, as when it is too large.
    pub fn of(api: &Api, url: Option<&BaseUrl>) -> Result<Self, ConfigError> {
        let mut groups: IndexMap<Option<&Server>, Vec<DraftEndpoint<'_>>> = IndexMap::new();
        groups.insert(None, Vec::new());
        for operation in &api.operations {
            groups
                .entry(operation.server.as_ref())
                .or_default()
                .push(DraftEndpoint::new(operation));
        }
        groups.retain(|_, entries| !entries.is_empty() || api.operations.is_empty());

        let mut draft =
            Self { text: PREAMBLE.into(), summary: String::new(), warnings: Vec::new() };
        let name = slug(api.title.as_deref().unwrap_or_default());
        let main = url.cloned().or_else(|| api.servers.first()?.url.as_ref()?.parse().ok());
        let origin = main.and_then(|url| {
            format!("{}://{}", url.scheme(), url.authority()).parse::<BaseUrl>().ok()
        });
        for (index, (server, entries)) in groups.iter_mut().enumerate() {
            let name = if index == 0 { name.clone() } else { format!("{name}-{}", index + 1) };
            match server {
                // A relative server is on the same host as the rest.
                Some(server) => {
                    let origin = if server.url.is_none() { origin.as_ref() } else { None };
                    draft.upstream(&name, std::slice::from_ref(server), origin);
                }
                None => draft.upstream(&name, &api.servers, url),
            }
            check_routing(entries)?;
            check_hidden_segments(entries);
            entries.iter().for_each(|entry| draft.endpoint(entry));
        }
        if api.operations.is_empty() {
            draft.warnings.push("the document has no operations".into());
        }
        let routes =
            Routes::new(&file::from_bytes(draft.text.as_bytes(), Path::new("the draft"))?)?;
        let (mut kept, mut keyed) = (0, 0);
        for (upstream, entries) in routes.upstreams().iter().zip(groups.values()) {
            for (index, entry) in
                entries.iter().filter(|it| matches!(it.fate, Fate::Kept(_))).enumerate()
            {
                // A preset may give it a key that the document does not declare.
                let route = upstream.listed_route(index, &entry.operation.method);
                keyed += usize::from(
                    entry.key.is_some() || route.is_some_and(|it| it.safety == Safety::Key),
                );
                kept += 1;
            }
        }
        draft.summary = format!("{}, {keyed} with a key", plural(kept, "endpoint"));
        let merged = groups.values().flatten().filter(|entry| entry.fate == Fate::Merged).count();
        let left_out = api.operations.len() - kept - merged;
        for (count, fate) in [(merged, "merged with another"), (left_out, "left out")] {
            if count > 0 {
                draft.summary += &format!("; {} {fate}", plural(count, "operation"));
            }
        }
        Ok(draft)
    }

    fn set(&mut self, key: &str, value: &str) {
        self.text += &format!("{key} = {}\n", toml_string(value));
    }

    fn comment(&mut self, comment: &str) {
        self.text += &format!("# {}\n", one_line(comment));
    }

    fn upstream(&mut self, name: &str, servers: &[Server], given: Option<&BaseUrl>) {
        self.text += "\n[[upstream]]\n";
        self.set("name", name);
        let base_path = servers.first().map_or("", |server| &server.base_path);
        let mut urls = servers.iter().filter_map(|server| server.url.as_deref());
        let url = match given {
            Some(url) if url.path().is_empty() => Some(format!("{url}{base_path}")),
            Some(url) => Some(url.to_string()),
            None => urls.next().map(str::to_owned),
        };
        match url.filter(|url| url.parse::<BaseUrl>().is_ok() && !url.contains('{')) {
            Some(url) => {
                self.set("url", &url);
                let mut seen = HashSet::from([url.as_str()]);
                let others: Vec<_> = urls.filter(|other| seen.insert(other)).collect();
                others
                    .iter()
                    .for_each(|other| self.comment(&format!("url = {}", toml_string(other))));
                if given.is_none() && !others.is_empty() {
                    self.warnings.push(format!(
                        "the document lists {} servers, and the draft uses the first: {url}",
                        others.len() + 1
                    ));
                }
            }
            None => {
                self.comment(&format!(
                    "url = {}",
                    toml_string(&format!("https://HOST{base_path}"))
                ));
                self.warnings.push(format!(
                    "the document gives no absolute URL for `{name}`; set its `url`, or pass --url"
                ));
            }
        }
        if let Some(preset) = servers.first().and_then(vendors::preset_of) {
            self.set("preset", preset.as_str());
            self.warnings.push(format!(
                "`{name}` has the preset `{preset}`, for its host; `stormless check --explain` shows what that sets"
            ));
        }
        self.comment("listen = \"127.0.0.1:7400\"");
        self.text += "rewrite_urls = true\nbreaker = { timeouts = 3 }\n";
    }

    fn endpoint(&mut self, entry: &DraftEndpoint<'_>) {
        let Operation { method, summary, .. } = entry.operation;
        if entry.fate == Fate::Merged {
            return;
        }
        self.text.push('\n');
        if let Fate::LeftOut(refusal) = &entry.fate {
            let report = one_line(&format!("{} is left out, as it {refusal}", entry.name()));
            self.comment(&report);
            return self.warnings.push(report);
        }
        let by_method = Safety::of_method(method);
        self.text += "[[upstream.endpoint]]\n";
        self.set("method", method.as_str());
        self.set("path", &entry.path);
        if let Fate::Kept(merged @ 1..) = entry.fate {
            let (count, name) = (merged + 1, format!("`{method} {}`", entry.path));
            let example = summary.as_ref().map(|it| format!(", such as: {it}")).unwrap_or_default();
            self.set("effect", &format!("one of {count} operations{example}"));
            let report = one_line(&format!(
                "{name} stands for {count} operations, so its safety must fit the least safe of them"
            ));
            self.comment(&report);
            self.warnings.push(report);
        } else if let Some(summary) = summary {
            self.set("effect", summary);
        }
        if let Some(key) = entry.key {
            // A read keeps its safety. Declaring it a keyed write would turn its failures into
            // `unknown`.
            if by_method.is_write() {
                self.set("safety", Safety::Key.as_str());
            }
            self.text += &format!("key = {}\n", key_table(key));
        }
        if let Some(no_key_reason) = &entry.no_key_reason
            && by_method.is_write()
        {
            self.comment(&format!("No key is set: {no_key_reason}."));
            self.warnings
                .push(one_line(&format!("{} has no key set: {no_key_reason}", entry.name())));
        }
    }
}

impl<'a> DraftEndpoint<'a> {
    fn new(operation: &'a Operation) -> Self {
        Self {
            operation,
            path: template::from_openapi(&operation.path),
            key: operation.keys.first(),
            fate: Fate::Kept(0),
            no_key_reason: operation.possible_key.clone(),
        }
    }

    fn name(&self) -> String {
        let path = self.operation.path.split('?').next().unwrap_or_default();
        format!("`{} {path}`", self.operation.method)
    }

    fn endpoint(&self) -> Endpoint {
        Endpoint::new(self.operation.method.clone(), &self.path)
    }
}

/// Marks the entries that the router rejects or cannot tell from an earlier one, and removes the keys that would be unsafe.
///
/// Several operations can match one endpoint. It keeps its key only if all of them declare that
/// key, or a write without a key would be retried.
fn check_routing(entries: &mut [DraftEndpoint<'_>]) -> Result<(), ConfigError> {
    let endpoints: Vec<_> = entries.iter().map(DraftEndpoint::endpoint).collect();
    let (mut upstream, mut by_name) = (Upstream::named("draft"), HashMap::new());
    let mut by_shape = HashMap::<_, usize>::new();
    for (index, refusal) in routing::refusals(&endpoints).into_iter().enumerate() {
        let shape = (&entries[index].operation.method, template::shape(&entries[index].path));
        match (refusal, by_shape.get(&shape).copied()) {
            (None, _) => {
                let entry = &entries[index];
                by_shape.insert(shape, index);
                upstream = upstream.endpoint(entry.endpoint());
                by_name.insert(format!("{} {}", entry.operation.method, entry.path.trim()), index);
            }
            (Some(_), Some(first)) => {
                if let Fate::Kept(merged) = &mut entries[first].fate {
                    *merged += 1;
                }
                entries[index].fate = Fate::Merged;
            }
            (Some(refusal), None) => entries[index].fate = Fate::LeftOut(refusal),
        }
    }
    let routes = Routes::new(&Config::new().upstream(upstream))?;
    for index in 0..entries.len() {
        let entry = &entries[index];
        let (method, keys, name) = (&entry.operation.method, &entry.operation.keys, entry.name());
        let route = routes.upstream_named("draft").route(method, &template::sample(&entry.path));
        let Some(reached) = route.contract.name.as_deref().and_then(|name| by_name.get(name))
        else {
            continue;
        };
        let reached = &mut entries[*reached];
        if reached.key.take_if(|key| !keys.contains(key)).is_some() {
            reached.no_key_reason =
                Some(format!("{name} matches it too, and does not declare the same"));
        }
    }
    Ok(())
}

/// Removes the key of each spelled-out endpoint that a write without it might match. No sample can
/// show where the requests of an operation with hidden segments go, so they may go to any.
fn check_hidden_segments(entries: &mut [DraftEndpoint<'_>]) {
    // For each method: the first such operation, and each later one that lacks a key which all
    // before it declare.
    let mut hiding = HashMap::<_, Vec<(String, Vec<Key>)>>::new();
    for entry in entries.iter().filter(|entry| entry.operation.patterns.may_hide_segments) {
        let Operation { method, keys, .. } = entry.operation;
        let steps = hiding.entry(method).or_default();
        let before = steps.last().map(|(_, common)| common);
        let mut common = before.unwrap_or(keys).clone();
        common.retain(|key| keys.contains(key));
        if before != Some(&common) {
            steps.push((entry.name(), common));
        }
    }
    for entry in entries.iter_mut().filter(|entry| entry.operation.patterns.is_spelled_out) {
        let (Some(key), Some(steps)) = (entry.key, hiding.get(&entry.operation.method)) else {
            continue;
        };
        if let Some((name, _)) = steps.iter().find(|(_, common)| !common.contains(key)) {
            entry.key = None;
            entry.no_key_reason = Some(format!(
                "an operation without that key may match it, since a parameter may be several segments, as in {name}"
            ));
        }
    }
}

fn key_table(key: &Key) -> String {
    let mut fields = vec![match &key.carrier {
        Carrier::Header(name) => format!("header = {}", toml_string(name)),
        Carrier::Json(pointer) => format!("json = {}", toml_string(pointer)),
        Carrier::Form(name) => format!("form = {}", toml_string(name)),
    }];
    fields.extend(
        key.first_sent_header
            .iter()
            .map(|name| format!("first_sent_header = {}", toml_string(name))),
    );
    fields.extend(key.max_length.map(|length| format!("max_length = {length}")));
    format!("{{ {} }}", fields.join(", "))
}

/// A name for logs and metrics.
fn slug(title: &str) -> String {
    let words = title.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty());
    let slug: String = words.take(5).collect::<Vec<_>>().join("-").chars().take(60).collect();
    if slug.is_empty() { "api".into() } else { slug.to_lowercase() }
}

#[cfg(test)]
mod tests {
    use http::Method;
    use proptest::{
        collection::vec,
        prelude::any,
        sample::select,
        test_runner::{Config as Cases, RngSeed, TestRunner},
    };

    use super::*;

    fn post(path: &str, key: Option<Key>) -> Operation {
        Operation {
            method: Method::POST,
            path: path.into(),
            patterns: Default::default(),
            summary: None,
            keys: Vec::from_iter(key),
            possible_key: None,
            server: None,
        }
    }

    /// Drafts a POST for each path, with a key or without. Returns the paths that have none, and
    /// whose requests would be repeated all the same.
    fn wrongly_retried(paths: &[(String, bool)]) -> Vec<String> {
        let carrier = Carrier::Header("Idempotency-Key".into());
        let key = Key { carrier, max_length: None, first_sent_header: None };
        let operation = |(path, has_key): &(String, bool)| post(path, has_key.then(|| key.clone()));
        let operations = paths.iter().map(operation).collect();
        let api = Api { title: None, servers: Vec::new(), operations, warnings: Vec::new() };
        let config = Config::from_toml(&Draft::of(&api, None).unwrap().text).unwrap();
        let routes = Routes::new(&config).unwrap();
        let is_repeated = |path: &String| {
            let request = template::sample(&template::from_openapi(path));
            routes.upstreams()[0].route(&Method::POST, &request).safety != Safety::Never
        };
        let keyless = paths.iter().filter(|(_, has_key)| !has_key);
        keyless.map(|(path, _)| path.clone()).filter(is_repeated).collect()
    }

    #[test]
    fn no_path_aborts_a_draft_or_borrows_a_key() {
        let pieces = [
            "/", "/", "/", "a", "A", "é", "è", " ", "{x}", "{y}", "{z+}", "{", "}", "%7B", "%61",
            ".json", ":go", "..", ";v", "#f", "*",
        ];
        let paths = vec((vec(select(pieces.to_vec()), 0..5), any::<bool>()), 1..8);
        let cases = Cases {
            cases: 2000,
            rng_seed: RngSeed::Fixed(6),
            failure_persistence: None,
            ..Cases::default()
        };
        let outcome = TestRunner::new(cases).run(&paths, |paths| {
            let paths: Vec<_> =
                paths.iter().map(|(path, key)| (format!("/{}", path.concat()), *key)).collect();
            assert_eq!(wrongly_retried(&paths), [""; 0]);
            Ok(())
        });
        outcome.unwrap();
    }

    #[test]
    fn a_key_that_is_removed_names_the_operation_that_lacks_it() {
        let carrier = Carrier::Header("Idempotency-Key".into());
        let key = Key { carrier, max_length: None, first_sent_header: None };
        let operation = |(path, has_key): (&str, bool)| {
            let mut operation = post(path, has_key.then(|| key.clone()));
            operation.patterns.is_spelled_out = path == "/spelled";
            operation.patterns.may_hide_segments = path != "/spelled";
            operation
        };
        let operations = [("/spelled", true), ("/a/{x}", true), ("/b/{x}", false)].map(operation);
        let mut entries = operations.each_ref().map(DraftEndpoint::new);
        check_hidden_segments(&mut entries);
        assert!(entries[0].key.is_none());
        assert!(entries[0].no_key_reason.as_ref().unwrap().ends_with("`POST /b/{x}`"));
    }

    #[test]
    fn any_number_of_parameters_is_taken_or_reported() {
        for parameter in ["/{x}", "/%7Bx%7D"] {
            for number in 24..28 {
                assert_eq!(wrongly_retried(&[(parameter.repeat(number), false)]), [""; 0]);
            }
        }
    }
}
