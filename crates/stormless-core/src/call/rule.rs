//! The rule: whether to try again, and after how long.

use std::ops::Add;

use super::outcome::StopReason;

/// What the rule needs to know after a failed attempt.
///
/// `T` is a length of time. The engine uses `Duration`; `stormless plan` uses its caller's
/// milliseconds as they are, so that no rounding comes between its input and its result.
#[derive(Clone, Copy, Debug)]
pub struct Situation<T> {
    /// Sending the operation again cannot repeat its effect.
    pub repeatable: bool,
    /// Another attempt could end differently.
    pub transient: bool,
    /// The policy allows another attempt.
    pub attempts_left: bool,
    /// The present, counted from the same origin as `deadline`.
    pub now: T,
    /// The next attempt must start before this.
    pub deadline: T,
    /// The jittered backoff.
    pub jitter: T,
    /// The wait that the server asked for.
    pub hint: Option<T>,
}

/// Returns the pause before the next attempt.
///
/// # Errors
///
/// The first reason that forbids another attempt.
pub fn decide<T>(situation: Situation<T>) -> Result<T, StopReason>
where
    T: Copy + PartialOrd + Add<Output = T>,
{
    let Situation { repeatable, transient, attempts_left, now, deadline, jitter, hint } = situation;
    let delay = hint.filter(|hint| *hint > jitter).unwrap_or(jitter);
    if !repeatable {
        Err(StopReason::UnknownResult)
    } else if !transient {
        Err(StopReason::NotTransient)
    } else if !attempts_left {
        Err(StopReason::MaxAttempts)
    } else if now + delay >= deadline {
        Err(StopReason::DeadlineExhausted)
    } else {
        Ok(delay)
    }
}
