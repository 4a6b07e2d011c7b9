//! `--service-keepalive off`, for a service that closes its idle connections when it restarts.

use rustix::process::Signal;
use stormless_faults::Step;

use super::setup::{Keys, Kind};
use crate::support::{
    Proxy, Sandbox, ms,
    processes::{Process, private_address},
    server,
};

#[tokio::test]
async fn each_keyed_write_has_a_connection_of_its_own() {
    let (keys, service) = (Keys::new(Kind::Memory).await, server([Step::status(201)]));
    let guard = keys.guard(&service, &["--service-keepalive", "off"]).await;
    for name in ["a", "b", "c"] {
        guard.get("/").await;
        keys.post(&guard, name).await;
    }
    let requests = service.requests();
    for write in requests.iter().filter(|request| request.method() == "POST") {
        let sharers = requests.iter().filter(|other| other.connection() == write.connection());
        assert_eq!(sharers.count(), 1);
    }
    assert_eq!(requests[0].header("connection"), None);
}

#[tokio::test]
#[ignore = "needs nginx: run .ci/with-stores"]
async fn reloads_of_nginx_leave_no_key_unknown() {
    let (keys, addr) = (Keys::new(Kind::Memory).await, private_address());
    let temporary: String = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind}; "))
        .concat();
    let config = format!(
        "daemon off; pid nginx.pid; error_log stderr; events {{}}
         http {{ access_log off; {temporary} server {{ listen {addr}; return 204; }} }}"
    );
    let files = Sandbox::new().file("nginx.conf", config);
    let args = ["-e", "stderr", "-p", ".", "-c", "nginx.conf"];
    let nginx = Process::start("nginx", &args, &files.path(""), addr).await;
    let args =
        format!("guard --upstream http://{addr} --listen 0 --store memory --service-keepalive off");
    let guard = Proxy::launch(Sandbox::new(), &args.split(' ').collect::<Vec<_>>()).await;

    let write = async || loop {
        assert_eq!(keys.post(&guard, &fastrand::u64(..).to_string()).await, "204 ");
    };
    let reload = async {
        for _ in 0..20 {
            tokio::time::sleep(ms(200)).await;
            nginx.tell(Signal::HUP);
        }
    };
    tokio::select! {
        () = reload => {}
        _ = async { tokio::join!(write(), write(), write(), write(), write(), write()) } => {}
    }
}
