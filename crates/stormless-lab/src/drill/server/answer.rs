//! Tells from two answers whether they speak of one write.

use std::collections::BTreeSet;

use http::{HeaderMap, header};
use serde_json::Value;

/// Fields with these words in their names identify a request, and not what it made.
const PER_REQUEST: [&str; 4] = ["request", "trace", "correlation", "span"];

/// What of an answer could identify its write.
#[derive(Clone, Debug, Default)]
pub(super) struct Answer {
    /// `Location`, and JSON fields that are named like an id.
    ids: BTreeSet<String>,
    body: String,
    pub says_replayed: bool,
}

/// The part of an answer that differs between two writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Witness {
    Ids,
    Body,
}

impl Answer {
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

impl Witness {
    /// Learns from the answers to two separate writes.
    pub fn between(first: &Answer, second: &Answer) -> Option<Self> {
        [Self::Ids, Self::Body].into_iter().find(|witness| witness.writes([first, second]) == 2)
    }

    /// How many writes these answers speak of.
    pub fn writes<'a>(self, answers: impl IntoIterator<Item = &'a Answer>) -> usize {
        let answers = answers.into_iter();
        match self {
            Self::Ids => answers.map(|answer| &answer.ids).collect::<BTreeSet<_>>().len(),
            Self::Body => answers.map(|answer| &answer.body).collect::<BTreeSet<_>>().len(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(body: &str, key: &str) -> Answer {
        Answer::new(&HeaderMap::new(), body.as_bytes(), key)
    }

    #[test]
    fn an_id_counts_and_what_changes_with_each_request_does_not() {
        let first = answer(r#"{"order":{"id":1},"requestId":"a","time":1}"#, "k1");
        let replay = answer(r#"{"time":2,"requestId":"b","order":{"id":1}}"#, "k1");
        let second = answer(r#"{"order":{"id":2},"requestId":"c","time":2}"#, "k2");
        let witness = Witness::between(&first, &second).unwrap();
        assert_eq!((witness, witness.writes([&first, &replay])), (Witness::Ids, 1));
    }

    #[test]
    fn answers_that_differ_only_by_their_key_tell_nothing() {
        let between = |a, b| Witness::between(&answer(a, "k1"), &answer(b, "k2"));
        assert_eq!(between(r#"{"key_id":"k1"}"#, r#"{"key_id":"k2"}"#), None);
        assert_eq!(between("order 1", "order 2"), Some(Witness::Body));
    }
}
