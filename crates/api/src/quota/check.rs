//! Whether a quota admits an object. The API server enforces these rules, and `why` predicts with them.

use crate::kinds::{PodSpecView, Requirements, ResourceQuota};
use crate::{Quantity, Resources};

/// If a quota limits one of these, every container must specify its amount.
const MUST_BE_SPECIFIED: [&str; 6] =
    ["cpu", "memory", "requests.cpu", "requests.memory", "limits.cpu", "limits.memory"];

/// An amount that a quota counts, and that some of a pod's containers leave out.
#[derive(Debug, PartialEq)]
pub struct Unspecified<'a> {
    /// As the quota names it, such as `cpu`.
    pub name: &'static str,
    /// `requests` or `limits`.
    pub list: &'static str,
    /// Its key in that list.
    pub resource: &'static str,
    pub containers: Vec<&'a str>,
}

/// A limit of a quota that an object would exceed.
#[derive(Debug, PartialEq)]
pub struct Excess<'a> {
    pub name: &'a str,
    pub requested: Quantity,
    pub used: Quantity,
    pub hard: Quantity,
}

impl ResourceQuota {
    /// An amount for the whole pod stands in for those of its containers.
    pub fn unspecified<'a>(&self, pod: &'a PodSpecView) -> Vec<Unspecified<'a>> {
        let limited = MUST_BE_SPECIFIED.into_iter().filter(|name| self.spec.hard.contains_key(name));
        let unspecified = limited.filter_map(|name| {
            let (list, resource) = name.split_once('.').unwrap_or(("requests", name));
            let omits = |Requirements { requests, limits }: &Requirements| {
                !(if list == "limits" { limits } else { requests }).contains_key(resource)
            };
            let containers = pod.containers.iter().chain(&pod.init_containers);
            let containers: Vec<_> =
                containers.filter(|it| omits(&it.resources)).map(|it| it.name.as_str()).collect();
            (omits(&pod.resources) && !containers.is_empty()).then_some(Unspecified {
                name,
                list,
                resource,
                containers,
            })
        });
        unspecified.collect()
    }

    /// The limits that `requested`, on top of `used`, would exceed. A namespace that is over its quota may still
    /// make changes that ask for no more.
    pub fn excesses(&self, used: &Resources, requested: &Resources) -> Vec<Excess<'_>> {
        let each = self.spec.hard.iter().map(|(name, &hard)| Excess {
            name,
            requested: requested.amount(name),
            used: used.amount(name),
            hard,
        });
        each.filter(|it| it.requested > Quantity::ZERO && it.used + it.requested > it.hard).collect()
    }
}
