//! A file as it is written, side by side with what the engine makes of it.

use std::path::Path;

use http::Method;
use stormless_core::{
    __private::PresetInternals,
    ConfigError, Preset,
    config::file::{Clash, Node, SpannedConfig, values::MethodName},
    routing::{ResolvedUpstream, Route, Routes},
};

/// A `stormless.toml`, read for an audit.
#[derive(Debug)]
pub struct Inventory {
    pub(super) file: SpannedConfig,
    pub(super) routes: Routes,
    pub(super) clashes: Vec<Clash>,
    presets: Vec<(Preset, SpannedConfig)>,
}

/// One endpoint.
pub(super) struct Entry<'a> {
    pub method: Method,
    pub path: &'a Node,
    pub table: &'a Node,
    pub route: Route<'a>,
    pub layers: Layers<'a>,
}

/// The tables that may state a value for a request, the one that wins first.
pub(super) struct Layers<'a> {
    pub file: &'a SpannedConfig,
    tables: Vec<(Layer, &'a Node)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layer {
    Endpoint,
    Upstream,
    Policy,
    Preset(Preset),
}

impl Inventory {
    /// Reads the bytes of the file at `path`.
    ///
    /// # Errors
    ///
    /// Whatever would keep the engine from loading it, but for endpoints that clash.
    pub fn read(bytes: &[u8], path: &Path) -> Result<Self, ConfigError> {
        let file = SpannedConfig::read(bytes, path)?;
        let (routes, clashes) = file.routes()?;
        let read =
            |preset: Preset| Ok((preset, SpannedConfig::read(preset.text().as_bytes(), path)?));
        let presets = Preset::ALL.into_iter().map(read).collect::<Result<_, ConfigError>>()?;
        Ok(Self { file, routes, clashes, presets })
    }

    /// The table of `site`, unless it stands for the unlisted upstreams.
    pub(super) fn table_of(&self, site: &ResolvedUpstream) -> Option<&Node> {
        self.file.root().list("upstream").get(site.index?)
    }

    /// The endpoints of `site` that are in force.
    pub(super) fn entries_of<'a>(
        &'a self,
        site: &'a ResolvedUpstream,
    ) -> impl Iterator<Item = Entry<'a>> {
        let tables = self.table_of(site).map_or(&[][..], |upstream| upstream.list("endpoint"));
        let in_force = tables.iter().enumerate().filter(move |(index, _)| {
            let place = (site.index, *index);
            self.clashes
                .binary_search_by_key(&place, |it| (Some(it.upstream), it.endpoint))
                .is_err()
        });
        in_force.enumerate().filter_map(move |(index, (_, table))| {
            let method = method_of(table)?;
            Some(Entry {
                path: table.get("path")?,
                table,
                route: site.listed_route(index, &method)?,
                layers: self.layers(site, Some(&method), Some(table)),
                method,
            })
        })
    }

    /// Whether an endpoint that was left out clashes with `entry`, and may be the one that is right.
    pub(super) fn is_contested(&self, entry: &Entry<'_>) -> bool {
        let (site, named) =
            (entry.route.upstream, format!("`{}`", entry.template()).to_lowercase());
        let tables = self.table_of(site).map_or(&[][..], |upstream| upstream.list("endpoint"));
        self.clashes.iter().any(|clash| {
            Some(clash.upstream) == site.index
                && clash.reason.to_lowercase().contains(&named)
                && tables.get(clash.endpoint).and_then(method_of).as_ref() == Some(&entry.method)
        })
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.routes.upstreams().iter().flat_map(|site| self.entries_of(site))
    }

    pub(super) fn layers<'a>(
        &'a self,
        site: &ResolvedUpstream,
        method: Option<&Method>,
        endpoint: Option<&'a Node>,
    ) -> Layers<'a> {
        let upstream = self.table_of(site);
        let mut tables = Vec::from_iter(endpoint.map(|table| (Layer::Endpoint, table)));
        let named = upstream.and_then(|table| table.get("preset")?.text().parse::<Preset>().ok());
        let preset = self.presets.iter().find(|(preset, _)| Some(*preset) == named);
        let preset = preset.and_then(|(preset, file)| {
            Some((Layer::Preset(*preset), file.root().list("upstream").first()?))
        });
        tables.extend(preset.and_then(|(layer, table)| {
            let mut endpoints = table.list("endpoint").iter();
            Some((layer, endpoints.find(|endpoint| method_of(endpoint).as_ref() == method)?))
        }));
        tables.extend(upstream.map(|table| (Layer::Upstream, table)));
        tables.push((Layer::Policy, self.file.root()));
        tables.extend(preset);
        Layers { file: &self.file, tables }
    }
}

pub(super) fn method_of(endpoint: &Node) -> Option<Method> {
    Some(endpoint.get("method")?.text().parse::<MethodName>().ok()?.0)
}

/// What the file says at `key` for its readers, unless that is nothing, or only a promise to say
/// it later.
pub(super) fn prose<'a>(table: &'a Node, key: &str) -> Option<&'a str> {
    let text = table.get(key)?.text().trim();
    let word = text
        .split(|c: char| !c.is_alphanumeric())
        .find(|word| !word.is_empty())
        .unwrap_or_default();
    // "Todo list service" is an owner.
    let is_whole = word.len() == text.trim_matches(|c: char| c.is_ascii_punctuation()).len();
    let is_marked = is_whole || word == word.to_uppercase() || text.contains(&format!("{word}:"));
    let is_placeholder =
        is_marked && ["", "todo", "tbd", "fixme"].iter().any(|it| word.eq_ignore_ascii_case(it));
    (!is_placeholder).then_some(text)
}

impl Entry<'_> {
    /// Its method and its path.
    pub fn name(&self) -> &str {
        self.route.contract.name.as_deref().unwrap_or_default()
    }

    /// Its path, as the router has it.
    pub fn template(&self) -> &str {
        self.name().split_once(' ').map_or("", |(_, path)| path)
    }

    /// What tells it from every other endpoint of the file.
    pub fn id(&self) -> usize {
        self.table.span().start
    }
}

impl<'a> Layers<'a> {
    /// The winning value at `path`, such as `policy.deadline`.
    pub fn find(&self, path: &str) -> Option<(Layer, &'a Node)> {
        self.tables.iter().find_map(|(layer, table)| Some((*layer, table.get(path)?)))
    }

    /// Of the values at `paths` that the user's own file states, the one in the nearest layer.
    pub fn own(&self, paths: &[&str]) -> Option<&'a Node> {
        let mut own = self.tables.iter().filter(|(layer, _)| !matches!(layer, Layer::Preset(_)));
        own.find_map(|(_, table)| paths.iter().find_map(|path| table.get(path)))
    }

    /// What the preset says at `path`, whether or not that wins.
    pub fn in_preset(&self, path: &str) -> Option<&'a Node> {
        let mut preset = self.tables.iter().filter(|(layer, _)| matches!(layer, Layer::Preset(_)));
        preset.find_map(|(_, table)| table.get(path))
    }
}
