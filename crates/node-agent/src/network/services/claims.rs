//! Settles which Service has a front that several want, and passes the changes on to the rules.

use std::{collections::BTreeMap, mem};

use flyball_api::{ObjectKey, kinds::Protocol, services::Precedence};
use itertools::Itertools;

use super::{Front, Offer, Route};
use crate::network::{conntrack, rules::Ruleset};

#[derive(Default)]
pub struct Claims {
    /// Each list has the winner first, and is never empty.
    by_front: BTreeMap<Front, Vec<Claim>>,
    by_service: BTreeMap<ObjectKey, Vec<Front>>,
    /// UDP fronts whose flows may lead to the wrong place.
    doubtful: conntrack::Fronts,
}

struct Claim {
    precedence: Precedence,
    route: Route,
}

impl Claims {
    pub fn set(&mut self, service: &ObjectKey, Offer { created, routes }: Offer, ruleset: &mut Ruleset) {
        let mut offered = routes.into_iter().map(|route| (route.front, route)).into_group_map();
        let earlier = match offered.is_empty() {
            true => self.by_service.remove(service),
            false => self.by_service.insert(service.clone(), offered.keys().copied().collect()),
        };
        for front in earlier.into_iter().flatten() {
            offered.entry(front).or_default();
        }
        for (front, routes) in offered {
            let mut claims = self.by_front.remove(&front).unwrap_or_default();
            let old = claims.first().map(|claim| claim.route.clone());
            claims.retain(|claim| claim.precedence.service != *service);
            claims.extend(routes.into_iter().map(|route| Claim {
                precedence: Precedence { door: route.door, created, service: service.clone() },
                route,
            }));
            claims.sort_by(|a, b| a.precedence.cmp(&b.precedence));
            let new = claims.first().map(|claim| &claim.route);
            if old.as_ref() != new {
                ruleset.reroute(old.as_ref(), new);
                doubt(&mut self.doubtful, front, new);
            }
            if !claims.is_empty() {
                claims.shrink_to_fit();
                self.by_front.insert(front, claims);
            }
        }
    }

    /// For when the rules were missing or out of date for a while.
    pub fn doubt_all_flows(&mut self) {
        for (front, claims) in &self.by_front {
            doubt(&mut self.doubtful, *front, claims.first().map(|claim| &claim.route));
        }
    }

    pub fn take_doubtful_flows(&mut self) -> Option<conntrack::Fronts> {
        Some(mem::take(&mut self.doubtful)).filter(|fronts| !fronts.is_empty())
    }
}

fn doubt(doubtful: &mut conntrack::Fronts, front: Front, route: Option<&Route>) {
    if front.protocol == Protocol::Udp {
        doubtful.insert(front.address, route.into_iter().flat_map(Route::backends).collect());
    }
}
