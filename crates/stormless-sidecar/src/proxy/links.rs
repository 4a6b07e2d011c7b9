//! Maps the URLs in a response's headers from the upstream back to the proxy.

use http::{HeaderMap, HeaderValue, Request, Uri, header, uri::Authority};
use stormless_core::{
    config::url::BaseUrl,
    http::wire,
    routing::{Origin, path},
};

/// The mapping for one upstream.
pub(super) struct Links {
    url: BaseUrl,
    /// Without it, only a `Location` that starts with the base path is mapped.
    rewrites_urls: bool,
}

/// How one caller reaches the proxy.
pub(super) struct Entrance {
    host: Option<HeaderValue>,
}

impl Links {
    /// None if no URL would ever be mapped.
    pub(super) fn new(url: &BaseUrl, rewrites_urls: bool) -> Option<Self> {
        (rewrites_urls || !url.path().is_empty()).then(|| Self { url: url.clone(), rewrites_urls })
    }

    pub(super) fn entrance<B>(&self, request: &Request<B>) -> Entrance {
        let host = || crate::forward::callers_host(request.uri(), request.headers());
        Entrance { host: self.rewrites_urls.then(host).flatten() }
    }

    pub(super) fn rewrite(&self, headers: &mut HeaderMap, entrance: &Entrance) {
        let names = [header::LOCATION, header::CONTENT_LOCATION, header::LINK];
        for name in &names[..if self.rewrites_urls { 3 } else { 1 }] {
            if !wire::has(headers, name) {
                continue;
            }
            let header::Entry::Occupied(mut lines) = headers.entry(name) else { continue };
            for line in lines.iter_mut() {
                let mapped = str::from_utf8(line.as_bytes()).ok().and_then(|text| match *name {
                    header::LINK => Some(self.map_links(text, entrance)),
                    _ => self.map(text, entrance),
                });
                if let Some(Ok(mapped)) =
                    mapped.map(|text| HeaderValue::from_bytes(text.as_bytes()))
                {
                    *line = mapped;
                }
            }
        }
    }

    /// The proxy's URL for `url`, if that is under the upstream's.
    fn map(&self, url: &str, entrance: &Entrance) -> Option<String> {
        let (before_query, query) = url.split_at(url.find(['?', '#']).unwrap_or(url.len()));
        let (origin, whole_path) = match before_query.split_once("//") {
            Some((scheme, rest)) if !scheme.contains('/') => {
                let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                let scheme = scheme
                    .strip_suffix(':')
                    .or(scheme.is_empty().then(|| self.url.scheme().as_str()))?;
                let uri: Uri =
                    format!("{}://{authority}", scheme.to_ascii_lowercase()).parse().ok()?;
                let is_ours = uri.scheme() == Some(self.url.scheme())
                    && Origin::of_uri(&uri)?.is(Origin::of(&self.url));
                (is_ours && self.rewrites_urls).then_some((entrance.origin(), path))?
            }
            _ => before_query.starts_with('/').then_some((None, before_query))?,
        };
        let whole_path = if whole_path.is_empty() { "/" } else { whole_path };
        let below =
            path::below(whole_path, self.url.path()).filter(|rest| !path::climbs_out(rest))?;
        let below = if below.is_empty() { "/" } else { below };
        // Alone, a path that starts with two slashes would name another host.
        let start = origin.unwrap_or_else(|| match below.as_bytes() {
            [b'/', b'/' | b'\\', ..] => "/.".into(),
            _ => String::new(),
        });
        Some([&start, below, query].concat())
    }

    /// Maps each target of a `Link` header (RFC 8288). A quoted parameter may hold angle brackets too.
    fn map_links(&self, mut rest: &str, entrance: &Entrance) -> String {
        let (mut mapped, mut is_quoted, mut is_escaped) = (String::new(), false, false);
        while let Some(next) = rest.chars().next() {
            rest = &rest[next.len_utf8()..];
            mapped.push(next);
            is_quoted ^= next == '"' && !is_escaped;
            is_escaped = is_quoted && next == '\\' && !is_escaped;
            if next == '<' && !is_quoted {
                let (target, after) = rest.split_at(rest.find('>').unwrap_or(rest.len()));
                mapped += self.map(target, entrance).as_deref().unwrap_or(target);
                rest = after;
            }
        }
        mapped
    }
}

impl Entrance {
    fn origin(&self) -> Option<String> {
        let authority = Authority::try_from(self.host.as_ref()?.as_bytes()).ok()?;
        Some(format!("http://{authority}")).filter(|origin| !origin.contains('@'))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rewritten(rewrites_urls: bool, name: &'static str, value: &str) -> String {
        let links =
            Links::new(&"https://orders.example/v1".parse().unwrap(), rewrites_urls).unwrap();
        let request = Request::get("/").header("host", "localhost:7400").body(()).unwrap();
        let mut headers =
            HeaderMap::from_iter([(name.parse().unwrap(), value.as_bytes().try_into().unwrap())]);
        links.rewrite(&mut headers, &links.entrance(&request));
        String::from_utf8(headers[name].as_bytes().into()).unwrap()
    }

    #[test]
    fn only_urls_under_the_upstreams_are_mapped() {
        for (url, mapped) in [
            ("/v1/files/?a=/v1//b#c", "/files/?a=/v1//b#c"),
            ("/v1?page=2", "/?page=2"),
            ("/v1//evil.example/", "/.//evil.example/"),
            ("HTTPS://Orders.Example:443/v1/é", "http://localhost:7400/é"),
            ("//orders.example/v1/a", "http://localhost:7400/a"),
        ] {
            assert_eq!(rewritten(true, "location", url), mapped);
            let is_root_relative = url.starts_with("/v1");
            assert_eq!(
                rewritten(false, "location", url),
                if is_root_relative { mapped } else { url }
            );
        }
        for other in [
            "files/",
            "?a",
            "/v10/a",
            "/v1/../admin",
            "//v1/a",
            "http://orders.example/v1/a",
            "https://orders.example.evil/v1/a",
            "https://orders.example:444/v1/a",
            "https://orders.example@evil.example/v1/a",
            "ftp://orders.example:443/v1/a",
            "",
        ] {
            assert_eq!(rewritten(true, "location", other), other);
        }
    }

    #[test]
    fn each_target_of_a_link_is_mapped_and_its_parameters_are_not() {
        let line =
            r#"<https://orders.example/v1/a?x=1,2>; title="\" </v1/no>", </v1/b>; rel=next, <"#;
        let mapped = r#"<http://localhost:7400/a?x=1,2>; title="\" </v1/no>", </b>; rel=next, <"#;
        assert_eq!(
            (&*rewritten(true, "link", line), &*rewritten(false, "link", line)),
            (mapped, line)
        );
    }
}
