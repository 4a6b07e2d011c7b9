//! Finds the idempotency key that an operation declares.
//!
//! Only a name settles that something is a key. A description that speaks of idempotency may as
//! well deny it, so it earns a lead for a person to follow, and no more.

use std::collections::HashMap;

use http::HeaderName;
use indexmap::IndexMap;
use stormless_core::{__private::KeyTermsInternals, KeyTerms, http::wire};

use super::{Carrier, Key, Problem, files::Files, tree::Id};

/// The deepest nesting of `allOf`, `oneOf` and `anyOf`.
const MAX_COMPOSITION: usize = 100;
const FIRST_SENT: &str = "Repeatability-First-Sent";

/// What an operation, or a part of it, says about keys.
#[derive(Clone, Default)]
pub(super) struct Found {
    /// The best first.
    pub keys: Vec<Key>,
    /// Something that may be a key, and why it was not taken for one.
    pub lead: Option<String>,
    /// What one part of a schema rules out, whatever another part says.
    ruled_out: Vec<Carrier>,
}

impl Found {
    fn add(&mut self, other: Self) {
        // No operation has more than a few, so the limits only bound the work on an absurd one.
        for key in other.keys {
            if let Some(known) = self.keys.iter_mut().find(|known| known.carrier == key.carrier) {
                known.max_length = known.max_length.into_iter().chain(key.max_length).min();
            } else if self.keys.len() < 8 {
                self.keys.push(key);
            }
        }
        self.ruled_out.extend(other.ruled_out);
        self.keys.retain(|key| !self.ruled_out.contains(&key.carrier));
        self.ruled_out.truncate(8);
        self.lead = self.lead.take().or(other.lead);
    }

    fn has(&self, key: &Key) -> bool {
        self.keys.iter().any(|known| known.carrier == key.carrier)
    }

    fn lead(lead: String) -> Self {
        Self { lead: Some(lead), ..Self::default() }
    }

    /// What holds for a request that may take any of several forms: the keys that all of them have.
    fn in_all(forms: Vec<Self>) -> Self {
        let mut found = Self::default();
        forms.iter().for_each(|form| found.add(form.clone()));
        let had_keys = !found.keys.is_empty();
        found.keys.retain(|key| forms.iter().all(|form| form.has(key)));
        if had_keys && found.keys.is_empty() {
            found.lead = Some("only some forms of the body have a key".into());
        }
        found
    }
}

/// Looks for keys, and remembers what each schema holds.
pub(super) struct Finder {
    root: Id,
    schemas: HashMap<Id, Found>,
}

impl Finder {
    pub fn new(root: Id) -> Self {
        Self { root, schemas: HashMap::new() }
    }

    /// The keys of `operation`, which is in the path item `item`.
    pub fn find(&mut self, files: &mut Files, item: Id, operation: Id) -> Result<Found, Problem> {
        // An operation's parameter replaces the path's of the same name.
        let mut parameters = IndexMap::new();
        for owner in [item, operation] {
            for parameter in files.items(owner, "parameters")? {
                let place = files.text(parameter, "in")?.unwrap_or_default().to_ascii_lowercase();
                let name = files.text(parameter, "name")?.unwrap_or_default();
                parameters.insert((place, name.to_ascii_lowercase()), (name, parameter));
            }
        }
        let first_sent = parameters.get(&("header".to_owned(), FIRST_SENT.to_ascii_lowercase()));
        let first_sent = first_sent.map_or(FIRST_SENT, |(name, _)| name);
        let (mut found, mut body) = (Found::default(), Found::default());
        for ((place, lower), (name, parameter)) in &parameters {
            let name = &**name;
            match place.as_str() {
                "header" if lower.parse::<HeaderName>().is_ok_and(|name| wire::can_carry_key(&name)) => {
                    let mut header = candidate(files, *parameter, name, Carrier::Header(name.into()))?;
                    // The standard requires the two together, whether or not both are listed.
                    for key in header.keys.iter_mut().filter(|_| lower == "repeatability-request-id") {
                        key.first_sent_header = Some(first_sent.into());
                    }
                    found.add(header);
                }
                "body" if consumes_json(files, self.root, operation)? => {
                    if let Some(schema) = files.get(*parameter, "schema")? {
                        body = self.in_schema(files, schema, 0)?;
                    }
                }
                "query" | "formdata" | "cookie" if names_a_key(name) => found.add(Found::lead(
                    format!("`{name}` is in neither a header nor a JSON body, where stormless can put a key"),
                )),
                "path" | "query" | "formdata" | "cookie" | "header" | "body" => {}
                _ if names_a_key(name) => {
                    found.add(Found::lead(format!("the `in` of `{name}` is missing or not known")));
                }
                _ => {}
            }
        }
        found.add(body);
        if let Some(body) = files.get(operation, "requestBody")? {
            found.add(self.in_body(files, body)?);
        }
        Ok(found)
    }

