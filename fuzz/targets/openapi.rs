//! An OpenAPI document in two files, one on each line, and the draft that is made from it.

#![no_main]

use std::{fs, path::Path};

use serde_json::Value;
use stormless_inventory::{draft::Draft, openapi};

const FILES: [&str; 2] = ["a.json", "b.json"];
const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/openapi");

/// A reference may name any file on the machine, so each is kept to the folder.
fn confine(value: &mut Value) {
    if let Some(Value::String(reference)) = value.get_mut("$ref") {
        let (file, fragment) = reference.split_once('#').unwrap_or((reference, ""));
        let is_own = FILES.contains(&file.trim_start_matches("./"));
        let file = if is_own || file.is_empty() { file } else { "missing.json" };
        *reference = format!("{file}#{fragment}");
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(confine),
        Value::Object(members) => members.values_mut().for_each(confine),
        _ => {}
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    fs::create_dir_all(FOLDER).unwrap();
    let paths = FILES.map(|name| Path::new(FOLDER).join(name));
    if input.iter().any(|byte| b"$\\".contains(byte)) {
        let mut lines = input.splitn(2, |byte| *byte == b'\n');
        for path in &paths {
            let Ok(mut document) = serde_json::from_slice(lines.next().unwrap_or(b"{}")) else {
                return;
            };
            confine(&mut document);
            fs::write(path, document.to_string()).unwrap();
        }
    } else {
        // It cannot spell `$ref`, so it may be anything, such as YAML.
        fs::write(&paths[0], input).unwrap();
    }
    if let Ok(api) = openapi::load(&paths[0]) {
        Draft::of(&api, None).expect("the draft does not load");
    }
});
