//! TLS settings for an upstream.

use std::{
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem, pem::PemObject},
};
use stormless_core::config::network::Network;

use super::SetupError;

/// Loads the roots and the client's identity.
pub(super) fn config(network: &Network) -> Result<ClientConfig, SetupError> {
    let builder = ClientConfig::builder_with_provider(Arc::new(
        rustls::crypto::aws_lc_rs::default_provider(),
    ))
    .with_safe_default_protocol_versions()
    .map_err(SetupError::Tls)?
    .with_root_certificates(roots(network.ca_file.as_deref())?);
    let Some(cert) = &network.client_cert else { return Ok(builder.with_no_client_auth()) };
    let key_file = network.client_key.as_ref().unwrap_or(cert);
    let key = PrivateKeyDer::from_pem_slice(&read(key_file)?)
        .map_err(|error| not_pem(key_file, "unencrypted private key", &error))?;
    builder.with_client_auth_cert(certificates(cert)?, key).map_err(|error| SetupError::File {
        path: key_file.clone(),
        problem: format!("this key cannot be used with the client certificate: {error}"),
    })
}

/// The system's roots. All clients share one copy, until a client that is set up later finds that they
/// have changed.
fn system_roots() -> Result<Arc<RootCertStore>, SetupError> {
    const SHARED_FOR: Duration = Duration::from_secs(1);
    static LATEST: Mutex<Option<(Instant, Arc<RootCertStore>)>> = Mutex::new(None);
    let mut latest = LATEST.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, roots)) = latest.as_ref().filter(|(read, _)| read.elapsed() < SHARED_FOR) {
        return Ok(roots.clone());
    }
    let mut roots = RootCertStore::empty();
    // Skip a system certificate that cannot be parsed, and keep the others.
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if roots.is_empty() {
        return Err(SetupError::NoRoots);
    }
    let unchanged = latest.take().map(|(_, old)| old).filter(|old| old.roots == roots.roots);
    Ok(latest.insert((Instant::now(), unchanged.unwrap_or_else(|| Arc::new(roots)))).1.clone())
}

fn roots(ca_file: Option<&Path>) -> Result<Arc<RootCertStore>, SetupError> {
    let Some(path) = ca_file else { return system_roots() };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(path)?);
    if roots.is_empty() {
        return Err(SetupError::File {
            path: path.into(),
            problem: "none of its certificates is valid".into(),
        });
    }
    Ok(Arc::new(roots))
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, SetupError> {
    CertificateDer::pem_slice_iter(&read(path)?)
        .collect::<Result<Vec<_>, _>>()
        .and_then(|found| if found.is_empty() { Err(pem::Error::NoItemsFound) } else { Ok(found) })
        .map_err(|error| not_pem(path, "certificate", &error))
}

/// The file's lines without a byte order mark or the indentation that pasting adds.
fn read(path: &Path) -> Result<Vec<u8>, SetupError> {
    let bytes = std::fs::read(path)
        .map_err(|error| SetupError::File { path: path.into(), problem: error.to_string() })?;
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    Ok(text
        .split(|byte| b"\r\n".contains(byte))
        .map(<[u8]>::trim_ascii)
        .collect::<Vec<_>>()
        .join(&b'\n'))
}

/// The parser's own message is left out, because it can quote a line of a key.
fn not_pem(path: &Path, wanted: &str, error: &pem::Error) -> SetupError {
    let problem = match error {
        pem::Error::NoItemsFound => format!("it holds no {wanted} in PEM form"),
        _ => "its PEM text is damaged".to_owned(),
    };
    SetupError::File { path: path.into(), problem }
}
