//! A running proxy or guard, and what it holds.

use std::{fs, net::SocketAddr, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::{
    caller::Caller,
    support::{Process, Result, number_after, stormless_binary},
};

pub const BOTH: [&str; 2] = ["proxy", "guard"];

/// It is killed when this is dropped.
pub struct Sidecar {
    pub process: Process,
    admin: SocketAddr,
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
    /// Starts a `kind` of sidecar in front of `to`. The guard keeps its keys in SQLite.
    pub fn start(kind: &str, to: SocketAddr, setup: Setup<'_>) -> Result<Self> {
        let Setup { flags, upstream, endpoint, max_files } = setup;
        let (folder, url) = (TempDir::new()?, format!("http://{to}"));
        let config = format!(
            "[[upstream]]\nurl = '{url}'\n{upstream}\n\
             [[upstream.endpoint]]\nmethod = 'POST'\npath = '/{{*any}}'\nsafety = 'key'\n{endpoint}"
        );
        fs::write(folder.path().join("stormless.toml"), config)?;
        // The soft limit is the one that most systems start a process with.
        let limit = max_files.map_or("-S -n 1024".into(), |most| format!("-n {most}"));
        let mut command = Command::new("/bin/sh");
        command
            .args(["-c", &format!("ulimit {limit}; exec \"$0\" \"$@\"")])
            .arg(stormless_binary())
            .args([kind, "--upstream", &url, "--listen", "0", "--admin", "0"])
            .args(flags.split_whitespace());
        if kind == "guard" {
            command.arg("--anonymous");
        }
        let mut process = Process::start_sidecar(command.current_dir(&folder).env_clear())?;
        Ok(Self { admin: process.admin_addr()?, process, folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub async fn metric(&self, name: &str) -> Result<f64> {
        let mut caller = Caller::connect(self.admin).await?;
        caller.send("GET /metrics", "", b"").await?;
        number_after(&String::from_utf8(caller.response().await?.body)?, name)
    }
}
