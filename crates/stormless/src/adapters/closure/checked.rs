//! An operation with a status check of the user's own.

use std::{fmt, future::ready, time::Duration};

use super::{
    attempt::{Attempt, CheckAnswer},
    operation::{Operation, Reported, block_on},
};
use crate::{
    Error, Signal,
    driver::clock::{Blocking, Tokio},
};

/// An [`Operation`] that can look its write up. Made by [`Operation::status_check`].
#[must_use = "an operation does nothing until it is run"]
pub struct CheckedOperation<'a, S> {
    operation: Operation<'a>,
    settle: Duration,
    check: S,
}

impl<'a> Operation<'a> {
    /// Gives the write a status check, which is used as a contract's
    /// [`StatusCheck`](crate::StatusCheck) is over HTTP. Absence counts only `settle` after the
    /// doubtful attempt ended.
    ///
    /// `check` is async for [`run`](CheckedOperation::run), and not for
    /// [`run_blocking`](CheckedOperation::run_blocking).
    ///
    /// ```
    /// use std::time::Duration;
    /// use stormless::{Engine, Fault, CheckAnswer, Outcome, Safety, Signal};
    ///
    /// # fn refund() -> Result<u32, ()> { Err(()) }
    /// # fn find_refund() -> Result<Option<u32>, ()> { Ok(Some(17)) }
    /// let engine = Engine::default();
    /// let refunded = engine
    ///     .operation("bank", Safety::StatusCheck)
    ///     .status_check(Duration::from_secs(2), |_| match find_refund() {
    ///         Ok(Some(id)) => CheckAnswer::Applied(id),
    ///         Ok(None) => CheckAnswer::Absent,
    ///         Err(_) => CheckAnswer::Nothing,
    ///     })
    ///     .run_blocking(
    ///         |_| refund(),
    ///         |result, _| if result.is_ok() { Signal::success() } else { Signal::from_fault(Fault::Timeout) },
    ///     )?;
    /// assert_eq!((*refunded.value(), refunded.report().outcome()), (17, Outcome::Applied));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn status_check<S, G>(self, settle: Duration, check: S) -> CheckedOperation<'a, S>
    where
        S: FnMut(Attempt<'a>) -> G,
    {
        CheckedOperation { operation: self, settle, check }
    }
}

impl<'a, S> CheckedOperation<'a, S> {
    /// As [`Operation::run`]. A check that passes its time limit is dropped, and shows nothing.
    ///
    /// # Errors
    ///
    /// As [`Operation::run`].
    pub async fn run<T, E, F, G>(
        self,
        attempt: impl FnMut(Attempt<'a>) -> F,
        classify: impl FnMut(&Result<T, E>, &Attempt<'a>) -> Signal,
    ) -> Result<Reported<T>, Error<Result<T, E>>>
    where
        F: Future<Output = Result<T, E>>,
        S: FnMut(Attempt<'a>) -> G,
        G: Future<Output = CheckAnswer<T>>,
    {
        self.operation
            .run_on::<Tokio, _, _, _, _>(attempt, classify, Some(self.settle), self.check)
            .await
    }

    /// As [`Operation::run_blocking`].
    ///
    /// # Errors
    ///
    /// As [`Operation::run`].
    pub fn run_blocking<T, E>(
        mut self,
        mut attempt: impl FnMut(Attempt<'a>) -> Result<T, E>,
        classify: impl FnMut(&Result<T, E>, &Attempt<'a>) -> Signal,
    ) -> Result<Reported<T>, Error<Result<T, E>>>
    where
        S: FnMut(Attempt<'a>) -> CheckAnswer<T>,
    {
        block_on(self.operation.run_on::<Blocking, _, _, _, _>(
            |given| ready(attempt(given)),
            classify,
            Some(self.settle),
            |given| ready((self.check)(given)),
        ))
    }
}

impl<S> fmt::Debug for CheckedOperation<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CheckedOperation")
            .field("operation", &self.operation)
            .finish_non_exhaustive()
    }
}
