//! A certificate authority that lasts for one test.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd,
};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    ServerConfig, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, UnixTime},
    server::{
        WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};

fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, "test authority");
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    fn issue(&self, name: &str, last_year: i32) -> (rcgen::Certificate, KeyPair) {
        let (mut params, key) =
            (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.not_after = date_time_ymd(last_year, 1, 1);
        (params.signed_by(&key, &self.0).unwrap(), key)
    }

    /// A client's certificate and key, as PEM.
    pub fn client(&self) -> (String, String) {
        let (cert, key) = self.issue("client", 4000);
        (cert.pem(), key.serialize_pem())
    }

    /// A loopback server's certificate and key, as one PEM text.
    #[allow(dead_code, reason = "only the history test has such servers")]
    pub fn server_pem(&self) -> String {
        let (cert, key) = self.issue("127.0.0.1", 4000);
        cert.pem() + &key.serialize_pem()
    }

    fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone()).unwrap();
        roots
    }

    /// A client that trusts this authority, and has no certificate.
    pub fn client_config(&self) -> ClientConfig {
        ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(self.roots())
            .with_no_client_auth()
    }

    /// A loopback server that offers `protocols`.
    pub fn server(&self, protocols: &[&str]) -> Arc<ServerConfig> {
        self.server_as("127.0.0.1", 4000, false, protocols)
    }

    pub fn server_as(
        &self,
        name: &str,
        last_year: i32,
        checks_clients: bool,
        protocols: &[&str],
    ) -> Arc<ServerConfig> {
        let verifier = match checks_clients {
            true => WebPkiClientVerifier::builder_with_provider(self.roots().into(), provider())
                .build()
                .unwrap(),
            false => WebPkiClientVerifier::no_client_auth(),
        };
        self.server_with(verifier, self.issue(name, last_year), protocols)
    }

    /// A loopback server that demands a certificate, and turns any down with `error`.
    pub fn server_refusing_clients(&self, error: CertificateError) -> Arc<ServerConfig> {
        let identity = self.issue("127.0.0.1", 4000);
        self.server_with(Arc::new(Refusing(error)), identity, &["h2", "http/1.1"])
    }

    fn server_with(
        &self,
        verifier: Arc<dyn ClientCertVerifier>,
        (cert, key): (rcgen::Certificate, KeyPair),
        protocols: &[&str],
    ) -> Arc<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier);
        let mut config = builder
            .with_single_cert(vec![cert.der().clone()], key.serialize_der().try_into().unwrap())
            .unwrap();
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        Arc::new(config)
    }
}

#[derive(Debug)]
struct Refusing(CertificateError);

impl ClientCertVerifier for Refusing {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Err(self.0.clone().into())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(self.0.clone().into())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Err(self.0.clone().into())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
