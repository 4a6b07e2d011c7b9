//! The checks that every [`Store`] must pass.
//!
//! ```
//! use stormless_guard::{conformance, store::MemoryStore};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), conformance::Violation> {
//! let store = MemoryStore::new(2000);
//! conformance::check(store.clone(), store).await?;
//! # Ok(())
//! # }
//! ```
//!
//! They take some seconds, need room for 2,000 keys, and leave records with random ids behind. They cannot show
//! that a store is durable: for that, kill it.

use std::{
    collections::HashSet,
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use tokio::{task::JoinSet, time::sleep};

use crate::{
    hash::Fields,
    store::{Claim, KeyId, State, Store, StoreError, Token},
};

const LONG: Duration = Duration::from_secs(600);
const SHORT: Duration = Duration::from_millis(200);
const REQUEST: &str = "{\"path\":\"/é'\\\"\"}";

/// A promise of [`Store`] that was not kept, or an error that the store gave.
#[derive(Debug)]
pub struct Violation(String);

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Violation {}

impl From<StoreError> for Violation {
    fn from(error: StoreError) -> Self {
        Self(format!("the store failed: {error}"))
    }
}

type Checked = Result<(), Violation>;

/// Runs every check. `first` and `second` must be two handles to the same keys, as separate as two
/// guards' would be.
///
/// # Errors
///
/// The first violation.
pub async fn check<S: Store>(first: S, second: S) -> Checked {
    let stores = [Arc::new(first), Arc::new(second)];
    let (a, b) = (&*stores[0], &*stores[1]);
    records_come_back_as_they_went_in(a, b).await?;
    only_the_owner_changes_a_claim(a, b).await?;
    a_lapsed_claim_is_unknown_and_stays(a, b).await?;
    retention_ends_and_not_before(a, b).await?;
    only_a_done_record_is_replaced_and_only_once(a, b).await?;
    listing_finds_every_record(&stores).await?;
    one_of_many_wins(&stores).await
}

fn expect(holds: bool, promise: &str) -> Checked {
    if holds { Ok(()) } else { Err(Violation(format!("it does not hold that {promise}"))) }
}

fn token() -> Result<Token, Violation> {
    Token::random().ok_or_else(|| Violation("the system has no randomness".into()))
}

fn fresh(lease: Duration) -> Result<Claim, Violation> {
    let id = KeyId::from_bytes(Fields::new("conformance").and(token()?.as_bytes()).finish());
    Ok(Claim::running(id, token()?, REQUEST.into(), lease))
}

/// Another owner's claim on the same key.
fn rival(claim: &Claim) -> Result<Claim, Violation> {
    Ok(Claim::running(claim.id, token()?, "rival".into(), LONG))
}

async fn claimed(store: &impl Store, lease: Duration) -> Result<Claim, Violation> {
    let claim = fresh(lease)?;
    expect(store.claim(&claim).await?, "an absent key can be claimed")?;
    Ok(claim)
}

async fn state(store: &impl Store, claim: &Claim) -> Result<Option<State>, Violation> {
    Ok(store.get(&claim.id).await?.map(|record| record.state))
}

/// Whether `claim`'s token can do nothing.
async fn is_powerless(store: &impl Store, claim: &Claim) -> Result<bool, Violation> {
    let Claim { id, token, .. } = claim;
    Ok(!(store.renew(id, token, Duration::ZERO).await?
        | store.finish(id, token, b"stale", LONG).await?
        | store.release(id, token).await?))
}

async fn only_a_done_record_is_replaced_and_only_once(a: &impl Store, b: &impl Store) -> Checked {
    let first = claimed(a, LONG).await?;
    let (second, third) = (rival(&first)?, rival(&first)?);
    match b.replace(&first.token, &second).await {
        Err(error) if error.kind() == crate::store::Kind::Unsupported => return Ok(()),
        replaced => expect(!replaced?, "a claimed record is not replaced")?,
    }
    a.finish(&first.id, &first.token, b"first", LONG).await?;
    expect(!b.replace(&third.token, &second).await?, "replacing takes the record's token")?;
    expect(b.replace(&first.token, &second).await?, "a done record can be replaced")?;
    let record = a.get(&first.id).await?;
    expect(
        record.is_some_and(|record| {
            (record.token, record.state, record.request)
                == (second.token, State::Running, second.request)
        }),
        "a replaced record is the new claim",
    )?;
    b.finish(&second.id, &second.token, b"second", SHORT).await?;
    expect(!a.replace(&first.token, &third).await?, "a record is replaced only once")?;
    sleep(SHORT * 2).await;
    expect(!a.replace(&second.token, &third).await?, "an expired record is not replaced")
}

async fn records_come_back_as_they_went_in(a: &impl Store, b: &impl Store) -> Checked {
    expect(state(a, &fresh(LONG)?).await?.is_none(), "a key that was never claimed is absent")?;
    for answer in [Vec::new(), (0..=255).cycle().take(1 << 20).collect()] {
        let claim = claimed(a, LONG).await?;
        expect(!b.claim(&rival(&claim)?).await?, "a running key cannot be claimed")?;
        expect(
            state(b, &claim).await? == Some(State::Running),
            "a claim is running while its lease holds",
        )?;
        expect(a.finish(&claim.id, &claim.token, &answer, LONG).await?, "the owner can finish")?;
        expect(!b.claim(&rival(&claim)?).await?, "a done key cannot be claimed")?;
        expect(is_powerless(a, &claim).await?, "a done key cannot be changed, even by its owner")?;
        let record =
            b.get(&claim.id).await?.ok_or_else(|| Violation("a done key is absent".into()))?;
        expect(record.state == State::Done(answer.into()), "an answer comes back byte for byte")?;
        expect(
            record.token == claim.token && record.request == REQUEST,
            "the token and the summary come back unchanged",
        )?;
        expect(
            record.ends_at > record.claimed_at + LONG / 2,
            "a record has the end of its retention",
        )?;
        let hour = Duration::from_secs(3600);
        expect(
            (SystemTime::now() - hour..SystemTime::now() + hour).contains(&record.claimed_at),
            "a record has the time of its claim",
        )?;
    }
    let cancelled = Claim { is_cancellation: true, ..fresh(LONG)? };
    expect(a.claim(&cancelled).await?, "an absent key can be cancelled")?;
    expect(
        !b.claim(&rival(&cancelled)?).await? && is_powerless(b, &cancelled).await?,
        "a cancelled key cannot be claimed or changed",
    )?;
    expect(state(b, &cancelled).await? == Some(State::Cancelled), "a cancelled key says so")
}

async fn only_the_owner_changes_a_claim(a: &impl Store, b: &impl Store) -> Checked {
    let old = claimed(a, LONG).await?;
    let new = rival(&old)?;
    expect(is_powerless(b, &new).await?, "another token cannot change a claim")?;
    expect(
        b.release(&old.id, &old.token).await? && state(a, &old).await?.is_none(),
        "a released key is absent",
    )?;
    expect(
        is_powerless(a, &old).await? && state(a, &old).await?.is_none(),
        "a released claim cannot be brought back",
    )?;
    expect(b.claim(&new).await?, "a released key can be claimed")?;
    expect(
        is_powerless(a, &old).await? && state(b, &new).await? == Some(State::Running),
        "an old owner cannot touch the new claim",
    )
}

async fn a_lapsed_claim_is_unknown_and_stays(a: &impl Store, b: &impl Store) -> Checked {
    let (lapsed, renewed, ended) =
        (claimed(a, SHORT).await?, claimed(a, SHORT).await?, claimed(a, LONG).await?);
    expect(
        a.renew(&renewed.id, &renewed.token, LONG).await?
            && a.renew(&ended.id, &ended.token, Duration::ZERO).await?,
        "the owner can renew",
    )?;
    expect(
        state(b, &ended).await? == Some(State::Unknown),
        "a lease of zero makes a key unknown at once",
    )?;
    sleep(SHORT * 2).await;
    while b.purge(1000).await? == 1000 {}
    expect(state(b, &renewed).await? == Some(State::Running), "a renewed claim is still running")?;
    expect(
        state(b, &lapsed).await? == Some(State::Unknown),
        "a claim whose lease has lapsed is unknown, and is not purged",
    )?;
    expect(!b.claim(&rival(&lapsed)?).await?, "an unknown key cannot be claimed")?;
    expect(
        a.finish(&lapsed.id, &lapsed.token, b"late", LONG).await?,
        "a late owner can finish an unknown key",
    )?;
    expect(b.release(&ended.id, &ended.token).await?, "an unknown key can be released")
}

async fn retention_ends_and_not_before(a: &impl Store, b: &impl Store) -> Checked {
    let (kept, cancelled) =
        (claimed(a, SHORT).await?, Claim { is_cancellation: true, ..fresh(SHORT)? });
    a.finish(&kept.id, &kept.token, b"kept", LONG).await?;
    a.claim(&cancelled).await?;
    let mut expiring = Vec::new();
    for _ in 0..4 {
        let claim = claimed(a, LONG).await?;
        a.finish(&claim.id, &claim.token, b"old", SHORT).await?;
        expiring.push(claim);
    }
    sleep(SHORT * 2).await;
    expect(
        state(b, &expiring[0]).await?.is_none() && state(b, &cancelled).await?.is_none(),
        "an expired key is absent before it is purged",
    )?;
    let again = Claim { lasts: SHORT, ..rival(&expiring[0])? };
    expect(b.claim(&again).await?, "an expired key can be claimed")?;
    expect(b.purge(1).await? <= 1, "a purge keeps to its limit")?;
    sleep(SHORT * 2).await;
    while b.purge(1000).await? == 1000 {}
    let record = a.get(&again.id).await?;
    let is_new = record
        .is_some_and(|record| record.state == State::Unknown && record.request == again.request);
    expect(is_new, "a new claim keeps nothing of the expired record, and does not expire")?;
    expect(
        state(b, &kept).await? == Some(State::Done("kept".into())),
        "an answer is kept for its retention, whatever its lease was",
    )
}

async fn listing_finds_every_record<S: Store>([a, b]: &[Arc<S>; 2]) -> Checked {
    // Enough for more than one page.
    let claims: JoinSet<_> =
        (0..1100).map(|_| a.clone()).map(|a| async move { claimed(&a, LONG).await }).collect();
    let claims = claims.join_all().await.into_iter().collect::<Result<Vec<_>, _>>()?;
    let (done, released, running) = (&claims[0], &claims[1], &claims[2..]);
    a.finish(&done.id, &done.token, b"", LONG).await?;
    a.release(&released.id, &released.token).await?;
    for only_claimed in [false, true] {
        let (mut page, mut ids) = (b.list(only_claimed, None).await?, HashSet::new());
        ids.extend(page.ids);
        while let Some(cursor) = page.next {
            page = b.list(only_claimed, Some(&cursor)).await?;
            ids.extend(page.ids);
        }
        expect(
            running.iter().all(|claim| ids.contains(&claim.id)),
            "every claimed record is listed",
        )?;
        expect(
            ids.contains(&done.id) != only_claimed && !ids.contains(&released.id),
            "a record that is done is listed, but not as claimed",
        )?;
    }
    Ok(())
}

async fn one_of_many_wins<S: Store>(stores: &[Arc<S>; 2]) -> Checked {
    for round in 0..10 {
        let contested = fresh(LONG)?;
        // Half of the rounds are for a key that has just expired.
        if round % 2 == 1 {
            stores[0].claim(&contested).await?;
            stores[0].finish(&contested.id, &contested.token, b"old", Duration::ZERO).await?;
        }
        let mut claims = JoinSet::new();
        for contender in 0..20 {
            let (store, claim) = (
                stores[contender % 2].clone(),
                Claim { is_cancellation: contender % 5 == 4, ..rival(&contested)? },
            );
            claims.spawn(async move {
                Ok::<_, StoreError>(store.claim(&claim).await?.then_some(claim.token))
            });
        }
        let winners: Vec<_> = claims
            .join_all()
            .await
            .into_iter()
            .filter_map(Result::transpose)
            .collect::<Result<_, _>>()?;
        let stored = stores[0].get(&contested.id).await?.map(|record| record.token);
        expect(
            winners.len() == 1 && stored == Some(winners[0]),
            "exactly one of many claims at once wins",
        )?;
    }
    Ok(())
}