    fn in_body(&mut self, files: &mut Files, body: Id) -> Result<Found, Problem> {
        let (mut json, mut other) = (Vec::new(), Found::default());
        for (media_type, content) in files.entries_at(body, "content")? {
            let Some(schema) = files.get(content, "schema")? else { continue };
            let found = self.in_schema(files, schema, 0)?;
            if is_json(&media_type) {
                json.push(found);
            } else if !found.keys.is_empty() {
                other = Found::lead("the body has a key, but is not JSON".into());
            }
        }
        let mut found = Found::in_all(json);
        found.add(other);
        Ok(found)
    }

    /// Only the body's own fields count. A key deeper down belongs to something that the request
    /// merely mentions.
    fn in_schema(&mut self, files: &mut Files, schema: Id, depth: usize) -> Result<Found, Problem> {
        if depth > MAX_COMPOSITION {
            let problem = format!(
                "schemas are composed more than {MAX_COMPOSITION} deep, which is the limit"
            );
            return Err(files.problem(schema, &problem));
        }
        if let Some(known) = self.schemas.get(&schema) {
            return Ok(known.clone());
        }
        // A schema that includes itself finds this, and adds nothing.
        self.schemas.insert(schema, Found::default());
        let mut found = Found::default();
        for (name, field) in files.entries_at(schema, "properties")? {
            let pointer = format!("/{}", name.replace('~', "~0").replace('/', "~1"));
            found.add(candidate(files, field, &name, Carrier::Json(pointer))?);
        }
        for part in files.items(schema, "allOf")? {
            found.add(self.in_schema(files, part, depth + 1)?);
        }
        for choice in ["oneOf", "anyOf"] {
            let mut forms = Vec::new();
            for form in files.items(schema, choice)? {
                // This is how an optional body is written.
                if files.text(form, "type")?.as_deref() != Some("null") {
                    forms.push(self.in_schema(files, form, depth + 1)?);
                }
            }
            found.add(Found::in_all(forms));
        }
        self.schemas.insert(schema, found.clone());
        Ok(found)
    }
}

