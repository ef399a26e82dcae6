//! A stand-in for a product's identity provider.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{self, EcdsaKeyPair, Ed25519KeyPair, KeyPair, RsaKeyPair};
use base64::Engine;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    base64::engine::general_purpose::URL_SAFE_NO_PAD.encode(bytes)
}

enum Pair {
    Rsa(RsaKeyPair),
    Ecdsa(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
}

pub struct TestKey {
    pair: Pair,
    header: Value,
    pub jwk: Value,
}

impl TestKey {
    pub fn new(alg: &str, kid: &str) -> Self {
        let (jwk, pair) = match alg {
            "RS256" => {
                let pair = RsaKeyPair::generate(KeySize::Rsa2048).unwrap();
                // In DER, nine bytes of tags and lengths come before a 2048-bit modulus.
                let modulus = encode(&pair.public_key().as_ref()[9..265]);
                (json!({"kid": kid, "kty": "RSA", "n": modulus, "e": "AQAB"}), Pair::Rsa(pair))
            }
            "ES256" => {
                let pair = EcdsaKeyPair::generate(&signature::ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
                let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
                (json!({"kid": kid, "kty": "EC", "crv": "P-256", "x": encode(x), "y": encode(y)}), Pair::Ecdsa(pair))
            }
            _ => {
                let pair = Ed25519KeyPair::generate().unwrap();
                (
                    json!({"kid": kid, "kty": "OKP", "crv": "Ed25519", "x": encode(pair.public_key())}),
                    Pair::Ed25519(pair),
                )
            }
        };
        Self { pair, header: json!({"alg": alg, "kid": kid}), jwk }
    }

    pub fn sign(&self, claims: &Value) -> String {
        self.sign_under(&self.header, claims)
    }

    pub fn sign_under(&self, header: &Value, claims: &Value) -> String {
        let message = format!("{}.{}", encode(header.to_string()), encode(claims.to_string()));
        let (bytes, random) = (message.as_bytes(), SystemRandom::new());
        let signature = match &self.pair {
            Pair::Rsa(pair) => {
                let mut signed = [0; 256];
                pair.sign(&signature::RSA_PKCS1_SHA256, &random, bytes, &mut signed).unwrap();
                encode(signed)
            }
            Pair::Ecdsa(pair) => encode(pair.sign(&random, bytes).unwrap()),
            Pair::Ed25519(pair) => encode(pair.sign(bytes)),
        };
        format!("{message}.{signature}")
    }
}

pub fn key_set(keys: &[&TestKey]) -> Value {
    json!({"keys": keys.iter().map(|key| &key.jwk).collect::<Vec<_>>()})
}

/// Serves a key set on loopback, and counts the fetches.
#[derive(Clone)]
pub struct JwksServer {
    pub url: String,
    answer: Arc<Mutex<(u16, Value)>>,
    fetches: Arc<AtomicU64>,
}

impl JwksServer {
    pub async fn start(status: u16, body: Value) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/jwks.json", listener.local_addr().unwrap());
        let server = Self { url, answer: Mutex::new((status, body)).into(), fetches: Arc::default() };
        let shared = server.clone();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let mut lines = BufReader::new(&mut stream).lines();
                while lines.next_line().await.is_ok_and(|line| line.is_some_and(|line| !line.is_empty())) {}
                shared.fetches.fetch_add(1, Ordering::SeqCst);
                let (status, body) = shared.answer.lock().unwrap().clone();
                let length = body.to_string().len();
                let reply =
                    format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}");
                let _ = stream.write_all(reply.as_bytes()).await;
            }
        });
        server
    }

    pub fn answer(&self, status: u16, body: Value) {
        *self.answer.lock().unwrap() = (status, body);
    }

    pub fn fetches(&self) -> u64 {
        self.fetches.load(Ordering::SeqCst)
    }
}

/// An issuer's settings, with `more` added.
pub fn issuer(more: Value) -> Value {
    with(json!({"issuer": "https://login.example.com/", "audience": "api", "tenant_claim": "org"}), more)
}

/// Valid claims for the tenant `acme`, with `changes` made.
pub fn claims(changes: Value) -> Value {
    with(json!({"iss": "https://login.example.com/", "aud": "api", "exp": 4_000_000_000u64, "org": "acme"}), changes)
}

/// A null removes a field.
fn with(mut object: Value, changes: Value) -> Value {
    let fields = object.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    object
}
