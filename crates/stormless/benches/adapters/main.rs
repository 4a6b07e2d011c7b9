//! The time that each adapter adds to a call that succeeds, beside its peers, in interleaved rounds.
//!
//! `cargo bench -p stormless --bench adapters [-- tower|reqwest|closure|matching]`.
//! Nothing is sent: the client below answers at once.

#![allow(clippy::unwrap_used, clippy::print_stdout, reason = "it is run by hand")]

mod layers;
mod middleware;

use std::{
    hint::black_box,
    pin::pin,
    task::{Context, Waker},
    time::Instant,
};

use stormless::{Config, Endpoint, Engine, Safety, Signal, Upstream};

const ROUNDS: usize = 21;
const CALLS: u32 = 20_000;
const URL: &str = "https://orders.example/v1/orders/17";
const HEADERS: [(&str, &str); 3] = [
    ("authorization", "Bearer 0123456789abcdef"),
    ("accept", "application/json"),
    ("user-agent", "shop/1.0"),
];

/// A name, and one call.
type Arm = (&'static str, Box<dyn FnMut()>);

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let _inside = runtime.enter();
    compare("tower", layers::arms());
    compare("reqwest", middleware::arms());
    compare("closure", closures());
    compare("matching", matching());
}

/// An engine with one upstream of this many endpoints.
fn engine(endpoints: usize, sends_own_headers: bool) -> Engine {
    let others = (1..endpoints).map(|number| format!("/things{number}/{{id}}"));
    let upstream = others
        .chain(["/orders/{id}".into()])
        .fold(Upstream::new("orders", "https://orders.example/v1"), |upstream, path| {
            upstream.endpoint(Endpoint::new(http::Method::GET, path))
        });
    Engine::builder(Config::new().upstream(upstream))
        .metrics(false)
        .own_headers(sends_own_headers)
        .build()
        .unwrap()
}

fn finish<T, E>(call: impl Future<Output = Result<T, E>>) {
    let polled = pin!(call).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(black_box(polled), std::task::Poll::Ready(Ok(_))));
}

fn closures() -> Vec<Arm> {
    let (engine, work) = (engine(1, true), || std::future::ready(black_box(Ok::<_, ()>(17))));
    let call = move || {
        finish(engine.operation("orders", Safety::Read).run(|_| work(), |_, _| Signal::success()))
    };
    vec![
        ("the closure alone", Box::new(move || finish(work()))),
        ("reading the clock", Box::new(|| _ = black_box(Instant::now()))),
        ("stormless", Box::new(call)),
    ]
}

fn matching() -> Vec<Arm> {
    let among = |endpoints| {
        let engine = engine(endpoints, true);
        Box::new(move || {
            _ = black_box(engine.operation_for(
                "orders",
                &http::Method::GET,
                black_box("/things7/17"),
            ))
        })
    };
    vec![
        ("nothing", Box::new(|| {})),
        ("10 endpoints", among(10)),
        ("1,000 endpoints", among(1000)),
    ]
}

/// The first arm is taken off the others, and the second is the peer.
fn compare(title: &str, mut arms: Vec<Arm>) {
    if std::env::args().skip(1).any(|word| !word.starts_with('-') && word != title) {
        return;
    }
    let mut added = vec![Vec::new(); arms.len()];
    for _ in 0..ROUNDS {
        let times: Vec<_> = arms
            .iter_mut()
            .map(|(_, call)| {
                let started = Instant::now();
                (0..CALLS).for_each(|_| call());
                started.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
            })
            .collect();
        added.iter_mut().zip(&times).for_each(|(samples, time)| samples.push(time - times[0]));
    }
    let median =
        |mut samples: Vec<f64>| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
    let allocations: Vec<_> =
        arms.iter_mut().map(|(_, call)| allocation_counter::measure(call).count_total).collect();
    println!("{title:<44} ns added  × peer  allocations added");
    for (row, (name, _)) in arms.iter().enumerate().skip(1) {
        let ratio =
            median(added[row].iter().zip(&added[1]).map(|(ours, peer)| ours / peer).collect());
        println!(
            "{name:<44} {:>8.0}  {ratio:>6.2}  {:>17}",
            median(added[row].clone()),
            allocations[row] - allocations[0]
        );
    }
    println!();
}
