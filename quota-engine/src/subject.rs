//! Whom a piece of state is about.

use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

/// The key of one stored state. It holds no plan version, so editing a plan resets nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub product: i64,
    /// Zero for what no tenant owns: the product itself and anonymous addresses.
    pub tenant: i64,
    pub part: Part,
    /// Non-zero for a node's lease on the subject.
    pub holder: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Part {
    /// The tenant, or the product.
    Whole,
    /// A key and its successors by rotation.
    Key(i64),
    User([u8; 16]),
    Address([u8; 16]),
    /// Shared by new addresses while the table of addresses is full.
    Overflow,
    Hold([u8; 16]),
    /// The remembered answer to an idempotent call.
    Attempt([u8; 16]),
}

impl Subject {
    pub const fn new(product: i64, tenant: i64, part: Part) -> Self {
        Self { product, tenant, part, holder: 0 }
    }

    /// Subjects whose number follows traffic. Memory only caches them; the store is asked on a miss.
    pub fn is_paged(&self) -> bool {
        matches!(self.part, Part::User(_) | Part::Hold(_) | Part::Attempt(_))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        crate::codec::encode(self)
    }
}

impl Part {
    pub fn user(name: &str) -> Self {
        Self::User(digest(name.as_bytes()))
    }

    /// IPv6 counts by /64, the least that one subscriber gets. IPv4 counts by address, however it is spelt.
    pub fn address(address: IpAddr) -> Self {
        Self::Address(match address.to_canonical() {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
            IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64).octets(),
        })
    }
}

/// A hash that is the same in every process and release.
pub(crate) fn digest(bytes: &[u8]) -> [u8; 16] {
    xxhash_rust::xxh3::xxh3_128(bytes).to_le_bytes()
}
