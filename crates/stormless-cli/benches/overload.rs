//! The overload scenario on real sockets.

fn main() {}
