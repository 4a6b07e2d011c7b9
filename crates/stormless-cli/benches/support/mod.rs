//! Starts the servers that the benchmarks measure, and reads from `/proc` what they have used.

#![allow(dead_code, reason = "each benchmark uses only a part of this module")]

use std::{
    error::Error,
    fs,
    net::{SocketAddr, TcpStream},
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// This is long because a guard checks its whole SQLite file before it listens.
const START_TIMEOUT: Duration = Duration::from_secs(300);

/// The binary to measure. Set `STORMLESS_BENCH_BINARY` to measure another build.
pub fn stormless_binary() -> String {
    std::env::var("STORMLESS_BENCH_BINARY")
        .unwrap_or_else(|_| env!("CARGO_BIN_EXE_stormless").into())
}

/// A server on loopback. It is killed when this is dropped.
pub struct Process {
    pub addr: SocketAddr,
    /// Whether it is one of our sidecars, and not a peer.
    pub is_ours: bool,
    child: Child,
    /// The server's stderr. It goes to a file, so that nothing has to keep reading it.
    log: NamedTempFile,
}

impl Process {
    /// Starts one of our sidecars, and blocks until it logs the address that it listens on.
    pub fn start_sidecar(command: &mut Command) -> Result<Self> {
        let mut process = Self::start(command, |log| addr_after(log, "forwarding http://"))?;
        process.is_ours = true;
        Ok(process)
    }

    /// Starts a server that is configured to listen on `port`, and blocks until it does.
    pub fn start_on_port(command: &mut Command, port: u16) -> Result<Self> {
        Self::start(command, |_| TcpStream::connect(("127.0.0.1", port)).ok()?.peer_addr().ok())
    }

    /// `find_addr` gets the log so far, and returns the server's address once it is listening.
    fn start(
        command: &mut Command,
        find_addr: impl Fn(&str) -> Option<SocketAddr>,
    ) -> Result<Self> {
        let log = NamedTempFile::new()?;
        let child = command.stdout(Stdio::null()).stderr(log.reopen()?).spawn()?;
        // This is built before the address is known, so that an error below kills the child.
        let mut process = Self { addr: ([127, 0, 0, 1], 0).into(), is_ours: false, child, log };
        process.addr = process.wait_for(find_addr)?;
        Ok(process)
    }

    /// The admin address of a sidecar that was started with `--admin`.
    pub fn admin_addr(&mut self) -> Result<SocketAddr> {
        self.wait_for(|log| addr_after(log, " on http://"))
    }

    fn wait_for(&mut self, find_addr: impl Fn(&str) -> Option<SocketAddr>) -> Result<SocketAddr> {
        let started = Instant::now();
        loop {
            sleep(Duration::from_millis(5));
            let exit = self.child.try_wait()?;
            let log = String::from_utf8_lossy(&fs::read(self.log.path())?).into_owned();
            if let Some(status) = exit {
                return Err(format!("a server ended with {status}: {log}").into());
            }
            if let Some(addr) = find_addr(&log) {
                return Ok(addr);
            }
            if started.elapsed() > START_TIMEOUT {
                return Err(format!("a server did not start to listen: {log}").into());
            }
        }
    }

    /// Sends it SIGTERM, and waits until it has ended.
    pub fn stop(mut self) -> Result<()> {
        kill_process(Pid::from_child(&self.child), Signal::TERM)?;
        self.child.wait()?;
        Ok(())
    }

    /// The CPU time of all its threads, in user space and in the kernel, in microseconds.
    pub fn cpu_micros(&self) -> Result<f64> {
        let mut nanos = 0.0;
        for thread in fs::read_dir(self.proc_path("task"))? {
            let times = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += times.split(' ').next().unwrap_or_default().parse::<f64>()?;
        }
        Ok(nanos / 1e3)
    }

    /// The share of its CPU time that it has spent in the kernel.
    pub fn kernel_share(&self) -> Result<f64> {
        let stat = fs::read_to_string(self.proc_path("stat"))?;
        let mut ticks = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11);
        let mut next = || ticks.next().unwrap_or_default().parse::<f64>();
        let (user, kernel) = (next()?, next()?);
        Ok(kernel / (user + kernel))
    }

    pub fn resident_mib(&self) -> Result<f64> {
        self.status_mib("VmRSS:")
    }

    pub fn peak_mib(&self) -> Result<f64> {
        self.status_mib("VmHWM:")
    }

    pub fn open_files(&self) -> Result<usize> {
        Ok(fs::read_dir(self.proc_path("fd"))?.count())
    }

    fn status_mib(&self, label: &str) -> Result<f64> {
        Ok(number_after(&fs::read_to_string(self.proc_path("status"))?, label)? / 1024.0)
    }

    fn proc_path(&self, name: &str) -> String {
        format!("/proc/{}/{name}", self.child.id())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The number that follows `label` at the start of a line.
pub fn number_after(text: &str, label: &str) -> Result<f64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next());
    Ok(rest.ok_or_else(|| format!("there is no {label}"))?.parse()?)
}

/// The address that follows `prefix`. White space must follow it, or its port may be half written.
fn addr_after(log: &str, prefix: &str) -> Option<SocketAddr> {
    log.split_once(prefix)?.1.split_once(char::is_whitespace)?.0.parse().ok()
}
