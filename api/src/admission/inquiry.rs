//! From what is known of a request to a call that the engine can decide. All of it is in memory.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use actix_web::http::header::HeaderMap;
use quota_engine::{Call, Code, Dimensions, HoldId, HoldKind, HoldTerms, Name, Scope, Span, Timestamp, Usage};

use super::{Admission, Caller, credential_of};
use crate::catalog::{Auth, Catalog, RequestPath, Route};
use crate::platform::{Denial, secrets};

#[derive(Default)]
pub struct Inquiry<'a> {
    pub credential: Option<&'a str>,
    pub method: Option<&'a str>,
    pub path: Option<&'a str>,
    pub address: Option<IpAddr>,
    pub user: Option<&'a str>,
    /// In place of the route's cost and reserve.
    pub amounts: BTreeMap<Name, u64>,
    pub cost: Option<u64>,
    pub dimensions: Dimensions,
    pub holding: Holding,
}

/// Whether the inquirer will say how the call ends.
#[derive(Default, Clone, Copy)]
pub enum Holding {
    #[default]
    Never,
    /// Through the holds API, within this time.
    Reserved(Span),
    /// The gateway sees the end, and renews the call's slots for this long at a time.
    Watched(Span),
}

impl<'a> Inquiry<'a> {
    /// The credential and the end user in a proxied request's headers.
    pub fn from_headers(headers: &'a HeaderMap, catalog: &Catalog) -> Self {
        let user = catalog
            .settings
            .user_header
            .as_ref()
            .and_then(|name| str::from_utf8(headers.get(name.as_str())?.as_bytes()).ok());
        Self { credential: credential_of(headers), user: user.filter(|user| !user.is_empty()), ..Self::default() }
    }
}

/// What has been learnt about a call, however far it got.
#[derive(Default)]
pub struct Facts {
    pub product: i64,
    pub address: Option<IpAddr>,
    pub route: Option<Arc<Route>>,
    pub caller: Option<Caller>,
    pub cost: u64,
}

/// What is left for the engine to do.
pub enum Work {
    Decide(Call),
    /// A known caller is refused, which the ledger counts.
    Refuse(Call, Denial),
    /// The caller is unknown. With a call, it still counts against its address.
    TurnAway(Option<Call>, Denial),
    Blocked {
        until: Timestamp,
    },
}

impl Admission {
    pub(super) async fn prepare(&self, catalog: &Catalog, inquiry: Inquiry<'_>, now: Timestamp) -> (Facts, Work) {
        let mut facts = Facts { product: catalog.id, address: inquiry.address, ..Facts::default() };
        let work = self.work_out(catalog, inquiry, &mut facts, now).await;
        (facts, work.unwrap_or_else(|denial| Work::TurnAway(None, denial)))
    }

    async fn work_out(
        &self,
        catalog: &Catalog,
        inquiry: Inquiry<'_>,
        facts: &mut Facts,
        now: Timestamp,
    ) -> Result<Work, Denial> {
        if let Some(path) = inquiry.path {
            let path = RequestPath::parse(path).map_err(Denial::path)?;
            facts.route = catalog.router.find(inquiry.method, &path).map_err(Denial::path)?.cloned();
        }
        let route = facts.route.as_deref();
        let unlisted =
            route.is_none() && catalog.default_cost.is_none() && (inquiry.path.is_some() || inquiry.cost.is_none());
        let mut usage = Usage::call(route.map(|route| route.cost).or(catalog.default_cost).unwrap_or(0));
        if let Some(route) = route.filter(|_| !matches!(inquiry.holding, Holding::Never)) {
            usage = usage.with(&route.reserve);
        }
        usage = usage.with(&inquiry.amounts);
        usage.points = inquiry.cost.unwrap_or(usage.points);
        facts.cost = usage.points;

        let identified = match (
            route.map_or(Auth::Required, |route| route.auth),
            inquiry.credential.filter(|text| !text.is_empty()),
        ) {
            (Auth::None, _) | (Auth::Optional, None) => Ok(None),
            (Auth::Required, None) => {
                Err(Denial::credential("send a key or a JWT as `Authorization: Bearer` or `X-API-Key`"))
            }
            (_, Some(credential)) => self.credentials.identify(Some(catalog.id), credential, now).await.map(Some),
        };
        let (policy, account) = match &identified {
            Ok(Some(caller)) => (&catalog.plan(&caller.tenant.plan)?.policy, &caller.tenant.account),
            Ok(None) => (&catalog.plan(&catalog.settings.anonymous_plan)?.policy, &catalog.anonymous),
            Err(_) => (&catalog.strays, &catalog.anonymous),
        };
        let mut call = Call {
            address: inquiry.address,
            route: route.map(|route| route.name.clone()).unwrap_or_default(),
            usage,
            dimensions: inquiry.dimensions,
            ..Call::new(policy.clone(), account.clone())
        };
        facts.caller = match identified {
            Ok(caller) => caller,
            Err(denial) => {
                let counted =
                    denial.code == Code::InvalidCredential && call.limits().any(|limit| limit.scope == Scope::Ip);
                return Ok(Work::TurnAway((counted && call.address.is_some()).then_some(call), denial));
            }
        };
        let caller = facts.caller.as_ref();
        let key = caller.and_then(|caller| caller.key.as_deref());
        call.key = key.map(|key| key.terms.clone());
        let named_user = || inquiry.user.map(|user| user.into());
        call.user = caller.and_then(|caller| caller.user.clone()).or_else(named_user);
        call.user_is_claimed = caller.is_none_or(|caller| caller.user.is_none());

        if caller.is_some_and(|caller| caller.tenant.suspended) {
            return Ok(Work::Refuse(call, Denial { code: Code::Suspended, reason: "the account is suspended" }));
        }
        if let Some(until) = inquiry.address.and_then(|address| catalog.blocks.until(address, now)) {
            return Ok(Work::Blocked { until });
        }
        let forbidden = [
            (unlisted, "the path is not one of the product's routes"),
            (key.is_some_and(|key| !key.may_call(&call.route)), "the key may not call this route"),
            (key.is_some_and(|key| !key.works_from(inquiry.address)), "the key may not be used from this address"),
        ];
        if let Some((_, reason)) = forbidden.into_iter().find(|(applies, _)| *applies) {
            return Ok(Work::Refuse(call, Denial::forbidden(reason)));
        }
        if call.policy.adaptive.is_some() {
            (call.load, call.lot) = (self.loads.current(catalog, now), fastrand::u32(..));
        }
        call.hold = hold_terms(&call, route, inquiry.holding);
        Ok(Work::Decide(call))
    }
}

fn hold_terms(call: &Call, route: Option<&Route>, holding: Holding) -> Option<HoldTerms> {
    let takes_slot =
        || call.limits().any(|limit| limit.rule.counts_slots() && limit.applies_to(&call.route, &call.dimensions));
    let (ttl, kind) = match holding {
        Holding::Reserved(ttl) => (ttl, HoldKind::Reserved),
        Holding::Watched(ttl) if route.is_some_and(|route| !route.reserve.is_empty()) => (ttl, HoldKind::Billed),
        Holding::Watched(ttl) if takes_slot() => (ttl, HoldKind::SlotsOnly),
        _ => return None,
    };
    Some(HoldTerms { id: HoldId(secrets::random()), ttl, kind })
}
