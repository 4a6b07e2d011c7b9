//! Two POSTs whose responses are lost: one to an endpoint that honours keys, and one that does not.
//!
//! ```sh
//! cargo run -p stormless-examples --bin with-reqwest
//! ```

use stormless::{Config, Engine, ResponseExt, reqwest::ErrorExt};
use stormless_faults::{Server, Step};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let service =
        Server::start([Step::close(), Step::status(201).body("order 17"), Step::close()])?;
    let config = Config::from_toml(&format!(
        r#"
        [[upstream]]
        url = "{}"

        [[upstream.endpoint]]
        method = "POST"
        path = "/orders"
        safety = "key"
        "#,
        service.url("")
    ))?;
    let client = Engine::new(config)?.reqwest(reqwest::Client::builder())?.build();

    let response =
        client.post(service.url("/orders")).body("sku=A1").send().await?.error_for_status()?;
    if let Some(report) = response.report() {
        println!("/orders: {report}");
    }

    match client.post(service.url("/refunds")).body("order=17").send().await {
        Ok(response) => println!("/refunds: {}", response.status()),
        Err(error) if error.is_unknown() => {
            println!("/refunds: look it up, and do not send it again: {error}")
        }
        Err(error) => return Err(error.into()),
    }
    println!("the service got {} requests", service.request_count());
    Ok(())
}
