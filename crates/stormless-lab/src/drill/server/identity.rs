//! Decides from two responses whether they describe the same write.

use std::collections::BTreeSet;

use http::{HeaderMap, header};
use serde_json::Value;

/// Fields with these words in their names identify a request, and not the resource that it created.
const PER_REQUEST: [&str; 4] = ["request", "trace", "correlation", "span"];

/// The parts of a response that could identify its write.
#[derive(Clone, Debug, Default)]
pub(super) struct ResponseIdentity {
    /// `Location`, and JSON fields that are named like an id.
    ids: BTreeSet<String>,
    body: String,
    pub says_replayed: bool,
}

/// The part of a response that differs between two writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Discriminator {
    Ids,
    Body,
}

impl ResponseIdentity {
    /// An echo of `key` is left out: it would make two writes under one key look like one.
    pub fn new(headers: &HeaderMap, body: &[u8], key: &str) -> Self {
        let text = |bytes| String::from_utf8_lossy(bytes).replace(key, "");
        let mut ids: BTreeSet<_> =
            headers.get(header::LOCATION).map(|place| text(place.as_bytes())).into_iter().collect();
        let mut body = text(body);
        if let Ok(mut json) = serde_json::from_str::<Value>(&body) {
            json.sort_all_objects();
            collect_ids("", &json, &mut ids);
            body = json.to_string();
        }
        let says_replayed = headers.iter().any(|(name, value)| {
            name.as_str().contains("replay") && value.as_bytes().eq_ignore_ascii_case(b"true")
        });
        Self { ids, body, says_replayed }
    }
}

fn collect_ids(name: &str, value: &Value, ids: &mut BTreeSet<String>) {
    let lower = name.to_ascii_lowercase();
    let is_id = ["id", "uuid"].contains(&&*lower)
        || ["_id", "Id", "ID"].iter().any(|end| name.ends_with(end));
    match value {
        _ if PER_REQUEST.iter().any(|word| lower.contains(word)) => {}
        Value::Object(fields) => {
            fields.iter().for_each(|(name, value)| collect_ids(name, value, ids))
        }
        Value::Array(items) => items.iter().for_each(|item| collect_ids(name, item, ids)),
        _ if is_id => drop(ids.insert(format!("{name}={value}"))),
        _ => {}
    }
}

impl Discriminator {
    /// Finds what differs between the responses to two separate writes, if anything does.
    pub fn between(first: &ResponseIdentity, second: &ResponseIdentity) -> Option<Self> {
        [Self::Ids, Self::Body]
            .into_iter()
            .find(|discriminator| discriminator.writes([first, second]) == 2)
    }

    /// How many distinct writes these responses describe.
    pub fn writes<'a>(self, responses: impl IntoIterator<Item = &'a ResponseIdentity>) -> usize {
        let responses = responses.into_iter();
        match self {
            Self::Ids => responses.map(|identity| &identity.ids).collect::<BTreeSet<_>>().len(),
            Self::Body => responses.map(|identity| &identity.body).collect::<BTreeSet<_>>().len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(body: &str, key: &str) -> ResponseIdentity {
        ResponseIdentity::new(&HeaderMap::new(), body.as_bytes(), key)
    }

    #[test]
    fn an_id_counts_and_what_changes_with_each_request_does_not() {
        let first = identity(r#"{"order":{"id":1},"requestId":"a","time":1}"#, "k1");
        let replay = identity(r#"{"time":2,"requestId":"b","order":{"id":1}}"#, "k1");
        let second = identity(r#"{"order":{"id":2},"requestId":"c","time":2}"#, "k2");
        let discriminator = Discriminator::between(&first, &second).unwrap();
        assert_eq!(
            (discriminator, discriminator.writes([&first, &replay])),
            (Discriminator::Ids, 1)
        );
    }

    #[test]
    fn answers_that_differ_only_by_their_key_tell_nothing() {
        let between = |a, b| Discriminator::between(&identity(a, "k1"), &identity(b, "k2"));
        assert_eq!(between(r#"{"key_id":"k1"}"#, r#"{"key_id":"k2"}"#), None);
        assert_eq!(between("order 1", "order 2"), Some(Discriminator::Body));
    }
}
