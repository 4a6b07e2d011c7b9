//! What a call runs under, and what a signal means under it.

use std::time::Duration;

use http::StatusCode;

use crate::{
    Concurrent, KeyTerms, Safety, Signal,
    policy::{Limits, StatusSet},
    signal::{Delivery, Kind},
};

/// How long a key is trusted when its retention is not stated. It is the shortest window that a
/// well-known API guideline (Azure's) allows.
pub const ASSUMED_RETENTION: Duration = Duration::from_secs(5 * 60);

/// The contract and the policy in force for one call.
#[derive(Clone, Copy, Debug)]
pub struct Terms<'a> {
    /// [`Safety::Key`] only if the request really carries a key.
    pub safety: Safety,
    /// How the endpoint takes keys.
    pub key: &'a KeyTerms,
    /// The statuses that prove that nothing changed.
    pub not_applied: StatusSet,
    /// The policy.
    pub limits: &'a Limits,
}

/// What one attempt amounts to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// A final answer that speaks for the whole call, earlier attempts included.
    Settled,
    /// A final answer about this attempt alone.
    Rejected,
    /// No final answer.
    Failed { may_have_arrived: bool, transient: bool },
}

impl Terms<'_> {
    /// Whether the operation may be sent again after an attempt that may have arrived.
    pub(crate) fn permit_repeat(&self) -> bool {
        match self.safety {
            Safety::Read | Safety::Idempotent => true,
            Safety::Key => self.key.concurrent != Some(Concurrent::MayRun),
            Safety::StatusCheck | Safety::Never => false,
        }
    }

    /// How long after the first attempt a repeat is still protected, if that ends.
    /// A call that `takes_up` an earlier write cannot make its key last longer by its own deadline.
    pub(crate) fn protection(&self, takes_up: bool) -> Option<Duration> {
        let assumed =
            if takes_up { ASSUMED_RETENTION } else { ASSUMED_RETENTION.max(self.limits.deadline) };
        (self.safety == Safety::Key).then(|| self.key.retention.unwrap_or(assumed))
    }

    /// Judges `signal`. `in_doubt` says whether an earlier attempt may have been applied.
    pub(crate) fn judge(&self, signal: &Signal, in_doubt: bool) -> Verdict {
        if signal.is_success() {
            return Verdict::Settled;
        }
        let failed = |not_applied: bool, transient| Verdict::Failed {
            may_have_arrived: signal
                .delivery
                .map_or(!not_applied, |told| told == Delivery::InDoubt),
            transient,
        };
        if let Kind::Fault(fault) = signal.kind {
            return failed(false, signal.transient.unwrap_or(fault.is_transient()));
        }
        let status = signal.meant_status();
        let is_in = |set: &StatusSet| status.is_some_and(|status| set.contains(status));
        let keyed = self.safety == Safety::Key;
        let rejection = (signal.kind == Kind::Rejection
            || status.is_some_and(|status| status.is_client_error()))
            && signal.delivery != Some(Delivery::InDoubt);
        if keyed && signal.replayed && rejection {
            return Verdict::Settled;
        }
        // A stored answer belongs to a request that ran, whatever its status usually means.
        let not_applied = is_in(&self.not_applied) && !signal.replayed;
        let meets_itself =
            keyed && status == Some(StatusCode::CONFLICT) && (signal.hint.is_some() || in_doubt);
        let usually_transient = not_applied || meets_itself || is_in(&self.limits.retry_on);
        let transient = signal.transient.unwrap_or(usually_transient);
        if rejection && !transient {
            Verdict::Rejected
        } else {
            // The request that holds the key may be running, even if this one did nothing.
            failed(not_applied && !meets_itself, transient)
        }
    }
}
