//! EndpointSlices.

use flyball_api::names::{self, FormatResult};
use flyball_api::{Resource, Scope::Namespaced};
use serde_json::Value;

use crate::cells::{self, UNSET};
use crate::core::service::PROTOCOLS;
use crate::formats::require;
use crate::{Column, Definition, Edit, Field, Format, Part, Rules, address};

pub fn definitions() -> Vec<Definition> {
    let resource =
        Resource::new("discovery.k8s.io/v1", "EndpointSlice", "endpointslices.discovery.k8s.io", Namespaced);
    vec![Definition::new(resource, EndpointSlice)]
}

struct EndpointSlice;

impl Rules for EndpointSlice {
    fn set_defaults(&self, slice: &mut Value) {
        for port in slice.each_mut("ports") {
            port.or_insert("name", "").or_insert("protocol", "TCP");
        }
        slice.each_mut("endpoints").for_each(|endpoint| _ = endpoint.unset("deprecatedTopology"));
    }

    fn validate(&self, slice: Field) {
        let format: Format = match slice.get("addressType").required().one_of(&["FQDN", "IPv4", "IPv6"]).str()
        {
            "IPv4" => |text| address_of_family(text, true),
            "IPv6" => |text| address_of_family(text, false),
            "FQDN" => fully_qualified_name,
            _ => |_| Ok(()),
        };
        for endpoint in slice.get("endpoints").max_items(1000).items() {
            endpoint.get("addresses").required().max_items(100).each_has_format(format);
            endpoint.get("nodeName").format(names::dns_subdomain);
            endpoint.get("hostname").format(names::dns_label);
            for (list, format) in
                [("forZones", names::label_value as Format), ("forNodes", names::dns_subdomain)]
            {
                let hints = endpoint.get("hints").get(list).max_items(8).unique("name");
                hints.items().for_each(|hint| _ = hint.get("name").format(format));
            }
        }
        for port in slice.get("ports").max_items(20_000).unique_by(|port| port.get("name").str()).items() {
            port.get("name").unless_zero().format(names::dns_label);
            port.get("protocol").one_of(PROTOCOLS);
            port.get("appProtocol").format(names::qualified_name);
        }
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        new.immutable_fields(old, &["addressType"]);
    }

    fn warn(&self, slice: Field) {
        if slice.get("addressType").str() == "FQDN" {
            return slice
                .get("addressType")
                .warn("FQDN endpoints are deprecated, and no traffic is sent to them");
        }
        let addresses = slice.get("endpoints").items().flat_map(|endpoint| endpoint.get("addresses").items());
        addresses.for_each(address::warn_if_ambiguous);
    }

    fn columns(&self) -> Vec<Column> {
        let ports = |slice: Field| {
            let spell = |port: Field| cells::scalar(port.get("port"), port.get("name").str());
            cells::abridged(slice.get("ports").items().map(spell), slice.get("ports").len(), UNSET)
        };
        let addresses = |slice: Field| {
            let all = slice.get("endpoints").items().flat_map(|endpoint| endpoint.get("addresses").strs());
            cells::abridged(all.clone(), all.count(), UNSET)
        };
        vec![
            Column::text_at("AddressType", "addressType", ""),
            Column::text("Ports", ports),
            Column::text("Endpoints", addresses),
            Column::age(),
        ]
    }

    fn counts_generations(&self) -> bool {
        true
    }

    fn is_new_generation(&self, new: &Value, old: &Value) -> bool {
        ["endpoints", "ports"].iter().any(|name| new[name] != old[name])
            || new["metadata"]["labels"] != old["metadata"]["labels"]
    }
}

fn address_of_family(text: &str, is_v4: bool) -> FormatResult {
    address::endpoint_ip(text)?;
    require(
        address::parse_ip(text).is_some_and(|ip| ip.is_ipv4() == is_v4),
        "must be of the family in `addressType`",
    )
}

fn fully_qualified_name(name: &str) -> FormatResult {
    let name = name.strip_suffix('.').unwrap_or(name);
    names::dns_subdomain(name)?;
    require(name.contains('.'), "should be a domain with at least two segments separated by dots")?;
    name.split('.').try_for_each(names::dns_label)
}
