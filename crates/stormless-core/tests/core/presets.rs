//! What a preset brings, and what wins over it.

use http::Method;
use stormless_core::{__private::KeyTermsInternals, Config, Safety, routing::Routes};

use crate::support::ms;

fn routes(preset: &str, above: &str, below: &str) -> Routes {
    let file = format!(
        "{above}\n[[upstream]]\nname = 'a'\nurl = 'https://a.example/v1'\npreset = '{preset}'\n{below}"
    );
    Routes::new(&Config::from_toml(&file).unwrap()).unwrap()
}

#[test]
fn only_a_vendor_that_takes_keys_everywhere_makes_a_post_safe() {
    for preset in ["stripe", "adyen", "PayPal", "github", "openai", "anthropic"] {
        let routes = routes(preset, "", "");
        let safety = |method| routes.upstream_named("a").route(&method, "/things").safety;
        assert_eq!(
            safety(Method::POST),
            if preset == "stripe" { Safety::Key } else { Safety::Never }
        );
        assert_eq!(safety(Method::PATCH), Safety::Never);
    }
}

#[test]
fn every_layer_of_the_file_wins_over_the_preset() {
    let deadline = |above, below| {
        routes("openai", above, below)
            .upstream_named("a")
            .route(&Method::POST, "/a")
            .contract
            .policy
            .deadline
    };
    assert_eq!(deadline("", ""), ms(600_000));
    assert_eq!(deadline("[policy]\ndeadline = '1s'", ""), ms(1000));
    assert_eq!(deadline("", "policy = { deadline = '2s' }"), ms(2000));

    let overloaded = 529.try_into().unwrap();
    let is_not_applied = |below| {
        routes("anthropic", "", below)
            .upstream_named("a")
            .route(&Method::POST, "/a")
            .not_applied
            .contains(overloaded)
    };
    assert!(is_not_applied("") && !is_not_applied("not_applied = []"));

    let endpoint = |lines| format!("[[upstream.endpoint]]\nmethod = 'POST'\npath = '/a'\n{lines}");
    let safety = |lines| {
        routes("stripe", "", &endpoint(lines)).upstream_named("a").route(&Method::POST, "/a").safety
    };
    assert_eq!([safety("owner = 'us'"), safety("safety = 'never'")], [Safety::Key, Safety::Never]);

    let paypal = routes("paypal", "", &endpoint("safety = 'key'\nkey = { max_length = 108 }"));
    let terms = &paypal.upstream_named("a").route(&Method::POST, "/a").contract.key;
    assert_eq!((terms.header_name().as_str(), terms.longest()), ("paypal-request-id", 108));
}
