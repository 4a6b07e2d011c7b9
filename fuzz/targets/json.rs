//! The JSON scanner, against serde_json. The lines are a pointer, a value to put there, and a document.

#![no_main]

use serde_json::Value as Json;
use stormless_core::http::json::{Pointer, Value};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let [place, value, document] = input.splitn(3, '\n').collect::<Vec<_>>()[..] else { return };
    let Ok(pointer) = place.parse::<Pointer>() else { return };
    let (found, filled) =
        (pointer.read(document.as_bytes()), pointer.fill(document.as_bytes(), value));
    assert_eq!(filled.is_some(), found == Value::Vacant);
    if let Some(filled) = filled.as_ref().filter(|_| !value.is_empty()) {
        assert_eq!(pointer.read(filled), Value::Text(value.into()));
    }

    let Ok(theirs) = serde_json::from_str::<Json>(document) else { return };
    match (found, theirs.pointer(place)) {
        (Value::Text(ours), theirs) => assert_eq!(theirs, Some(&ours.into())),
        (Value::Number(ours), theirs) => assert_eq!(theirs, Some(&ours.parse().unwrap())),
        (Value::Vacant, theirs) => assert!(theirs.is_none_or(|it| it.is_null() || it == "")),
        (Value::Unusable, _) => {}
    }
    // serde_json stops at a depth of its own.
    if let Some(filled) = filled.filter(|_| place.matches('/').count() < 100) {
        let filled: Json = serde_json::from_slice(&filled).unwrap();
        assert_eq!(filled.pointer(place), Some(&value.into()));
    }
});
