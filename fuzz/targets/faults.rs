//! The values of `stormless faults --script` and `--random`.

#![no_main]

#[path = "../../crates/stormless-cli/src/faults/words.rs"]
mod words;

use stormless_faults::Fault;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let words: Vec<_> = input.split(',').map(String::from).collect();
    let mut faults = words::script(&words).unwrap_or_default();
    assert!(faults.len() <= 1_000_000);
    faults.dedup();
    for (chance, fault) in words::chances(&words).unwrap_or_default() {
        assert!((0.0..=1.0).contains(&chance));
        faults.push(fault);
    }
    for fault in faults {
        // A time is shown as a float, which rounds one of weeks or more.
        let shown = fault.to_string();
        let whole = shown.rsplit([':', '=']).next().and_then(|time| time.split('.').next());
        if whole.is_some_and(|whole| whole.bytes().filter(u8::is_ascii_digit).count() <= 6) {
            assert_eq!(shown.parse::<Fault>(), Ok(fault));
        }
    }
});
