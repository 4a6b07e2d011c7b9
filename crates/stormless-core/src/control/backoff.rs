//! How long to pause between attempts.

use std::{fmt, str::FromStr, time::Duration};

use crate::time::from_secs;

/// How a pause is drawn from the backoff `v`, which is `base` doubled for each retry, up to `cap`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Jitter {
    /// Anywhere from 0 to `v`.
    #[default]
    Full,
    /// Anywhere from half of `v` to `v`.
    Equal,
    /// `v` plus up to a fifth. Where that would pass the cap, the spread lies below the cap.
    Additive,
    /// Anywhere from `base` to three times the previous pause, within the cap.
    Decorrelated,
    /// Exactly `v`. Clients that fail together will retry together.
    None,
}

impl Jitter {
    const ALL: [Self; 5] =
        [Self::Full, Self::Equal, Self::Additive, Self::Decorrelated, Self::None];

    /// The name used in `stormless.toml` and in flags.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Full => "full",
            Self::Equal => "equal",
            Self::Additive => "additive",
            Self::Decorrelated => "decorrelated",
            Self::None => "none",
        }
    }
}

impl fmt::Display for Jitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl FromStr for Jitter {
    type Err = crate::ConfigError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        crate::config::error::one_of(text, &Self::ALL, Self::as_str)
    }
}

/// `min(cap, base × 2^doublings)`, finite for any finite `base` and `cap` from 0.
pub fn ceiling(base: f64, cap: f64, doublings: f64) -> f64 {
    // Zero times infinity would be NaN. Two steps keep a tiny base exact where 2^doublings alone
    // would overflow.
    if base == 0.0 {
        return 0.0;
    }
    let first = doublings.min(1000.0);
    (base * first.exp2() * (doublings - first).exp2()).min(cap)
}

/// The settings that shape a call's pauses. `base` is at most `cap`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    /// The backoff before the first retry.
    pub base: Duration,
    /// The longest backoff.
    pub cap: Duration,
    /// How a pause is drawn.
    pub jitter: Jitter,
}

impl Backoff {
    /// The backoff before retry number `retry`, counted from 0, without jitter.
    pub fn ceiling(&self, retry: u32) -> Duration {
        from_secs(ceiling(self.base.as_secs_f64(), self.cap.as_secs_f64(), retry.into()))
    }

    /// Draws the pause before retry number `retry`, given the previous draw and a `unit` in 0..1.
    pub fn draw(&self, retry: u32, previous: Duration, unit: f64) -> Duration {
        let v = self.ceiling(retry).as_secs_f64();
        let (base, cap) = (self.base.as_secs_f64(), self.cap.as_secs_f64());
        // The range is cut at the cap before the draw. Cutting the draw would pile clients up on
        // the cap itself.
        let (low, high) = match self.jitter {
            Jitter::Full => (0.0, v),
            Jitter::Equal => (v / 2.0, v),
            Jitter::Additive => {
                let high = (v * 1.2).min(cap);
                (high / 1.2, high)
            }
            Jitter::Decorrelated => (base, (previous.as_secs_f64().max(base) * 3.0).min(cap)),
            Jitter::None => (v, v),
        };
        from_secs(low + (high - low) * unit).min(self.cap)
    }
}

/// A random wait to add to `hint`, so that clients given one hint do not wake at one instant.
/// It is shorter than `room`, unless that is zero.
pub fn spread(hint: Duration, backoff: Duration, room: Duration, unit: f64) -> Duration {
    let widest = backoff.max(hint / 4).min(room.saturating_sub(Duration::from_nanos(1)));
    from_secs(widest.as_secs_f64() * unit).min(widest)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::FOREVER;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    fn range(jitter: Jitter, retry: u32, previous: u64) -> (u128, u128) {
        let backoff = Backoff { base: ms(100), cap: ms(1200), jitter };
        let at = |unit| (backoff.draw(retry, ms(previous), unit).as_micros() + 500) / 1000;
        (at(0.0), at(1.0))
    }

    #[test]
    fn each_jitter_draws_from_its_range() {
        assert_eq!(range(Jitter::Full, 2, 0), (0, 400));
        assert_eq!(range(Jitter::Equal, 2, 0), (200, 400));
        assert_eq!(range(Jitter::Additive, 2, 0), (400, 480));
        assert_eq!(range(Jitter::Additive, 9, 0), (1000, 1200));
        assert_eq!(range(Jitter::Decorrelated, 0, 0), (100, 300));
        assert_eq!(range(Jitter::Decorrelated, 1, 250), (100, 750));
        assert_eq!(range(Jitter::None, 2, 0), (400, 400));
    }

    #[test]
    fn pauses_stay_within_the_cap_and_spread_at_it() {
        let mut rng = fastrand::Rng::with_seed(8);
        for jitter in Jitter::ALL {
            for cap in [ms(2000), FOREVER] {
                let backoff = Backoff { base: ms(100), cap, jitter };
                let mut previous = Duration::ZERO;
                let mut late = Vec::new();
                for retry in 0..200 {
                    previous = backoff.draw(retry, previous, rng.f64());
                    assert!(previous <= cap, "{jitter}: {previous:?}");
                    late.extend((retry >= 100).then_some(previous));
                }
                late.sort();
                late.dedup();
                assert_eq!(late.len(), if jitter == Jitter::None { 1 } else { 100 }, "{jitter}");
            }
        }
    }

    #[test]
    fn a_zero_base_never_grows() {
        for jitter in Jitter::ALL {
            let backoff = Backoff { base: ms(0), cap: FOREVER, jitter };
            assert_eq!(backoff.draw(u32::MAX, ms(0), 0.9), ms(0));
        }
    }

    #[test]
    fn the_spread_is_the_backoff_or_a_quarter_of_the_hint_within_the_room() {
        assert_eq!(spread(ms(8000), ms(100), ms(9000), 1.0), ms(2000));
        assert_eq!(spread(ms(100), ms(400), ms(9000), 0.5), ms(200));
        assert!(spread(ms(8000), ms(100), ms(50), 1.0) < ms(50));
    }
}
