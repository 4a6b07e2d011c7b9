//! The engine around a closure, for SDKs and transports other than HTTP.

mod adapter;
mod attempt;
mod checked;
mod operation;

pub use self::{
    attempt::{Attempt, CheckAnswer},
    checked::CheckedOperation,
    operation::{Operation, Reported},
};
