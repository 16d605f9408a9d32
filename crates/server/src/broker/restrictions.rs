//! A restricted token as a broker keeps it, with what its connections use of that broker.

use std::sync::Arc;

use embarcadero_protocol::tenant::{TokenLimits, tenant_share};

use super::budget::{BudgetPermit, ResourceBudget};
use super::rate_limit::RateLimiter;

/// The most calls of one tenant that are queued or running. So another's call waits behind only a
/// few.
const MAX_TENANT_CALLS: usize = 4;

/// What the tokens of one prefix use together.
pub struct Tenant {
    pub prefix: Arc<str>,
    pub connections: TenantUsage,
    pub subscriptions: TenantUsage,
    pub worker_calls: TenantUsage,
    /// The bytes of large responses to Kafka's clients.
    pub response_memory: TenantUsage,
    pub other_calls: ResourceBudget,
}

impl Tenant {
    pub fn new(prefix: &str) -> Self {
        Self {
            prefix: prefix.into(),
            connections: TenantUsage::default(),
            subscriptions: TenantUsage::default(),
            worker_calls: TenantUsage::default(),
            response_memory: TenantUsage::default(),
            other_calls: ResourceBudget::new(MAX_TENANT_CALLS),
        }
    }

    pub fn owns(&self, name: &str) -> bool {
        name.starts_with(&*self.prefix)
    }
}

/// Counts what one tenant has of a resource that all of a broker's clients share.
pub struct TenantUsage(ResourceBudget);

impl Default for TenantUsage {
    fn default() -> Self {
        Self(ResourceBudget::new(0))
    }
}

impl TenantUsage {
    /// The tenant's budget, while all clients together have `used` of `capacity`.
    pub fn share(&self, capacity: usize, used: usize) -> ResourceBudget {
        self.0.with_capacity(tenant_share(capacity, used))
    }

    /// Counts `amount` for the tenant, unless that takes it beyond its share of `whole`. A tenant
    /// that has nothing gets up to `minimum` in any case.
    pub fn try_acquire(
        &self,
        amount: usize,
        minimum: usize,
        whole: &ResourceBudget,
    ) -> Option<BudgetPermit> {
        let share = self.share(whole.capacity(), whole.used());
        if amount > share.capacity().max(minimum) {
            return None;
        }
        share.try_acquire(amount)
    }
}

/// One token's restrictions. The token's connections share them, with whichever of its secrets they
/// have authenticated.
#[derive(Default)]
pub struct TokenRestrictions {
    pub limits: TokenLimits,
    pub tenant: Option<Arc<Tenant>>,
    pub write_rate: Option<RateLimiter>,
    pub read_rate: Option<RateLimiter>,
    /// Paces what Kafka's groups write to the log. It is apart from `write_rate`, so that a
    /// producer cannot hold up a consumer until its session expires.
    pub kafka_group_rate: Option<RateLimiter>,
}

impl TokenRestrictions {
    pub fn new(limits: TokenLimits, tenant: Option<Arc<Tenant>>) -> Self {
        Self {
            tenant,
            write_rate: limits.rate.map(RateLimiter::new),
            read_rate: limits.rate.map(RateLimiter::new),
            kafka_group_rate: limits.rate.map(RateLimiter::new),
            limits,
        }
    }

    /// False if the token's reliable readers get no hold on the log. A hold makes every publisher
    /// wait, so a tenant or a slowed reader could stop the others with one.
    pub fn may_hold_log(&self) -> bool {
        self.tenant.is_none() && self.read_rate.is_none()
    }
}
