//! The servers that a benchmark starts, and what they have used.

use std::{
    fs,
    net::{TcpListener, TcpStream},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::Duration,
};

use tempfile::TempDir;

use crate::Result;

/// The core of what is measured. The load and the service share the other.
pub const OWN_CORE: &str = "0";
pub const OTHER_CORE: &str = "1";

/// A folder, and a service that answers every request with a 200.
pub struct Bench {
    pub service: Process,
    folder: TempDir,
}

/// A server on loopback, which is killed when this is dropped.
pub struct Process {
    child: Child,
    pub port: u16,
}

impl Bench {
    pub fn new() -> Result<Self> {
        // Not the system's own temporary folder, which may be in memory and never sync.
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        let service = nginx(&folder, OTHER_CORE, "", "return 200 '{\"id\":17}';")?;
        Ok(Self { service, folder })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn file(&self, name: &str, text: &str) -> Result<PathBuf> {
        fs::write(self.path(name), text)?;
        Ok(self.path(name))
    }

    pub fn nginx_proxy(&self) -> Result<Process> {
        let upstream = format!(
            "upstream service {{ server 127.0.0.1:{}; keepalive 128; keepalive_requests 100000000; }}",
            self.service.port
        );
        let location =
            "proxy_pass http://service; proxy_http_version 1.1; proxy_set_header Connection '';";
        nginx(&self.folder, OWN_CORE, &upstream, location)
    }

    pub fn haproxy(&self) -> Result<Process> {
        let (port, service) = (free_port()?, self.service.port);
        let config = format!(
            "global\n nbthread 1\n maxconn 1000\ndefaults\n mode http\n timeout connect 3s\n timeout client 30s\n timeout server 30s\n\
             listen bench\n bind 127.0.0.1:{port}\n server service 127.0.0.1:{service}\n"
        );
        Process::start(
            on(Some(OWN_CORE), "haproxy").arg("-f").arg(self.file("haproxy.cfg", &config)?),
            port,
        )
    }

    /// One of our sidecars. `STORMLESS_BENCH_BINARY` names another build to measure.
    pub fn sidecar(&self, core: Option<&str>, args: &[&str]) -> Result<Process> {
        let binary = std::env::var("STORMLESS_BENCH_BINARY");
        let (port, upstream) = (free_port()?, format!("http://127.0.0.1:{}", self.service.port));
        let mut command = on(core, binary.as_deref().unwrap_or(env!("CARGO_BIN_EXE_stormless")));
        // The end of each round leaves some writes unknown, and each of those is logged.
        command.current_dir(&self.folder).args(args).stderr(fs::File::create(self.path("log"))?);
        Process::start(command.args(["--upstream", &upstream, "--listen", &port.to_string()]), port)
    }
}

fn nginx(folder: &TempDir, core: &str, upstream: &str, location: &str) -> Result<Process> {
    let port = free_port()?;
    let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path temp;"));
    let config = format!(
        "daemon off; master_process off; pid {port}.pid; events {{ worker_connections 1024; }}
         http {{ {} access_log off; keepalive_requests 100000000; {upstream}
                 server {{ listen 127.0.0.1:{port}; location / {{ {location} }} }} }}",
        paths.concat()
    );
    let file = folder.path().join(format!("{port}.conf"));
    fs::write(&file, config)?;
    Process::start(
        on(Some(core), "nginx").args(["-e", "stderr", "-p"]).arg(folder.path()).arg("-c").arg(file),
        port,
    )
}

/// A command, kept to `core` if there is one.
pub fn on(core: Option<&str>, program: &str) -> Command {
    let mut command = Command::new(core.map_or(program, |_| "taskset"));
    // Debian keeps servers off an ordinary user's path.
    command.env("PATH", format!("{}:/usr/sbin", std::env::var("PATH").unwrap_or_default()));
    command.args(core.iter().flat_map(|core| ["-c", core, program]));
    command
}

/// What `command` prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let ran = command.output().map_err(|error| format!("cannot run {name}: {error}"))?;
    if !ran.status.success() {
        return Err(format!("{name} failed: {}", String::from_utf8_lossy(&ran.stderr)).into());
    }
    Ok(String::from_utf8(ran.stdout)?)
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

impl Process {
    fn start(command: &mut Command, port: u16) -> Result<Self> {
        let mut process = Self { child: command.stdout(Stdio::null()).spawn()?, port };
        // A guard checks its whole file first.
        for _ in 0..6000 {
            sleep(Duration::from_millis(50));
            if let Some(status) = process.child.try_wait()? {
                return Err(format!("a server ended with {status}").into());
            }
            if TcpStream::connect(("127.0.0.1", port)).is_ok() {
                return Ok(process);
            }
        }
        Err("a server did not open its port".into())
    }

    /// The time that all its threads have spent on a core, in the kernel too, in microseconds.
    pub fn cpu_micros(&self) -> Result<f64> {
        let mut nanos = 0.0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            let times = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += times.split(' ').next().unwrap_or_default().parse::<f64>()?;
        }
        Ok(nanos / 1e3)
    }

    /// The kernel's share of that time so far.
    pub fn kernel_share(&self) -> Result<f64> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.child.id()))?;
        let mut ticks = stat.rsplit(") ").next().unwrap_or_default().split(' ').skip(11);
        let mut next = || ticks.next().unwrap_or_default().parse::<f64>();
        let (user, kernel) = (next()?, next()?);
        Ok(kernel / (user + kernel))
    }

    pub fn peak_mib(&self) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        Ok(crate::load::word_after(&status, "VmHWM:")?.parse::<f64>()? / 1024.0)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
