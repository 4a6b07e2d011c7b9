//! Keeps each thread's events and spans, at any level.
//!
//! The subscriber is global, because a scoped one misses call sites that another test's thread
//! happened to reach first.

use std::{cell::RefCell, io, sync::Once};

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt::format::FmtSpan, prelude::*};

thread_local! {
    static LINES: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Every test calls this before its first call.
pub fn start() {
    static STARTED: Once = Once::new();
    STARTED.call_once(|| {
        // Other crates' own events are theirs to answer for.
        let lines = tracing_subscriber::fmt::layer()
            .with_span_events(FmtSpan::CLOSE)
            .with_writer(|| Writer);
        tracing_subscriber::registry()
            .with(lines)
            .with(Targets::new().with_target("stormless", Level::TRACE))
            .init();
    });
}

/// What this thread has logged since it last asked.
pub fn text() -> String {
    String::from_utf8(LINES.take()).unwrap()
}

struct Writer;

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LINES.try_with(|lines| lines.borrow_mut().write(bytes)).unwrap_or(Ok(bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
