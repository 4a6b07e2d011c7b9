//! Tries a client or a server with real faults.
