//! A write over a bare socket, with no async runtime. Only the code that makes the connection
//! knows whether the request can have left, so it says so in its error.
//!
//! ```sh
//! cargo run -p stormless-examples --bin with-blocking
//! ```

use std::{
    io,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use stormless::{Engine, Fault, Safety, Signal};
use stormless_faults::{Server, Step};

enum Failure {
    Unsent,
    Lost,
}

fn place_order(addr: SocketAddr, limit: Duration) -> Result<String, Failure> {
    let mut socket = TcpStream::connect_timeout(&addr, limit).map_err(|_| Failure::Unsent)?;
    let mut exchange = || -> io::Result<String> {
        socket.set_read_timeout(Some(limit))?;
        socket.write_all(b"POST /orders HTTP/1.0\r\ncontent-length: 6\r\n\r\nsku=A1")?;
        let mut answer = String::new();
        socket.read_to_string(&mut answer)?;
        Ok(answer)
    };
    exchange().ok().filter(|answer| answer.starts_with("HTTP/1.0 201")).ok_or(Failure::Lost)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let service = Server::builder().closed().start([Step::status(201)])?;

    let placed = Engine::default().operation("orders", Safety::Never).run_blocking(
        |attempt| {
            if attempt.number() == 3 {
                service.open().map_err(|_| Failure::Unsent)?;
            }
            place_order(service.addr(), attempt.time_limit())
        },
        |result, _| match result {
            Ok(_) => Signal::success(),
            Err(Failure::Unsent) => Signal::from_fault(Fault::Connect).not_applied(),
            Err(Failure::Lost) => Signal::from_fault(Fault::ConnectionLost),
        },
    )?;
    for attempt in placed.report().attempts() {
        println!("attempt {}: {attempt}", attempt.number());
    }
    println!("the service got {} request", service.request_count());
    Ok(())
}
