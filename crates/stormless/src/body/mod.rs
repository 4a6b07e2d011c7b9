//! The bodies that pass through the engine.

mod memory;
mod request;
mod response;

use bytes::{Buf, Bytes};
pub(crate) use memory::Memory;
pub(crate) use request::Replay;
pub use request::RequestBody;
pub use response::ResponseBody;

/// A body's data as `Bytes`. This copies nothing if it already is.
fn into_bytes(mut data: impl Buf) -> Bytes {
    data.copy_to_bytes(data.remaining())
}
