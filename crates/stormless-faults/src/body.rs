//! The response body that the server and the proxy both send.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;

use crate::BoxError;

pub(crate) type Body = UnsyncBoxBody<Bytes, BoxError>;

/// The wait before a body is cut. Without it, hyper would discard the data that it has not yet
/// written to the socket.
pub(crate) const FLUSH_TIME: Duration = Duration::from_millis(30);
