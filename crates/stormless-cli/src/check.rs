//! `stormless check`.

use crate::exit::{Exit, Usage};

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<Exit, Usage> {
    Err(Usage::new("this command is not built yet"))
}
