//! Amounts set aside by holds until they end or lapse. A concurrency limit is this and nothing more.

use serde::{Deserialize, Serialize};

use super::{Correction, Gauge, Rule};
use crate::{HoldId, Timestamp};

/// A state is rewritten whole on each commit, so the holds that it lists are bounded.
pub(crate) const MAX_RESERVATIONS: usize = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reservation {
    pub hold: HoldId,
    pub amount: u64,
    pub expires_at: Timestamp,
}

/// Soonest to lapse first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reservations(Vec<Reservation>);

impl Reservations {
    pub fn add(&mut self, reservation: Reservation) {
        let index = self.0.partition_point(|other| other.expires_at <= reservation.expires_at);
        self.0.insert(index, reservation);
    }

    pub fn remove(&mut self, hold: HoldId) -> Option<Reservation> {
        let index = self.0.iter().position(|reservation| reservation.hold == hold)?;
        Some(self.0.remove(index))
    }

    pub fn total(&self) -> u64 {
        self.0.iter().fold(0, |sum, reservation| sum.saturating_add(reservation.amount))
    }

    /// When there will be room in the list, if there is none now.
    pub fn full_until(&self) -> Option<Timestamp> {
        (self.0.len() >= MAX_RESERVATIONS).then(|| self.0[0].expires_at)
    }
}

impl Gauge for Reservations {
    fn advance(&mut self, _: &Rule, now: Timestamp) {
        let lapsed = self.0.partition_point(|reservation| reservation.expires_at <= now);
        self.0.drain(..lapsed);
    }

    fn used(&self, _: &Rule, _: Timestamp) -> u64 {
        self.total()
    }

    fn falls_to(&self, level: u64, _: &Rule, now: Timestamp) -> Timestamp {
        let mut kept = 0u64;
        let last_to_lapse = self.0.iter().rev().find(|reservation| {
            kept = kept.saturating_add(reservation.amount);
            kept > level
        });
        last_to_lapse.map_or(now, |reservation| reservation.expires_at)
    }

    /// A call without a hold has no known end, so it takes no slot.
    fn charge(&mut self, _: u64, _: &Rule, _: Timestamp) {}

    fn correct(&mut self, _: Correction, _: &Rule, _: Timestamp) {}
}
