use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

const UNIT: u64 = 1_000_000_000;

/// A decimal from 0 to 100, exact to nine places.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(value_type = f64, example = 0.5))]
pub struct Factor(u64);

impl Factor {
    pub const ZERO: Self = Self(0);
    pub const ONE: Self = Self(UNIT);

    pub const fn percent(percent: u64) -> Self {
        Self(percent * (UNIT / 100))
    }

    /// `part / whole`, at most 1.
    pub fn share(part: u128, whole: u128) -> Self {
        Self::ZERO.towards(Self::ONE, part, whole)
    }

    /// The nearest factor to `value`, which is clamped to the range.
    pub fn from_f64(value: f64) -> Self {
        Self((value.clamp(0.0, 100.0) * UNIT as f64).round() as u64)
    }

    pub fn to_f64(self) -> f64 {
        self.0 as f64 / UNIT as f64
    }

    pub(crate) fn billionths(self) -> u128 {
        self.0.into()
    }

    /// The point `part / whole` of the way to `target`, and no further.
    ///
    /// It is rounded up because limits are rounded down: a third of 300 must give 100, not 99.
    pub fn towards(self, target: Self, part: u128, whole: u128) -> Self {
        if part >= whole {
            return target;
        }
        Self((self.billionths() * (whole - part) + target.billionths() * part).div_ceil(whole) as u64)
    }

    pub(crate) fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// `amount × self × other`, rounded down once.
    pub fn scale_with(self, other: Self, amount: u64) -> u64 {
        if self == Self::ONE && other == Self::ONE {
            return amount;
        }
        let product = (self.billionths() * other.billionths()).saturating_mul(amount.into());
        (product / u128::from(UNIT * UNIT)).min(crate::MAX_QUANTITY.into()) as u64
    }
}

impl Serialize for Factor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_f64().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Factor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match f64::deserialize(deserializer)? {
            value if (0.0..=100.0).contains(&value) => Ok(Self::from_f64(value)),
            value => Err(de::Error::custom(format!("{value} is outside the range of 0 to 100"))),
        }
    }
}
