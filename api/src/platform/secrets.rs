//! Making, hashing and encrypting secrets.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::{digest, hmac};
use sea_orm::DbErr;
use secrecy::{ExposeSecret, SecretString};

/// The SHA-256 of a secret. Secrets are long and random, so a slow hash would add nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    pub fn of(secret: impl AsRef<[u8]>) -> Self {
        Self::from_bytes(digest::digest(&digest::SHA256, secret.as_ref()).as_ref()).expect("SHA-256 has 32 bytes")
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, DbErr> {
        bytes.try_into().map(Self).map_err(super::db::unreadable)
    }
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).expect("the system has a source of randomness");
    bytes
}

/// `prefix`, 160 random bits and the CRC-32 of both, in hex. The checksum lets scanners tell a leak from noise.
pub fn generate(prefix: &str) -> SecretString {
    let body = format!("{prefix}{}", hex::encode(random::<20>()));
    format!("{body}{:08x}", crc32fast::hash(body.as_bytes())).into()
}

/// Encrypts the secrets that Tallygate must read back.
pub struct Vault(RandomizedNonceKey);

impl Vault {
    pub fn new(secret_key: &SecretString) -> Self {
        let derived =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret_key.expose_secret().as_bytes()), b"tallygate vault");
        Self(RandomizedNonceKey::new(&AES_256_GCM, derived.as_ref()).expect("the derived key has 256 bits"))
    }

    pub fn seal(&self, plain: &[u8]) -> Vec<u8> {
        let mut sealed = plain.to_vec();
        let nonce =
            self.0.seal_in_place_append_tag(Aad::empty(), &mut sealed).expect("the text is far below AES-GCM's limit");
        [nonce.as_ref(), sealed.as_slice()].concat()
    }

    pub fn open(&self, sealed: &[u8]) -> Result<Vec<u8>, DbErr> {
        let open = || {
            let (nonce, text) = sealed.split_first_chunk::<NONCE_LEN>()?;
            self.0.open_in_place(Nonce::from(nonce), Aad::empty(), &mut text.to_vec()).ok().map(|plain| plain.to_vec())
        };
        open().ok_or_else(|| super::db::unreadable("it was encrypted with another secret key"))
    }
}
