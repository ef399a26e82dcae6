//! The binary form of states and journal entries.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Stored bytes that this version cannot read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("stored limit data is corrupt or from a newer version")]
pub struct Corrupt;

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(value, &mut bytes);
    bytes
}

pub fn append(value: &impl Serialize, bytes: &mut Vec<u8>) {
    postcard::to_io(value, bytes).expect("stored types have known lengths, and a Vec takes any write");
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Corrupt> {
    match postcard::take_from_bytes(bytes) {
        Ok((value, [])) => Ok(value),
        _ => Err(Corrupt),
    }
}

/// Reads values that were appended one after another.
pub fn decode_all<T: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = Result<T, Corrupt>> {
    std::iter::from_fn(move || {
        if bytes.is_empty() {
            return None;
        }
        let read = postcard::take_from_bytes(std::mem::take(&mut bytes)).map_err(|_| Corrupt);
        Some(read.map(|(value, rest)| {
            bytes = rest;
            value
        }))
    })
}
