//! Finding out what became of a write after its call has ended.

use std::time::SystemTime;

use crate::{Key, Overrides, Report, overrides::LookUpOnly};

/// A write whose call ended `unknown`, to be looked up with its endpoint's
/// [`StatusCheck`](crate::StatusCheck) by `Retry::reconcile` or `reqwest::reconcile`.
///
/// The write itself is never sent. The report's outcome is `applied`, `failed` for a write that was
/// not applied and never will be, or still `unknown`. Absence proves nothing until `settle` has
/// passed, which the look-up waits for, nor past the key's retention.
#[derive(Clone, Debug)]
#[must_use]
pub struct UnknownWrite {
    first_sent: SystemTime,
    key: Option<Key>,
    cancels: bool,
}

impl UnknownWrite {
    /// The write with this [`Report::first_sent`].
    pub fn new(first_sent: SystemTime) -> Self {
        Self { first_sent, key: None, cancels: false }
    }

    /// The key that it was sent with.
    pub fn key(self, key: Key) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Whether a guard that has not seen the key is to cancel it, so that the write can never run.
    /// Without that, a key that the guard has not seen stays `unknown`. Default: it is not.
    pub fn cancel(self, cancels: bool) -> Self {
        Self { cancels, ..self }
    }

    pub(crate) fn apply_to(self, overrides: Overrides) -> Overrides {
        let Self { first_sent, key, cancels } = self;
        Overrides {
            first_sent: Some(first_sent),
            key: key.or(overrides.key),
            look_up: Some(LookUpOnly { cancels }),
            ..overrides
        }
    }
}

impl Report {
    /// What it takes to reconcile this call's write, if that is `unknown`.
    pub fn unknown_write(&self) -> Option<UnknownWrite> {
        Some(UnknownWrite { key: self.key().cloned(), ..UnknownWrite::new(self.first_sent()?) })
    }
}
