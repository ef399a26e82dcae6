//! Tallygate's own endpoints, limited by its own engine. These limits keep real time and are not stored.

use std::net::IpAddr;
use std::sync::Arc;

use quota_engine::{Account, Call, Clock, LimitSpec, Limiter, Policy};
use serde_json::json;

use super::{Problem, Result};

pub struct Throttle {
    limiter: Limiter,
    strangers: Arc<Policy>,
    tenants: Arc<Policy>,
    new_keys: Arc<Policy>,
}

impl Throttle {
    pub fn start() -> Result<Self> {
        let limiter = Limiter::in_memory(Clock::system());
        Ok(Self {
            limiter,
            strangers: Self::bucket("strangers", 1000, "20s")?,
            tenants: Self::bucket("tenants", 500, "10s")?,
            new_keys: Self::bucket("new_keys", 200, "1h")?,
        })
    }

    pub fn bucket(name: &str, limit: u64, period: &str) -> Result<Arc<Policy>> {
        let spec = json!({"name": name, "algorithm": "token_bucket", "limit": limit, "period": period});
        Ok(Policy::new(&[super::input::from_value::<LimitSpec>(spec)?], None, None, None)?.into())
    }

    /// Counts a request that has no valid credential.
    pub async fn stranger(&self, address: Option<IpAddr>) -> Result<()> {
        self.admit(Call { address, ..Call::new(self.strangers.clone(), Arc::default()) }).await
    }

    /// Counts a tenant's request to `/v1/me`.
    pub async fn tenant(&self, tenant: i64) -> Result<()> {
        self.count(self.tenants.clone(), tenant).await
    }

    /// Counts a key that a tenant makes or rotates. Revoked keys are kept, so a cap on live ones bounds nothing.
    pub async fn new_key(&self, tenant: i64) -> Result<()> {
        self.count(self.new_keys.clone(), tenant).await
    }

    /// Counts one against `policy` for the row with this id.
    pub async fn count(&self, policy: Arc<Policy>, id: i64) -> Result<()> {
        self.admit(Call::new(policy, Arc::new(Account { tenant: id, ..Account::default() }))).await
    }

    async fn admit(&self, call: Call) -> Result<()> {
        match self.limiter.check(call).await?.is_allowed() {
            true => Ok(()),
            false => Err(Problem::new(429, "rate_limit_exceeded", "too many requests; slow down")),
        }
    }
}
