//! The processes in a write's path, which can be killed, frozen and started again.

use std::{
    fs::File,
    net::SocketAddr,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering::SeqCst},
    time::Instant,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{net::TcpStream, time::sleep};

use crate::ms;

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
    log: PathBuf,
}

impl Process {
    /// Starts `program` in `folder`, and waits until it listens on `addr`.
    pub async fn start(program: &str, args: &[&str], folder: &Path, addr: SocketAddr) -> Self {
        let log = folder.join(format!("{}.log", addr.port()));
        let mut command = Command::new(program);
        command.args(args).current_dir(folder).process_group(0);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
        let child = command.spawn().unwrap_or_else(|error| panic!("{program}: {error}"));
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

    fn signal(&self, signal: Signal) {
        let _ = kill_process_group(Pid::from_child(&self.child), signal);
    }

    pub async fn kill_and_restart(&mut self) {
        self.signal(Signal::KILL);
        while self.child.try_wait().unwrap().is_none() {
            sleep(ms(1)).await;
        }
        self.child = self.command.spawn().unwrap();
        self.until_listening().await;
    }

    pub async fn freeze_for(&self, millis: u64) {
        self.signal(Signal::STOP);
        sleep(ms(millis)).await;
        self.signal(Signal::CONT);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.child.wait();
    }
}
