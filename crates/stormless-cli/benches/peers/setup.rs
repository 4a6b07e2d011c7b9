//! Configures the servers that are compared, and runs the tools that load them.

use std::{fs, net::TcpListener, path::PathBuf, process::Command};

use tempfile::TempDir;

use crate::support::{Process, Result, stormless_binary};

/// The core of what is measured. The load and the service share the other.
pub const OWN_CORE: &str = "0";
pub const OTHER_CORE: &str = "1";

/// A folder, and a service that responds to every request with a 200.
pub struct Bench {
    pub service: Process,
    folder: TempDir,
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
            self.service.addr.port()
        );
        let location =
            "proxy_pass http://service; proxy_http_version 1.1; proxy_set_header Connection '';";
        nginx(&self.folder, OWN_CORE, &upstream, location)
    }

    pub fn haproxy(&self) -> Result<Process> {
        let (port, service) = (free_port()?, self.service.addr.port());
        let config = format!(
            "global\n nbthread 1\n maxconn 1000\ndefaults\n mode http\n timeout connect 3s\n timeout client 30s\n timeout server 30s\n\
             listen bench\n bind 127.0.0.1:{port}\n server service 127.0.0.1:{service}\n"
        );
        Process::start_on_port(
            pinned_command(Some(OWN_CORE), "haproxy")
                .arg("-f")
                .arg(self.file("haproxy.cfg", &config)?),
            port,
        )
    }

    /// Starts one of our sidecars in front of the service.
    pub fn sidecar(&self, core: Option<&str>, args: &[&str]) -> Result<Process> {
        let upstream = format!("http://{}", self.service.addr);
        let mut command = pinned_command(core, &stormless_binary());
        command.current_dir(&self.folder).args(args);
        Process::start_sidecar(command.args(["--upstream", &upstream, "--listen", "0"]))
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
    Process::start_on_port(
        pinned_command(Some(core), "nginx")
            .args(["-e", "stderr", "-p"])
            .arg(folder.path())
            .arg("-c")
            .arg(file),
        port,
    )
}

/// A command, kept to `core` if there is one.
pub fn pinned_command(core: Option<&str>, program: &str) -> Command {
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
