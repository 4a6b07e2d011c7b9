//! One run of the binary, in a folder of its own.

use std::{
    path::PathBuf,
    process::Stdio,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    task::JoinHandle,
};

use super::{PATIENCE, until};

pub struct Sandbox {
    folder: TempDir,
    env: Vec<(&'static str, String)>,
    shell: Option<&'static str>,
}

/// A process that is killed if the test ends first.
pub struct Running {
    pub child: Child,
    stdout: Capture,
    stderr: Capture,
    started: Instant,
    report: PathBuf,
}

struct Capture(Arc<Mutex<Vec<u8>>>, JoinHandle<()>);

#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
    pub report: Value,
    pub took: Duration,
}

/// `stormless send`, with no configuration.
pub async fn send(args: &[&str]) -> Ran {
    Sandbox::new().send(args).await
}

impl Sandbox {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), env: Vec::new(), shell: None }
    }

    pub fn with_config(config: &str) -> Self {
        Self::new().file("stormless.toml", config)
    }

    pub fn file(self, name: &str, content: impl AsRef<[u8]>) -> Self {
        std::fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn env(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.env.push((name, value.into()));
        self
    }

    /// Has a shell run `script` and then become the binary.
    pub fn after_shell(self, script: &'static str) -> Self {
        Self { shell: Some(script), ..self }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let binary = env!("CARGO_BIN_EXE_stormless");
        let mut command = Command::new(if self.shell.is_some() { "/bin/sh" } else { binary });
        if let Some(script) = self.shell {
            command.args(["-c", &format!("{script}; exec \"$0\" \"$@\""), binary]);
        }
        command
            .args(args)
            .current_dir(&self.folder)
            .env_clear()
            .envs(self.env.clone())
            .kill_on_drop(true);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn spawn(&self, args: &[&str]) -> Running {
        let mut child = self.command(args).spawn().unwrap();
        let (stdout, stderr) = (Capture::of(child.stdout.take()), Capture::of(child.stderr.take()));
        Running { child, stdout, stderr, started: Instant::now(), report: self.path("report.json") }
    }

    pub fn start_send(&self, args: &[&str]) -> Running {
        self.spawn(&[&["send", "--report", "report.json"], args].concat())
    }

    pub async fn run(&self, args: &[&str]) -> Ran {
        self.spawn(args).end().await
    }

    pub async fn send(&self, args: &[&str]) -> Ran {
        self.start_send(args).end().await
    }
}

impl Capture {
    fn of(pipe: Option<impl AsyncRead + Send + Unpin + 'static>) -> Self {
        let (mut pipe, bytes) = (pipe.unwrap(), Arc::new(Mutex::new(Vec::new())));
        let sink = bytes.clone();
        let reader = tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(length @ 1..) = pipe.read(&mut buffer).await {
                sink.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self(bytes, reader)
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }

    async fn all(&mut self) -> Vec<u8> {
        (&mut self.1).await.unwrap();
        self.0.lock().unwrap().clone()
    }
}

impl Running {
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    pub async fn until_logged(&self, text: &str) {
        until(text, || self.stderr().contains(text)).await;
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_raw(self.child.id().unwrap() as i32).unwrap(), signal).unwrap();
    }

    pub async fn feed(mut self, input: impl AsRef<[u8]>) -> Self {
        self.child.stdin.as_mut().unwrap().write_all(input.as_ref()).await.unwrap();
        self
    }

    pub async fn end(mut self) -> Ran {
        let status =
            tokio::time::timeout(PATIENCE, self.child.wait()).await.expect("it hangs").unwrap();
        let took = self.started.elapsed();
        let stderr = String::from_utf8(self.stderr.all().await).unwrap();
        let report = std::fs::read(&self.report)
            .map_or(Value::Null, |text| serde_json::from_slice(&text).unwrap());
        Ran {
            code: status.code().expect(&stderr),
            stdout: self.stdout.all().await,
            stderr,
            report,
            took,
        }
    }
}

impl Ran {
    /// The exit code, the outcome, the stop reason and the number of attempts.
    pub fn summary(&self) -> String {
        let word = |name: &str| self.report[name].as_str().unwrap_or("-");
        let attempts = self.report["attempts"].as_array().expect(&self.stderr).len();
        format!("exit {} {} {} x{attempts}", self.code, word("outcome"), word("stop"))
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.stdout).unwrap()
    }

    /// The pause after attempt `index`, from 0.
    pub fn pause_ms(&self, index: usize) -> u64 {
        self.report["attempts"][index]["pause_ms"].as_u64().expect(&self.stderr)
    }
}
