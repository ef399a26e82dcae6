use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use compact_str::CompactString;

use crate::{
    Account, Dimensions, Factor, HoldTerms, KeyTerms, Limit, Name, Origin, Part, Policy, QUARTER_HOUR, Scope, Source,
    Subject, Timestamp, Usage,
};

/// One call to decide: who makes it, what it uses, and under which policy.
#[derive(Debug, Clone)]
pub struct Call {
    pub policy: Arc<Policy>,
    pub account: Arc<Account>,
    pub key: Option<Arc<KeyTerms>>,
    pub user: Option<CompactString>,
    /// The caller only says who the user is, and could shed a penalty by naming another. It falls on the tenant.
    pub user_is_claimed: bool,
    pub address: Option<IpAddr>,
    pub route: Name,
    pub usage: Usage,
    pub dimensions: Dimensions,
    /// The product's load, if there is a fresh signal.
    pub load: Option<Factor>,
    /// A random number, which picks the calls to shed.
    pub lot: u32,
    pub hold: Option<HoldTerms>,
    /// The shared store is away, and this node enforces its share of each limit among so many nodes.
    pub share_of: Option<u32>,
}

impl Call {
    /// A call of cost 1, with nothing else known about it.
    pub fn new(policy: Arc<Policy>, account: Arc<Account>) -> Self {
        Self {
            policy,
            account,
            key: None,
            user: None,
            user_is_claimed: false,
            address: None,
            route: Name::default(),
            usage: Usage::call(1),
            dimensions: Dimensions::new(),
            load: None,
            lot: 0,
            hold: None,
            share_of: None,
        }
    }

    /// The plan's limits, the key's, then the product's.
    pub fn limits(&self) -> impl Iterator<Item = &Arc<Limit>> {
        let shared = &self.policy.limits;
        let (plan, product) = shared.split_at(shared.partition_point(|limit| limit.origin != Origin::Product));
        plan.iter().chain(self.key.iter().flat_map(|key| &key.limits)).chain(product)
    }

    /// Whose counter a limit charges.
    pub(crate) fn subject_of(&self, limit: &Limit) -> Subject {
        match (limit.scope, &self.user, self.address) {
            (Scope::Product, ..) => Subject::new(self.account.product, 0, Part::Whole),
            (Scope::Ip, _, Some(address)) if limit.origin == Origin::Product => {
                Subject::new(self.account.product, 0, Part::address(address))
            }
            (Scope::Ip, _, Some(address)) => self.own(Part::address(address)),
            (Scope::User, Some(user), _) if self.account.tenant != 0 => self.own(Part::user(user)),
            (Scope::Tenant, ..) => self.home(),
            _ => self.principal(),
        }
    }

    /// The tenant, or an anonymous caller's address. Anonymous callers of unknown address count as one.
    pub(crate) fn home(&self) -> Subject {
        match self.account.tenant {
            0 => self.own(Part::address(self.address.unwrap_or(Ipv6Addr::UNSPECIFIED.into()))),
            _ => self.own(Part::Whole),
        }
    }

    /// Whom a penalty falls on: the key, else the user, else the tenant or address.
    pub(crate) fn principal(&self) -> Subject {
        match (&self.key, &self.user) {
            (Some(key), _) => self.own(Part::Key(key.lineage)),
            (None, Some(user)) if self.account.tenant != 0 && !self.user_is_claimed => self.own(Part::user(user)),
            _ => self.home(),
        }
    }

    pub(crate) fn source(&self, now: Timestamp) -> Source {
        Source {
            product: self.account.product,
            tenant: self.account.tenant,
            starts_at: now.floor(QUARTER_HOUR).max(self.account.billing_period(now).start),
            segment: self.account.segment,
            key: self.key.as_ref().map_or(0, |key| key.id),
            route: self.route.clone(),
            dimensions: self.dimensions.clone(),
        }
    }

    pub(crate) fn load_factor(&self) -> Factor {
        self.policy.adaptive.as_ref().map_or(Factor::ONE, |adaptive| adaptive.factor(self.load))
    }

    pub(crate) fn is_shed(&self) -> bool {
        let share = self.policy.adaptive.as_ref().map_or(Factor::ZERO, |adaptive| adaptive.shed_share(self.load));
        u128::from(self.lot) * Factor::ONE.billionths() < share.billionths() << 32
    }

    fn own(&self, part: Part) -> Subject {
        Subject::new(self.account.product, self.account.tenant, part)
    }
}
