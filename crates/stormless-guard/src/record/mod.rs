//! The two values that a store keeps for a key without looking inside them: the request's summary
//! and the response. Their formats are released, and `docs/reference/store-format.md` describes them.

pub(crate) mod redirect;
mod response;
mod summary;

#[cfg(feature = "memory")]
pub(crate) use self::response::is_doubtful;
pub(crate) use self::{
    response::StoredResponse,
    summary::{RequestSummary, masked},
};
