//! Hides possible secrets in a command's arguments and in its stderr.

use std::ffi::OsString;

use stormless_core::config::file::mask_url;
use stormless_report::printable;

const HIDDEN: &str = "…";
const LAST_LINES: usize = 5;
/// A substring of at least this length is unlikely to match a secret by chance.
const MIN_MATCH_LENGTH: usize = 6;

const PLACEHOLDERS: [&str; 5] = ["{url}", "{method}", "{key}", "{deadline}", "{deadline}s"];
const SUBCOMMANDS: [&str; 4] = ["exec", "run", "send", "test"];
const SCRIPTS: [&str; 9] = [".py", ".js", ".mjs", ".ts", ".rb", ".sh", ".go", ".php", ".jar"];
/// The flags whose values may be shown.
const HARMLESS_FLAGS: &str = "-X -jar -m --attempt-timeout --base --cap --connect-timeout \
    --deadline --jitter --max-attempts --max-time --method --request --retries --retry \
    --retry-delay --retry-max-time --timeout --tries";
/// The word after one of these flags is hidden even if it looks like a flag.
const SECRET_LETTERS: [&str; 9] = ["-u", "-p", "-b", "-d", "-a", "-t", "-k", "-E", "-U"];
const SECRET_NAMES: [&str; 8] =
    ["auth", "cookie", "data", "key", "pass", "secret", "token", "user"];

/// The command's words as they may be shown. The program, flags, placeholders, script names and the
/// values of harmless flags are kept. Any other word may be a secret, and is replaced.
pub(super) fn shown(words: &[OsString]) -> impl Iterator<Item = String> {
    words.iter().enumerate().map(|(index, word)| {
        let word = word.to_string_lossy();
        let before = index.checked_sub(1).map(|before| words[before].to_string_lossy());
        let is_shown = before.is_none_or(|before| is_harmless(&word, &before));
        // A whole command line in quotes is taken for the program.
        match word.split_once([' ', '=']) {
            Some((start, _)) if is_shown => format!("{start} {HIDDEN}"),
            _ if is_shown => word.into_owned(),
            _ => HIDDEN.into(),
        }
    })
}

fn is_harmless(word: &str, before: &str) -> bool {
    let is_script =
        !word.contains([' ', ':', '=']) && SCRIPTS.iter().any(|end| word.ends_with(end));
    if PLACEHOLDERS.contains(&word) {
        true
    } else if !before.starts_with('-') || before.contains('=') {
        is_flag(word) || is_script || SUBCOMMANDS.contains(&word)
    } else if HARMLESS_FLAGS.split(' ').any(|flag| flag == before) {
        let is_plain =
            word.len() <= 8 && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '.');
        is_flag(word) || is_script || is_plain
    } else {
        is_flag(word)
            && !SECRET_LETTERS.contains(&before)
            && !SECRET_NAMES.iter().any(|name| before.contains(name))
    }
}

/// Whether it is a flag with no value attached.
fn is_flag(word: &str) -> bool {
    match (word.strip_prefix("--"), word.strip_prefix('-')) {
        (Some(name), _) => name.chars().all(|c| c.is_ascii_lowercase() || c == '-'),
        (_, Some(letters)) => {
            letters.len() <= 3
                && letters.chars().all(|c| c.is_ascii_alphabetic())
                && !SECRET_LETTERS.iter().any(|flag| word.starts_with(flag) && word != *flag)
        }
        _ => false,
    }
}

/// The last lines of a command's stderr, with the hidden arguments masked. A program may quote any
/// part of an argument, so each of its words is masked separately.
pub(super) fn last_lines(stderr: &[u8], words: &[OsString]) -> String {
    let hidden: Vec<_> = std::iter::zip(words, shown(words))
        .map(|(word, shown)| (word.to_string_lossy(), shown))
        .filter(|(word, shown)| word != shown)
        .map(|(word, _)| word)
        .collect();
    let is_separator = |c: char| !c.is_alphanumeric();
    let attached = hidden.iter().filter_map(|word| word.strip_prefix('-')?.get(1..));
    let secrets: Vec<_> = hidden
        .iter()
        .map(|word| &**word)
        .chain(attached)
        .flat_map(|word| word.split(is_separator))
        .collect();
    let contains = |whole: &str, part: &str| {
        whole == part || part.len() >= MIN_MATCH_LENGTH && whole.contains(part)
    };
    let masked = |piece: &str| {
        let run = piece.trim_end_matches(is_separator);
        let is_secret = !run.is_empty()
            && secrets.iter().any(|secret| contains(secret, run) || contains(run, secret));
        if is_secret { format!("{HIDDEN}{}", &piece[run.len()..]) } else { piece.to_owned() }
    };
    let without_url = |word: &str| {
        if word.contains("://") { mask_url(word).to_string() } else { word.to_owned() }
    };
    let show = |line: &&str| {
        let line = line.split(' ').map(without_url).collect::<Vec<_>>().join(" ");
        let with_punctuation =
            hidden.iter().filter(|word| word.len() > 2 && word.contains(is_separator));
        let line = with_punctuation.fold(line, |line, word| line.replace(&**word, HIDDEN));
        format!(
            "\n  | {}",
            printable(&line.split_inclusive(is_separator).map(masked).collect::<String>())
        )
    };
    let text = String::from_utf8_lossy(stderr);
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines[lines.len().saturating_sub(LAST_LINES)..].iter().map(show).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split('|').map(Into::into).collect()
    }

    #[test]
    fn a_command_is_shown_without_what_could_be_secret() {
        for (line, expected) in [
            ("curl|-sf|--retry|3|-X|{method}|{url}", "curl -sf --retry 3 -X {method} {url}"),
            ("python3|tests/client.py|send|1234|hunter", "python3 tests/client.py send … …"),
            ("curl|-H|Authorization: hunter|-uann:hunter|{url}?t=hunter", "curl -H … … …"),
            ("app|--api-key|hunter|--token=hunter|-p|1234|{url}", "app --api-key … … -p … {url}"),
            (
                "curl|-E|x|-U|12345678|--pin|a.sh|-p12|-pab|-p|-ab",
                "curl -E … -U … --pin … … … -p …",
            ),
            ("curl -H hunter {url}", "curl …"),
        ] {
            assert_eq!(shown(&words(line)).collect::<Vec<_>>().join(" "), expected);
        }
    }

    #[test]
    fn stderr_is_shown_without_the_hidden_arguments() {
        let words = words("app|--retry|3|-E|x|-U|ann:12345678|-phunter|--pin=#!?|{url}");
        let stderr = b"app: expected 3, got x\nuser 'ann', 2345678 or hunter\nbad --pin=#!?";
        assert_eq!(
            last_lines(stderr, &words),
            "\n  | app: expected 3, got …\n  | user '…', … or …\n  | bad …"
        );
    }
}
