//! A status check's path. The lines are the template, a key, the parameter `id`, and a body.

#![no_main]

use percent_encoding::percent_decode_str;
use stormless_core::config::{Template, Values};

libfuzzer_sys::fuzz_target!(|input: &str| {
    let [text, key, id, body] = input.splitn(4, '\n').collect::<Vec<_>>()[..] else { return };
    let Ok(template) = text.parse::<Template>() else { return };
    assert!(!template.to_string().contains(|c: char| c.is_ascii_control()));
    // The router gives a parameter only what one segment of a path can hold.
    let parameters = [("id".to_owned(), id.replace(['/', '?', '#'], ""))];
    let values = Values { parameters: &parameters, key: Some(key), body: body.as_bytes() };
    let Ok(target) = template.fill("/v1", &values) else { return };

    assert!(target.path().starts_with("/v1/"));
    assert!(target.path().split('/').all(|segment| !percent_decode_str(segment).eq(*b"..")));
    // No value adds a segment, a query or a field of one. The base and the start have a slash each.
    for (mark, own) in [('/', 2), ('?', 0)] {
        assert!(target.as_str().matches(mark).count() <= text.matches(mark).count() + own);
    }
    assert!(target.query().unwrap_or_default().matches('&').count() <= text.matches('&').count());
});
