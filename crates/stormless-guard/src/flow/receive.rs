//! Reads a request's body within the guard's limits.

use tokio::time::timeout;

use crate::{
    Body,
    body::{InnerBody, ReadError},
    buffers::Reservation,
    refusal::Refusal,
    state::GuardState,
};

/// Reads a request's body, unless it is over the limit.
pub(super) async fn receive<B: InnerBody>(
    guard: &GuardState,
    body: B,
) -> Result<(Body<B>, Reservation), Refusal> {
    let mut memory = Reservation::default();
    let read = Body::read(body, guard.settings.max_body, |piece| {
        guard.memory.reserve(&mut memory, piece.len())
    });
    match timeout(guard.settings.upload_timeout, read).await {
        Ok(Ok(body)) => Ok((body, memory)),
        Ok(Err(ReadError::Broken)) => Err(Refusal::BodyBroken),
        Ok(Err(ReadError::NoMemory)) => Err(Refusal::Overloaded),
        Err(_) => Err(Refusal::BodyTooSlow),
    }
}
