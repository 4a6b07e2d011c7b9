//! Servers that a test starts, which can be killed, frozen and started again.

use std::{
    fs::File,
    net::SocketAddr,
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering::SeqCst},
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::{net::TcpStream, time::sleep};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A loopback address of its own. No outgoing connection can take its port while its server is down.
pub fn private_address() -> SocketAddr {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let [.., high, low] = std::process::id().to_be_bytes();
    ([127, high, low, 77], 10_000 + NEXT.fetch_add(1, SeqCst)).into()
}

/// A server in a process group of its own, which ends with this value.
pub struct Process {
    command: Command,
    child: Child,
    addr: SocketAddr,
    log: tempfile::NamedTempFile,
}

impl Process {
    /// Starts `program` in `folder`, and waits until it listens on `addr`.
    pub async fn start(program: &str, args: &[&str], folder: &Path, addr: SocketAddr) -> Self {
        let mut command = Command::new(program);
        command.args(args);
        Self::spawn(command, folder, addr).await
    }

    pub async fn spawn(mut command: Command, folder: &Path, addr: SocketAddr) -> Self {
        // Not in `folder`, whose disk may fill.
        let log = tempfile::NamedTempFile::new().unwrap();
        command.current_dir(folder).process_group(0).stdin(Stdio::null());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        let file = || File::options().append(true).open(&log).unwrap();
        command.stdout(file()).stderr(file());
        let child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let mut process = Self { command, child, addr, log };
        process.until_listening().await;
        process
    }

    async fn until_listening(&mut self) {
        let started = Instant::now();
        while TcpStream::connect(self.addr).await.is_err() {
            let is_hopeless =
                self.child.try_wait().unwrap().is_some() || started.elapsed() > ms(30_000);
            assert!(!is_hopeless, "{:?} did not start: {}", self.command, self.log());
            sleep(ms(10)).await;
        }
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap()
    }

    /// PostgreSQL's children each leave its process group, so they are signalled one by one.
    fn signal(&self, signal: Signal) {
        let (id, leader) = (self.child.id(), Pid::from_child(&self.child));
        // It must start no more of them meanwhile.
        let _ = kill_process(leader, Signal::STOP);
        for entry in std::fs::read_dir("/proc").unwrap().flatten() {
            let status = std::fs::read_to_string(entry.path().join("status")).unwrap_or_default();
            if status.contains(&format!("\nPPid:\t{id}\n"))
                && let Ok(child) = entry.file_name().to_string_lossy().parse()
            {
                let _ = kill_process(Pid::from_raw(child).unwrap(), signal);
            }
        }
        let _ = kill_process_group(leader, signal);
    }

    fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Sends the server alone `signal`.
    pub fn tell(&self, signal: Signal) {
        let _ = kill_process(Pid::from_child(&self.child), signal);
    }

    /// Sends the server alone `signal`, and waits for its end.
    pub async fn stop(&mut self, signal: Signal) {
        if self.is_running() {
            self.tell(signal);
        }
        while self.is_running() {
            sleep(ms(1)).await;
        }
    }

    pub async fn kill(&mut self) {
        if self.is_running() {
            self.signal(Signal::KILL);
        }
        self.stop(Signal::KILL).await;
    }

    /// A server may refuse to start while the children of its last run are still ending.
    pub async fn restart_if_ended(&mut self) {
        let started = Instant::now();
        while !self.is_running() || TcpStream::connect(self.addr).await.is_err() {
            assert!(started.elapsed() < ms(30_000), "{:?}: {}", self.command, self.log());
            if !self.is_running() {
                self.child = self.command.spawn().unwrap();
            }
            sleep(ms(10)).await;
        }
    }

    pub async fn kill_and_restart(&mut self) {
        self.kill().await;
        self.restart_if_ended().await;
    }

    pub async fn freeze_for(&self, millis: u64) {
        self.signal(Signal::STOP);
        sleep(ms(millis)).await;
        self.signal(Signal::CONT);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            self.signal(Signal::KILL);
        }
        let _ = self.child.wait();
    }
}
