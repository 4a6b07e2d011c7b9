//! An upstream's base URL.

use std::{fmt, str::FromStr};

use http::{
    Uri,
    uri::{Authority, Scheme},
};

use crate::ConfigError;

/// An upstream's URL. `Display` and `Debug` leave out the user and password.
#[derive(Clone, PartialEq, Eq)]
pub struct BaseUrl {
    scheme: Scheme,
    authority: Authority,
    /// Parts of `authority`, which would parse itself again for each request.
    host: Box<str>,
    port: u16,
    path: String,
    userinfo: Option<String>,
}

impl BaseUrl {
    /// `http` or `https`.
    pub fn scheme(&self) -> &Scheme {
        &self.scheme
    }

    /// Whether the scheme is `https`.
    pub fn is_tls(&self) -> bool {
        self.scheme == Scheme::HTTPS
    }

    /// The host, and the port unless it is the scheme's default.
    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// The port, given or implied.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The host alone.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The base path: empty, or with a slash at its start and none at its end.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The `user:password` part, still percent-encoded.
    pub fn userinfo(&self) -> Option<&str> {
        self.userinfo.as_deref()
    }
}

/// A base URL's text for a log. Its path is left out, since a webhook's is its secret.
pub fn without_path(url: &str) -> String {
    match url.match_indices('/').nth(2) {
        Some((at, _)) => format!("{}/…", &url[..at]),
        None => url.into(),
    }
}

/// The port that a URL means when it names none.
pub const fn default_port(tls: bool) -> u16 {
    if tls { 443 } else { 80 }
}

impl FromStr for BaseUrl {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let invalid = || {
            ConfigError::new(
                "the URL is not valid; expected one like \"https://orders.example/v1\"",
            )
        };
        let text = text.trim();
        let scheme = match text
            .split_once("://")
            .map(|(scheme, _)| scheme.to_ascii_lowercase())
            .as_deref()
        {
            Some("http") => Scheme::HTTP,
            Some("https") => Scheme::HTTPS,
            _ => return Err(ConfigError::new("the URL must start with http:// or https://")),
        };
        if text.contains(['?', '#']) {
            return Err(ConfigError::new("an upstream's URL cannot have a query or a fragment"));
        }
        let uri: Uri = text.parse().map_err(|_| invalid())?;
        let whole = uri.authority().ok_or_else(invalid)?;
        let (userinfo, address) = match whole.as_str().rsplit_once('@') {
            Some((userinfo, address)) => (Some(userinfo.to_owned()), address),
            None => (None, whole.as_str()),
        };
        let host = whole.host().to_ascii_lowercase();
        let port = match address.get(host.len()..).ok_or_else(invalid)? {
            "" => None,
            port => Some(
                port.strip_prefix(':')
                    .and_then(|digits| digits.parse::<u16>().ok())
                    .filter(|port| *port > 0)
                    .ok_or_else(|| ConfigError::new("the URL's port must be from 1 to 65535"))?,
            ),
        };
        if host.is_empty() {
            return Err(invalid());
        }
        let authority = match port.filter(|port| *port != default_port(scheme == Scheme::HTTPS)) {
            Some(port) => format!("{host}:{port}"),
            None => host.clone(),
        };
        Ok(Self {
            host: host.into(),
            port: port.unwrap_or(default_port(scheme == Scheme::HTTPS)),
            scheme,
            authority: authority.parse().map_err(|_| invalid())?,
            path: uri.path().trim_end_matches('/').to_owned(),
            userinfo,
        })
    }
}

impl fmt::Display for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}{}", self.scheme, self.authority, self.path)
    }
}

impl fmt::Debug for BaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_in_one_spelling_and_shown_without_credentials() {
        for (text, shown) in [
            (" HTTPS://Orders.Example:443/v1// ", "https://orders.example/v1"),
            ("http://ann:hunter2@[::1]:8080/", "http://[::1]:8080"),
        ] {
            assert_eq!(format!("{:?}", text.parse::<BaseUrl>().unwrap()), shown);
        }
    }

    #[test]
    fn bad_urls_are_refused_without_being_repeated() {
        for text in [
            "hunter2.example",
            "ftp://hunter2.example",
            "http://",
            "http://:80",
            "http://a:hunter2",
            "http://a:99999/hunter2",
            "http://a/?hunter2",
            "http://a b/hunter2",
        ] {
            let error = text.parse::<BaseUrl>().unwrap_err();
            assert!(!format!("{error} {error:?}").contains("hunter2"), "{text}");
        }
    }
}