/// Judges the parameter or the field `node`.
fn candidate(files: &mut Files, node: Id, name: &str, carrier: Carrier) -> Result<Found, Problem> {
    if !names_a_key(name) {
        let plain = letters(name);
        let could_be =
            ["token", "requestid", "key", "nonce"].iter().any(|end| plain.ends_with(end));
        let description = if could_be { files.text(node, "description")? } else { None };
        return Ok(match description.filter(|text| text.to_lowercase().contains("idempoten")) {
            Some(_) => Found::lead(format!("the description of `{name}` speaks of idempotency")),
            None => Found::default(),
        });
    }
    // A body often names other things' keys, as a refund does its payment's.
    let owner = letters(name).split("idempoten").next().unwrap_or_default().to_owned();
    if matches!(carrier, Carrier::Json(_)) && !matches!(&*owner, "" | "x" | "client" | "request") {
        return Ok(Found::lead(format!("`{name}` may be another request's key")));
    }
    let schema = files.get(node, "schema")?.unwrap_or(node);
    let mut parts = vec![node, schema];
    for composition in ["allOf", "anyOf", "oneOf"] {
        parts.extend(files.items(schema, composition)?);
    }
    let mut max_length = None;
    for part in parts {
        let stated = files.text(part, "maxLength")?.and_then(|length| length.parse().ok());
        max_length = max_length.into_iter().chain(stated).min();
        let is_short = max_length.is_some_and(|length| length < KeyTerms::MIN_LENGTH);
        if let Some(objection) =
            objection(files, part)?.or(is_short.then_some("is too short to be unique"))
        {
            return Ok(Found {
                ruled_out: vec![carrier],
                ..Found::lead(format!("`{name}` {objection}"))
            });
        }
    }
    Ok(Found {
        keys: vec![Key { carrier, max_length, first_sent_header: None }],
        ..Found::default()
    })
}

/// Why what `part` describes cannot hold a key. Being optional is no reason.
fn objection(files: &mut Files, part: Id) -> Result<Option<&'static str>, Problem> {
    for (flag, objection) in [("readOnly", "is read-only"), ("deprecated", "is deprecated")] {
        if files.text(part, flag)?.is_some_and(|text| text.eq_ignore_ascii_case("true")) {
            return Ok(Some(objection));
        }
    }
    let mut kinds = Vec::from_iter(files.text(part, "type")?);
    for kind in files.items(part, "type")? {
        kinds.extend(files.as_text(kind)?);
    }
    Ok(kinds.iter().any(|kind| !matches!(&**kind, "string" | "null")).then_some("is not a string"))
}

fn letters(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// Whether `name` can only be that of this request's idempotency key.
fn names_a_key(name: &str) -> bool {
    let name = letters(name);
    let Some((before, after)) = name.split_once("idempoten") else {
        return matches!(name.as_str(), "paypalrequestid" | "repeatabilityrequestid");
    };
    let is_anothers = ["original", "parent", "previous", "prior", "related", "source", "target"]
        .iter()
        .any(|word| before.contains(word));
    let noun = ["cy", "ce", "t"].iter().find_map(|ending| after.strip_prefix(ending));
    let is_noun = |noun| {
        matches!(
            noun,
            "key" | "token" | "id" | "uuid" | "guid" | "reference" | "requestid" | "clienttoken"
        )
    };
    !is_anothers && noun.is_some_and(is_noun)
}

fn is_json(media_type: &str) -> bool {
    let essence = media_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
    essence.ends_with("/json") || essence.ends_with("+json") || essence == "*/*"
}

/// Swagger 2.0 lists a body's media types apart from its schema. None stated is taken for JSON.
fn consumes_json(files: &mut Files, root: Id, operation: Id) -> Result<bool, Problem> {
    let mut listed = files.items(operation, "consumes")?;
    if listed.is_empty() {
        listed = files.items(root, "consumes")?;
    }
    let mut is_listed = listed.is_empty();
    for media_type in listed {
        is_listed |= files.as_text(media_type)?.is_some_and(|text| is_json(&text));
    }
    Ok(is_listed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_name_is_a_keys() {
        for name in [
            "IDEMPOTENCY-KEY",
            "X-Idempotency-Key",
            "Cko-Idempotency-Key",
            "X-idempotence-uuid",
            "paypal-request-id",
            "Repeatability-Request-ID",
            "idempotencyKey",
            "IdempotencyToken",
        ] {
            assert!(names_a_key(name), "{name}");
        }
        for name in [
            "X-Request-Id",
            "x-ms-client-request-id",
            "Idempotent-Replayed",
            "Idempotency-Key-Expiry",
            "Repeatability-Client-ID",
            "is_idempotent",
            "original_idempotency_key",
            "X-Api-Key",
        ] {
            assert!(!names_a_key(name), "{name}");
        }
    }
}
