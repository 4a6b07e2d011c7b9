//! A client that is a program. It is run once for each call, with no shell.

use std::{ffi::OsString, fmt, io, process::Stdio, time::Duration};

use http::{HeaderName, Method};
use stormless_core::file::mask_url;
use tokio::{io::AsyncReadExt, process::Child, time::timeout};

use crate::{
    drill::{Error, findings::Ending, new_key, stage::Stage},
    report::{duration, printable},
};

/// How much of its stderr explains a command that never connects.
const LAST_BYTES: usize = 2048;
const LAST_LINES: usize = 5;

/// A program and its arguments, in which `{url}`, `{method}`, `{key}` and `{deadline}` are filled
/// in. `Display` and `Debug` leave out the arguments that could be secret.
pub struct Command {
    words: Vec<OsString>,
    start_timeout: Duration,
    pub(super) key_header: HeaderName,
}

/// Dropping it kills the program, and whatever that has started.
struct Running {
    child: Child,
    #[cfg(unix)]
    group: Option<rustix::process::Pid>,
}

impl Command {
    /// A command that gets `start_timeout` to send its first request, and sends any key in
    /// `key_header`.
    ///
    /// # Errors
    ///
    /// If it has no `{url}`. It would then be run many times against something real.
    pub fn new(
        words: Vec<OsString>,
        start_timeout: Duration,
        key_header: HeaderName,
    ) -> Result<Self, Error> {
        if !words.iter().any(|word| word.to_str().is_some_and(|word| word.contains("{url}"))) {
            return Err(Error::unfit(
                "the command needs {url} where the drill's address goes, as in: curl -X {method} {url}",
            ));
        }
        Ok(Self { words, start_timeout, key_header })
    }

    pub(super) async fn call(
        &self,
        stage: &Stage,
        method: &Method,
        deadline: Duration,
    ) -> Result<Ending, Error> {
        let command = self.filled(&[
            ("{url}", format!("http://{}/orders", stage.addr)),
            ("{method}", method.to_string()),
            ("{key}", new_key()?),
            ("{deadline}", deadline.as_secs_f64().to_string()),
        ]);
        // Starting a program blocks, which would put the other calls' times off.
        let started = tokio::task::spawn_blocking(|| Running::start(command)).await;
        let mut running = started.map_err(Error::unfit)?.map_err(|error| {
            let program = printable(&self.shown().next().unwrap_or_default());
            Error::Unfit(format!("cannot run `{program}`: {error}"))
        })?;

        let (mut stderr, mut tail) = (running.child.stderr.take(), Vec::new());
        let problem = {
            let mut reading = std::pin::pin!(async {
                while let Some(Ok(1..)) = read_more(&mut stderr, &mut tail).await {
                    tail.drain(..tail.len().saturating_sub(LAST_BYTES));
                }
                std::future::pending::<()>().await;
            });
            let problem = tokio::select! {
                status = running.child.wait() => match status.map_err(Error::unfit)? {
                    status if stage.attempts().is_empty() => format!("it ended ({status}) with no request"),
                    status => return Ok(Ending { exit_code: status.code(), ..Ending::default() }),
                },
                Err(_) = timeout(self.start_timeout, stage.until_requests(1)) => {
                    format!("it sent no request in {} (see --start-timeout)", duration(self.start_timeout))
                }
                () = &mut reading => String::new(),
            };
            let _ = timeout(Duration::from_millis(100), reading).await;
            problem
        };
        Err(Error::Unfit(format!("the command never connected: {problem}{}", last_lines(&tail))))
    }

    fn filled(&self, blanks: &[(&str, String)]) -> tokio::process::Command {
        let fill = |word: &OsString| match word.to_str() {
            Some(text) => {
                let fill =
                    |text: String, (blank, value): &(&str, String)| text.replace(blank, value);
                blanks.iter().fold(text.to_owned(), fill).into()
            }
            None => word.clone(),
        };
        let mut words = self.words.iter().map(fill);
        let mut command = tokio::process::Command::new(words.next().unwrap_or_default());
        command.args(words).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        // The stage is on loopback, which a proxy could not reach.
        let listed =
            std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY")).unwrap_or_default();
        if listed != "*" {
            let hosts = format!("127.0.0.1,{listed}");
            command.envs(["no_proxy", "NO_PROXY"].map(|name| (name, hosts.trim_end_matches(','))));
        }
        command
    }

