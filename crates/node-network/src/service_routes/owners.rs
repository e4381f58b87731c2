//! Decides which Service gets a frontend that several want, and passes the changes on to the rules.

use std::{collections::BTreeMap, mem};

use flyball_api::{ObjectKey, kinds::Protocol, services::Precedence};
use itertools::Itertools;

use super::{Frontend, Route, ServiceRoutes};
use crate::{conntrack, rules::Ruleset};

#[derive(Default)]
pub struct FrontendOwners {
    /// Each list has the winner first, and is never empty.
    by_frontend: BTreeMap<Frontend, Vec<Contender>>,
    by_service: BTreeMap<ObjectKey, Vec<Frontend>>,
    /// UDP frontends whose flows may lead to a backend that has left.
    udp_to_check: conntrack::UdpFrontends,
}

struct Contender {
    precedence: Precedence,
    route: Route,
}

impl FrontendOwners {
    pub fn set(
        &mut self,
        service: &ObjectKey,
        ServiceRoutes { created, routes }: ServiceRoutes,
        ruleset: &mut Ruleset,
    ) {
        let mut offered = routes.into_iter().map(|route| (route.frontend, route)).into_group_map();
        let earlier = match offered.is_empty() {
            true => self.by_service.remove(service),
            false => self.by_service.insert(service.clone(), offered.keys().copied().collect()),
        };
        for frontend in earlier.into_iter().flatten() {
            offered.entry(frontend).or_default();
        }
        for (frontend, routes) in offered {
            let mut contenders = self.by_frontend.remove(&frontend).unwrap_or_default();
            let old = contenders.first().map(|contender| contender.route.clone());
            contenders.retain(|contender| contender.precedence.service != *service);
            contenders.extend(routes.into_iter().map(|route| Contender {
                precedence: Precedence { exposure: route.exposure, created, service: service.clone() },
                route,
            }));
            contenders.sort_by(|a, b| a.precedence.cmp(&b.precedence));
            let new = contenders.first().map(|contender| &contender.route);
            if old.as_ref() != new {
                ruleset.replace_route(old.as_ref(), new);
                mark_for_check(&mut self.udp_to_check, frontend, new);
            }
            if !contenders.is_empty() {
                contenders.shrink_to_fit();
                self.by_frontend.insert(frontend, contenders);
            }
        }
    }

    /// Call this after the rules were missing or out of date for a while.
    pub fn check_all_flows(&mut self) {
        for (frontend, contenders) in &self.by_frontend {
            mark_for_check(
                &mut self.udp_to_check,
                *frontend,
                contenders.first().map(|contender| &contender.route),
            );
        }
    }

    pub fn take_flows_to_check(&mut self) -> Option<conntrack::UdpFrontends> {
        Some(mem::take(&mut self.udp_to_check)).filter(|frontends| !frontends.is_empty())
    }
}

fn mark_for_check(udp_to_check: &mut conntrack::UdpFrontends, frontend: Frontend, route: Option<&Route>) {
    if frontend.protocol == Protocol::Udp {
        udp_to_check.insert(frontend.address, route.into_iter().flat_map(Route::backends).collect());
    }
}
