//! A client that is a program. It is run once for each call, with no shell.

use std::{ffi::OsString, fmt, io, process::Stdio, time::Duration};

use http::{HeaderName, Method};
use stormless_report::{duration, printable};
use tokio::{io::AsyncReadExt, process::Child, time::timeout};

use super::secrets;
use crate::drill::{Error, fault_server::FaultServer, new_key, report::ClientResult};

/// How much of its stderr is kept, to explain a command that never connects.
const LAST_BYTES: usize = 2048;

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
            return Err(Error::unusable(
                "the command needs {url} where the drill's address goes, as in: curl -X {method} {url}",
            ));
        }
        Ok(Self { words, start_timeout, key_header })
    }

    pub(super) async fn call(
        &self,
        fault_server: &FaultServer,
        method: &Method,
        deadline: Duration,
    ) -> Result<ClientResult, Error> {
        let command = self.with_placeholders(&[
            ("{url}", format!("http://{}/orders", fault_server.addr)),
            ("{method}", method.to_string()),
            ("{key}", new_key()?),
            ("{deadline}", deadline.as_secs_f64().to_string()),
        ]);
        // Spawning a program blocks, which on this thread would distort the timing of the other
        // calls.
        let started = tokio::task::spawn_blocking(|| Running::start(command)).await;
        let mut running = started.map_err(Error::unusable)?.map_err(|error| {
            let program = printable(&secrets::shown(&self.words).next().unwrap_or_default());
            Error::Unusable(format!("cannot run `{program}`: {error}"))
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
                status = running.child.wait() => match status.map_err(Error::unusable)? {
                    status if fault_server.attempts().is_empty() => format!("it ended ({status}) with no request"),
                    status => return Ok(ClientResult { exit_code: status.code(), ..ClientResult::default() }),
                },
                Err(_) = timeout(self.start_timeout, fault_server.until_requests(1)) => {
                    format!("it sent no request in {} (see --start-timeout)", duration(self.start_timeout))
                }
                () = &mut reading => String::new(),
            };
            let _ = timeout(Duration::from_millis(100), reading).await;
            problem
        };
        let stderr_tail = secrets::last_lines(&tail, &self.words);
        Err(Error::Unusable(format!("the command never connected: {problem}{stderr_tail}")))
    }

    fn with_placeholders(&self, placeholders: &[(&str, String)]) -> tokio::process::Command {
        let fill = |word: &OsString| match word.to_str() {
            Some(text) => {
                let fill = |text: String, (placeholder, value): &(&str, String)| {
                    text.replace(placeholder, value)
                };
                placeholders.iter().fold(text.to_owned(), fill).into()
            }
            None => word.clone(),
        };
        let mut words = self.words.iter().map(fill);
        let mut command = tokio::process::Command::new(words.next().unwrap_or_default());
        command.args(words).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        // The fault server is on loopback, which a proxy could not reach.
        let listed =
            std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY")).unwrap_or_default();
        if listed != "*" {
            let hosts = format!("127.0.0.1,{listed}");
            command.envs(["no_proxy", "NO_PROXY"].map(|name| (name, hosts.trim_end_matches(','))));
        }
        command
    }
}

async fn read_more(
    pipe: &mut Option<tokio::process::ChildStderr>,
    into: &mut Vec<u8>,
) -> Option<io::Result<usize>> {
    into.reserve(LAST_BYTES);
    Some(pipe.as_mut()?.read_buf(into).await)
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
        f.write_str(&secrets::shown(&self.words).collect::<Vec<_>>().join(" "))
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
