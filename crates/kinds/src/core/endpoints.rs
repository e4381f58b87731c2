//! Endpoints, the predecessor of EndpointSlices.

use flyball_api::names;
use serde_json::Value;

use super::service::validate_named_ports;
use crate::cells::{self, NONE};
use crate::{Column, Edit, Field, Rules, address};

pub struct Endpoints;

impl Rules for Endpoints {
    fn set_defaults(&self, endpoints: &mut Value) {
        for port in endpoints.each_mut("subsets").flat_map(|subset| subset.each_mut("ports")) {
            port.or_replace_zero("protocol", "TCP");
        }
    }

    fn validate(&self, endpoints: Field) {
        for subset in endpoints.get("subsets").items() {
            if addresses(subset).next().is_none() {
                subset.missing("must specify `addresses` or `notReadyAddresses`");
            }
            for address in addresses(subset) {
                address.get("ip").format(address::endpoint_ip);
                address.get("hostname").format(names::dns_label);
                address.get("nodeName").format(names::dns_subdomain);
            }
            validate_named_ports(subset.get("ports"));
        }
    }

    fn warn(&self, endpoints: Field) {
        endpoints.warn("v1 Endpoints is deprecated in v1.33+; use discovery.k8s.io/v1 EndpointSlice");
        let all = endpoints.get("subsets").items().flat_map(addresses);
        all.for_each(|address| address::warn_if_ambiguous(address.get("ip")));
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::text("Endpoints", destinations), Column::age()]
    }

    fn allows_create_on_update(&self) -> bool {
        true
    }
}

fn addresses(subset: Field<'_>) -> impl Iterator<Item = Field<'_>> {
    subset.get("addresses").items().chain(subset.get("notReadyAddresses").items())
}

fn destinations(endpoints: Field) -> String {
    let subsets = endpoints.get("subsets");
    let count =
        subsets.items().map(|subset| subset.get("addresses").len() * subset.get("ports").len().max(1)).sum();
    let all = subsets.items().flat_map(|subset| {
        let ports = subset.get("ports").items().map(|port| port.get("port").as_int());
        let ports = ports.chain(subset.get("ports").is_empty().then_some(None));
        ports.flat_map(move |port| {
            subset.get("addresses").items().map(move |address| (address.get("ip").str(), port))
        })
    });
    let spelled = all.map(|(ip, port)| match port {
        Some(port) if ip.contains(':') => format!("[{ip}]:{port}"),
        Some(port) => format!("{ip}:{port}"),
        None => ip.into(),
    });
    cells::abridged(spelled, count, if subsets.is_empty() { NONE } else { "" })
}
