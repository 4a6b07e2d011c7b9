//! A running proxy or guard, and what it holds.

use std::{fs, net::SocketAddr, path::PathBuf, process::Stdio};

use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::{Result, caller::Caller};

pub const BOTH: [&str; 2] = ["proxy", "guard"];

/// It is killed when this is dropped.
pub struct Sidecar {
    pub addr: SocketAddr,
    admin: SocketAddr,
    proc: PathBuf,
    _child: Child,
    folder: TempDir,
}

/// How a sidecar differs from the defaults.
#[derive(Clone, Copy, Default)]
pub struct Setup<'a> {
    pub flags: &'a str,
    /// Lines for the proxy's upstream, and for its one keyed endpoint.
    pub upstream: &'a str,
    pub endpoint: &'a str,
    pub max_files: Option<usize>,
}

impl Sidecar {
    /// The guard keeps its keys in SQLite. `STORMLESS_BENCH_BINARY` names another build to measure.
    pub async fn start(kind: &str, to: SocketAddr, setup: Setup<'_>) -> Result<Self> {
        let Setup { flags, upstream, endpoint, max_files } = setup;
        let (folder, url) = (TempDir::new()?, format!("http://{to}"));
        let config = format!(
            "[[upstream]]\nurl = '{url}'\n{upstream}\n\
             [[upstream.endpoint]]\nmethod = 'POST'\npath = '/{{*any}}'\nsafety = 'key'\n{endpoint}"
        );
        fs::write(folder.path().join("stormless.toml"), config)?;
        let binary = std::env::var("STORMLESS_BENCH_BINARY");
        // The soft limit is the one that most systems start a process with.
        let limit = max_files.map_or("-S -n 1024".into(), |most| format!("-n {most}"));
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", &format!("ulimit {limit}; exec \"$0\" \"$@\"")])
            .arg(binary.as_deref().unwrap_or(env!("CARGO_BIN_EXE_stormless")))
            .args([kind, "--upstream", &url, "--listen", "0", "--admin", "0"])
            .args((kind == "guard").then_some("--anonymous"))
            .args(flags.split_whitespace());
        command.current_dir(&folder).env_clear().stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn()?;
        let proc = format!("/proc/{}", child.id().ok_or("the sidecar has ended")?).into();
        let mut log = BufReader::new(child.stderr.take().ok_or("the sidecar has no log")?);
        let mut said = String::new();
        while log.read_line(&mut said).await? > 0 {
            let after = |words| said.split(words).nth(1)?.split(' ').next()?.parse().ok();
            if let Some((addr, admin)) = after("forwarding http://").zip(after(" on http://")) {
                tokio::spawn(
                    async move { tokio::io::copy_buf(&mut log, &mut tokio::io::sink()).await },
                );
                return Ok(Self { addr, admin, proc, _child: child, folder });
            }
        }
        Err(format!("a sidecar did not start: {said}").into())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.mib("VmRSS:")
    }

    pub fn peak_mib(&self) -> Result<f64> {
        self.mib("VmHWM:")
    }

    fn mib(&self, label: &str) -> Result<f64> {
        Ok(number_after(&fs::read_to_string(self.proc.join("status"))?, label)? / 1024.0)
    }

    pub fn open_files(&self) -> Result<usize> {
        Ok(fs::read_dir(self.proc.join("fd"))?.count())
    }

    pub async fn metric(&self, name: &str) -> Result<f64> {
        let mut caller = Caller::connect(self.admin).await?;
        caller.send("GET /metrics", "", b"").await?;
        number_after(&String::from_utf8(caller.answer().await?.body)?, name)
    }
}

fn number_after(text: &str, label: &str) -> Result<f64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    Ok(rest.ok_or_else(|| format!("there is no {label}"))?.parse()?)
}
