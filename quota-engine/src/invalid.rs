/// A setting that cannot be used, with the field at fault.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {reason}")]
pub struct Invalid {
    pub field: String,
    pub reason: String,
}

impl Invalid {
    pub fn new(field: impl Into<String>, reason: impl Into<String>) -> Self {
        Self { field: field.into(), reason: reason.into() }
    }

    /// Fails for `field` unless `holds`.
    pub fn unless(holds: bool, field: &str, reason: impl ToString) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(field, reason.to_string())) }
    }

    /// Prefixes the field with the path of the value that holds it.
    pub fn within(self, parent: impl std::fmt::Display) -> Self {
        Self { field: format!("{parent}.{}", self.field), ..self }
    }
}