    /// The program, flags, numbers, blanks and the names of scripts. Any other word may be a secret.
    fn shown(&self) -> impl Iterator<Item = String> {
        const SECRET_FLAGS: [&str; 8] =
            ["auth", "cookie", "data", "key", "pass", "secret", "token", "user"];
        const SCRIPTS: [&str; 9] =
            [".py", ".js", ".mjs", ".ts", ".rb", ".sh", ".go", ".php", ".jar"];
        let mut follows_secret_flag = false;
        self.words.iter().enumerate().map(move |(index, word)| {
            let word = word.to_string_lossy();
            let is_flag = |word: &str| match word.strip_prefix("--") {
                Some(name) => name.chars().all(|c| c.is_ascii_lowercase() || c == '-'),
                None => word.starts_with('-') && word.len() <= 4,
            };
            let is_plain = word.len() <= 8
                && (word.chars().all(|c| c.is_ascii_lowercase())
                    || word.trim_end_matches(['m', 's']).parse::<f64>().is_ok());
            let is_harmless = index == 0
                || ["{url}", "{method}", "{key}", "{deadline}", "{deadline}s"].contains(&&*word)
                || !follows_secret_flag
                    && (is_flag(&word)
                        || is_plain
                        || !word.contains([' ', ':', '='])
                            && SCRIPTS.iter().any(|end| word.ends_with(end)));
            follows_secret_flag = word.starts_with('-')
                && !word.contains('=')
                && (["-u", "-p", "-b", "-d", "-a", "-t", "-k"].contains(&&*word)
                    || SECRET_FLAGS.iter().any(|part| word.contains(part)));
            // A whole command line in quotes is taken for the program.
            match word.split_once([' ', '=']) {
                Some((start, _)) if is_harmless => format!("{start} …"),
                _ if is_harmless => word.into_owned(),
                _ => "…".into(),
            }
        })
    }
}

async fn read_more(
    pipe: &mut Option<tokio::process::ChildStderr>,
    into: &mut Vec<u8>,
) -> Option<io::Result<usize>> {
    into.reserve(LAST_BYTES);
    Some(pipe.as_mut()?.read_buf(into).await)
}

fn last_lines(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    let masked = |word: &str| {
        if word.contains("://") { mask_url(word).to_string() } else { word.to_owned() }
    };
    let shown = |line: &&str| {
        format!("\n  | {}", printable(&line.split(' ').map(masked).collect::<Vec<_>>().join(" ")))
    };
    lines[lines.len().saturating_sub(LAST_LINES)..].iter().map(shown).collect()
}

impl Running {
    fn start(mut command: tokio::process::Command) -> io::Result<Self> {
        #[cfg(unix)]
        command.process_group(0);
        let child = command.kill_on_drop(true).spawn()?;
        Ok(Self {
            #[cfg(unix)]
            group: child.id().and_then(|id| rustix::process::Pid::from_raw(id.try_into().ok()?)),
            child,
        })
    }
}

#[cfg(unix)]
impl Drop for Running {
    fn drop(&mut self) {
        if let Some(group) = self.group {
            let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
        }
    }
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown().collect::<Vec<_>>().join(" "))
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_shown_without_what_could_be_secret() {
        for (line, shown) in [
            ("curl|--retry|3|-X|{method}|{url}", "curl --retry 3 -X {method} {url}"),
            ("python3|tests/client.py|send|2.5s|{url}", "python3 tests/client.py send 2.5s {url}"),
            ("curl|-H|Authorization: hunter|-uann:hunter|{url}?t=hunter", "curl -H … … …"),
            ("app|--api-key|hunter|--token=hunter|-p|1234|{url}", "app --api-key … … -p … {url}"),
            ("curl -H hunter {url}", "curl …"),
        ] {
            let words = line.split('|').map(Into::into).collect();
            let command = Command::new(words, Duration::ZERO, http::header::ETAG).unwrap();
            assert_eq!(format!("{command:?}"), shown);
        }
    }
}
