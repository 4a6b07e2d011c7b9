//! `stormless completions`: a shell's completion script.

use std::{io, io::Write};

use clap::{Arg, Command, ValueHint};

use crate::exit::Exit;

// The core parses these values, in any letter case, so clap does not know them.
const JITTERS: [&str; 5] = ["full", "equal", "additive", "decorrelated", "none"];
const PROTOCOLS: [&str; 3] = ["auto", "http1", "http2"];
const SAFETIES: [&str; 5] = ["read", "idempotent", "key", "status-check", "never"];
const LEVELS: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  source <(stormless completions bash)
  stormless completions zsh > ~/.zfunc/_stormless
  stormless completions fish > ~/.config/fish/completions/stormless.fish")]
pub struct Args {
    /// The shell
    shell: clap_complete::Shell,
}

pub fn run(args: &Args, command: Command) -> Exit {
    // The generator panics if it cannot write, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut with_hints(command), "stormless", &mut script);
    Exit::after_output(io::stdout().write_all(&script))
}

fn with_hints(command: Command) -> Command {
    command.mut_args(hinted).mut_subcommands(with_hints)
}

/// Without a hint, a shell offers file names for any value.
fn hinted(arg: Arg) -> Arg {
    match (arg.get_long(), arg.get_value_names()) {
        (Some("jitter"), _) => arg.value_parser(JITTERS),
        (Some("protocol"), _) => arg.value_parser(PROTOCOLS),
        (Some("safety"), _) => arg.value_parser(SAFETIES),
        (Some("log-level"), _) => arg.value_parser(LEVELS),
        (Some(_), Some([name])) if arg.get_action().takes_values() && name != "FILE" => {
            arg.value_hint(ValueHint::Other)
        }
        _ => arg,
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn each_value_that_is_offered_is_taken() {
        for (flag, values) in [
            ("--jitter", &JITTERS[..]),
            ("--protocol", &PROTOCOLS),
            ("--safety", &SAFETIES),
            ("--log-level", &LEVELS),
        ] {
            for value in values {
                let words = ["stormless", "send", flag, value, "http://orders.example"];
                assert!(crate::Cli::try_parse_from(words).is_ok(), "{flag} {value}");
            }
        }
    }
}
