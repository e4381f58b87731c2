//! A Service's Endpoints object: the older API, which lists no terminating pods and at most a thousand
//! addresses.

use flyball_api::{
    Meta,
    kinds::{Endpoint, Endpoints, Service, Subset, SubsetAddress},
    well_known::labels::ENDPOINTS_MANAGED_BY,
};
use flyball_control_loop::Write;

use super::{backends::Backends, is_headless, labels, may_create_for};

const MANAGED_BY: (&str, &str) = (ENDPOINTS_MANAGED_BY, "endpoint-controller");
const OVER_CAPACITY: &str = "endpoints.kubernetes.io/over-capacity";
const CAPACITY: usize = 1000;

pub fn is_ours(listing: &Endpoints) -> bool {
    listing.metadata.label(MANAGED_BY.0) == Some(MANAGED_BY.1)
}

pub fn publish(service: &Service, existing: Option<&Endpoints>, backends: &Backends) -> Option<Write> {
    let reachable = backends.iter().filter(|((_, ports), _)| !ports.is_empty() || is_headless(service));
    let mut subsets: Vec<_> = reachable
        .map(|((_, ports), endpoints)| Subset {
            addresses: addresses(endpoints, true),
            not_ready_addresses: addresses(endpoints, false),
            ports: ports.clone(),
        })
        .collect();
    let is_truncated = truncate(&mut subsets);
    subsets.retain(|subset| subset.addresses.len() + subset.not_ready_addresses.len() > 0);

    let fill = |listing: &mut Endpoints| {
        listing.subsets = subsets;
        listing.metadata.labels = labels(service, &[MANAGED_BY]);
        listing.metadata.annotations.remove(OVER_CAPACITY);
        listing.metadata.annotations.extend(is_truncated.then(|| (OVER_CAPACITY.into(), "truncated".into())));
    };
    if let Some(existing) = existing {
        return Write::update(existing, fill).map(Write::replacing_lists);
    }
    let mut listing = Endpoints { metadata: Meta::named(&service.metadata.key()), subsets: Vec::new() };
    fill(&mut listing);
    may_create_for(service).then(|| Write::create(&listing).while_alive(service))
}

fn addresses(endpoints: &[Endpoint], ready: bool) -> Vec<SubsetAddress> {
    let is_listed = |endpoint: &&Endpoint| {
        endpoint.conditions.ready == Some(ready) && (ready || endpoint.conditions.terminating != Some(true))
    };
    let address = |endpoint: &Endpoint| SubsetAddress {
        ip: endpoint.addresses.first().cloned().unwrap_or_default(),
        hostname: endpoint.hostname.clone(),
        node_name: endpoint.node_name.clone(),
        target_ref: endpoint.target_ref.clone(),
    };
    endpoints.iter().filter(is_listed).map(address).collect()
}

/// Keeps ready addresses before unready ones, and says whether any were dropped.
fn truncate(subsets: &mut [Subset]) -> bool {
    let (ready, unready): (Vec<_>, Vec<_>) =
        subsets.iter_mut().map(|subset| (&mut subset.addresses, &mut subset.not_ready_addresses)).unzip();
    let (mut room, mut is_truncated) = (CAPACITY, false);
    for addresses in ready.into_iter().chain(unready) {
        is_truncated |= addresses.len() > room;
        addresses.truncate(room);
        room -= addresses.len();
    }
    is_truncated
}
