//! The retry budget.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Tokens are counted in millionths, so that fractions add up exactly.
const TOKEN: u64 = 1_000_000;

/// A bucket of tokens that bounds an upstream's retries.
///
/// First attempts are free, and a retry takes one token. Every call that ends `answered` adds a
/// fraction of one, and gets a whole one back if a retry rescued it. So retrying goes on while it
/// helps, and stops when it does not. Time alone adds nothing: a trickle from each process of a
/// large fleet is enough to keep an overloaded service down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Budget {
    capacity: Option<u64>,
    per_success: u64,
}

impl Default for Budget {
    fn default() -> Self {
        Self { capacity: Some(50 * TOKEN), per_success: TOKEN / 10 }
    }
}

impl Budget {
    /// The default: 50 tokens, and 0.1 for each answered call.
    pub fn new() -> Self {
        Self::default()
    }

    /// No budget: only `max_attempts` and the deadline bound the retries.
    pub fn unlimited() -> Self {
        Self { capacity: None, ..Self::default() }
    }

    /// The size of the bucket, which starts full.
    pub fn tokens(self, tokens: u32) -> Self {
        Self { capacity: Some(u64::from(tokens) * TOKEN), ..self }
    }

    /// The tokens that each answered call adds. Negative numbers count as 0.
    pub fn per_success(self, tokens: f64) -> Self {
        Self { per_success: (tokens * TOKEN as f64).round() as u64, ..self }
    }
}

/// The tokens that are left of a [`Budget`].
#[derive(Debug)]
pub struct Bucket {
    budget: Budget,
    left: AtomicU64,
}

impl Bucket {
    pub(super) fn new(budget: Budget) -> Self {
        Self { budget, left: AtomicU64::new(budget.capacity.unwrap_or(0)) }
    }

    /// The tokens left, unless the budget is unlimited.
    pub fn tokens(&self) -> Option<f64> {
        self.budget.capacity.map(|_| self.left.load(Relaxed) as f64 / TOKEN as f64)
    }

    pub(super) fn is_full(&self) -> bool {
        self.left.load(Relaxed) >= self.budget.capacity.unwrap_or(0)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.budget.capacity.is_some() && self.left.load(Relaxed) < TOKEN
    }

    /// Takes a token for a retry, if there is one.
    pub(crate) fn withdraw(&self) -> bool {
        self.budget.capacity.is_none()
            || self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(TOKEN)).is_ok()
    }

    /// Credits a call that was answered.
    #[inline]
    pub(crate) fn deposit(&self, rescued: bool) {
        let Some(capacity) = self.budget.capacity else { return };
        let earned = self.budget.per_success.saturating_add(if rescued { TOKEN } else { 0 });
        // A healthy upstream's bucket is full, and is then only read.
        let _ = self.left.fetch_update(Relaxed, Relaxed, |left| {
            (left < capacity).then(|| left.saturating_add(earned).min(capacity))
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ten_answers_buy_exactly_one_retry() {
        let bucket = Bucket::new(Budget::new());
        assert_eq!((0..99).filter(|_| bucket.withdraw()).count(), 50);
        (0..9).for_each(|_| bucket.deposit(false));
        assert!(!bucket.withdraw());
        bucket.deposit(false);
        assert!(bucket.withdraw());
    }

    #[test]
    fn a_rescue_pays_its_token_back_up_to_the_capacity() {
        let bucket = Bucket::new(Budget::new().tokens(2));
        assert!(bucket.withdraw() && bucket.withdraw());
        bucket.deposit(true);
        assert_eq!(bucket.tokens(), Some(1.1));
        bucket.deposit(true);
        assert_eq!(bucket.tokens(), Some(2.0));
    }

    #[test]
    fn an_unlimited_budget_never_runs_out() {
        let bucket = Bucket::new(Budget::unlimited());
        assert!((0..1000).all(|_| bucket.withdraw()));
    }
}
