//! A record in the form that the stores of this crate keep.

use std::time::{Duration, UNIX_EPOCH};

use stormless_core::time::FOREVER;

use super::{Record, State, StoreError, Token};

/// The version of everything that is stored: the tables, the summary, the answer and the hashes.
pub(super) const FORMAT: i64 = 1;

/// The token, the summary, the claim's time in milliseconds since 1970, the state's name, the
/// answer, and whether the lease or the retention has ended.
pub(super) type Row = (Vec<u8>, String, i64, String, Option<Vec<u8>>, bool);

/// A row that makes no sense is an error, and never an absent key.
pub(super) fn record(row: Option<Row>) -> Result<Option<Record>, StoreError> {
    let Some((token, request, claimed_at, state, answer, has_ended)) = row else { return Ok(None) };
    let damaged = || StoreError::new("a record is damaged");
    let state = match (state.as_str(), has_ended) {
        ("running", false) => State::Running,
        ("running", true) => State::Unknown,
        ("done" | "cancelled", true) => return Ok(None),
        ("done", false) => State::Done(answer.ok_or_else(damaged)?.into()),
        ("cancelled", false) => State::Cancelled,
        _ => return Err(damaged()),
    };
    let claimed_at = u64::try_from(claimed_at)
        .ok()
        .and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis)));
    Ok(Some(Record::new(
        Token::from_bytes(token.try_into().map_err(|_| damaged())?),
        request,
        claimed_at.ok_or_else(damaged)?,
        state,
    )))
}

pub(super) fn millis(time: Duration) -> i64 {
    time.min(FOREVER).as_millis() as i64
}

/// The wall clock, in milliseconds since 1970.
pub(super) fn now() -> i64 {
    UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

/// Refuses a store of any other format.
pub(super) fn check_format(found: i64) -> Result<(), StoreError> {
    match found {
        FORMAT => Ok(()),
        newer if newer > FORMAT => Err(StoreError::new(format!(
            "it has format {newer}, and this version of stormless knows only format {FORMAT}; upgrade stormless"
        ))),
        other => Err(StoreError::new(format!(
            "it has format {other}, which no version of stormless writes"
        ))),
    }
}
