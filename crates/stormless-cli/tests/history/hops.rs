//! Real nginx and HAProxy, in front of the guards or the service.

use std::{net::SocketAddr, path::Path};

use crate::{
    arms::{Arm, Hop, Wire},
    processes::{Process, private_address},
};

/// The file with a hop's certificate and key.
pub const IDENTITY: &str = "server.pem";

impl Hop {
    /// The base path below which it serves the upstream.
    pub fn base_path(self) -> &'static str {
        match self {
            Self::Nginx => "/api",
            Self::Haproxy => "",
        }
    }

    pub async fn start(self, arm: &Arm, to: &[SocketAddr], folder: &Path) -> (Process, SocketAddr) {
        let addr = private_address();
        let (program, config, args): (_, _, &[_]) = match self {
            Self::Nginx => {
                ("nginx", nginx(arm, addr, to), &["-e", "stderr", "-p", ".", "-c", "hop.conf"])
            }
            Self::Haproxy => ("haproxy", haproxy(arm, addr, to), &["-db", "-f", "hop.conf"]),
        };
        std::fs::write(folder.join("hop.conf"), config).unwrap();
        (Process::start(program, args, folder, addr).await, addr)
    }
}

/// `proxy_pass` with a path makes nginx decode and normalise each request's path.
fn nginx(arm: &Arm, addr: SocketAddr, to: &[SocketAddr]) -> String {
    let servers: String = to.iter().map(|to| format!("server {to} max_fails=0; ")).collect();
    let listen = match arm.wire {
        Wire::Http1 => String::new(),
        Wire::Http2 => "http2".into(),
        Wire::Http2OverTls => {
            format!("ssl http2; ssl_certificate {IDENTITY}; ssl_certificate_key {IDENTITY}")
        }
    };
    let retries = if arm.hop_retries {
        "proxy_read_timeout 250ms; proxy_next_upstream error timeout http_503 non_idempotent;"
    } else {
        ""
    };
    let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind}; "))
        .concat();
    format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr crit;
         events {{ worker_connections 8192; }}
         http {{
             access_log off; {temporary} client_body_buffer_size 1m; keepalive_requests 200;
             upstream next {{ {servers} keepalive 256; }}
             server {{
                 listen {addr} backlog=4096 {listen};
                 location /api/ {{
                     proxy_pass http://next/; proxy_http_version 1.1;
                     proxy_set_header Connection ''; {retries}
                 }}
             }}
         }}"
    )
}

fn haproxy(arm: &Arm, addr: SocketAddr, to: &[SocketAddr]) -> String {
    let servers: String = to.iter().map(|to| format!("    server s{} {to}\n", to.port())).collect();
    let listen = match arm.wire {
        Wire::Http1 => String::new(),
        Wire::Http2 => "proto h2".into(),
        Wire::Http2OverTls => format!("ssl crt {IDENTITY} alpn h2"),
    };
    let retries = if arm.hop_retries {
        "timeout server 250ms\n    retry-on all-retryable-errors\n    retries 2\n    option redispatch 1"
    } else {
        "timeout server 10s"
    };
    format!(
        "global\n    nbthread 1\n    maxconn 2000
listen hop\n    mode http\n    bind {addr} {listen}\n    timeout connect 1s\n    timeout client 10s
    {retries}\n{servers}"
    )
}
