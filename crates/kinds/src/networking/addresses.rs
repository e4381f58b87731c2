//! ServiceCIDR and IPAddress: the ranges from which Services take addresses, and the addresses that are taken.

use std::net::IpAddr;

use flyball_api::names::FormatResult;
use ipnet::IpNet;
use itertools::Itertools;

use crate::{Column, Field, Format, Part, Rules};

pub struct ServiceCidr;

impl Rules for ServiceCidr {
    fn validate(&self, object: Field) {
        let cidrs = object.at("spec.cidrs").required().max_items(2);
        cidrs.items().for_each(|cidr| _ = cidr.format(canonical_range));
        let mut families =
            cidrs.strs().filter_map(|cidr| cidr.parse().ok()).map(|it: IpNet| it.addr().is_ipv4());
        cidrs.must(families.all_unique(), "may specify no more than one IP for each IP family");
    }

    /// A range of the other family may be added.
    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        let (new, old) = (new.at("spec.cidrs"), old.at("spec.cidrs"));
        new.must(new.len() >= old.len(), "field is immutable");
        new.items().zip(old.items()).for_each(|(new, old)| _ = new.immutable(old));
    }

    fn columns(&self) -> Vec<Column> {
        vec![Column::text("CIDRs", |object| object.at("spec.cidrs").strs().join(",")), Column::age()]
    }
}

pub struct IpAddress;

impl Rules for IpAddress {
    fn name_format(&self) -> Format {
        canonical_address
    }

    fn validate(&self, object: Field) {
        if let Some(parent) = object.at("spec.parentRef").required().present() {
            parent.get("resource").required();
            parent.get("name").required();
        }
    }

    fn validate_update(&self, new: Field, old: Field, _part: Part) {
        new.at("spec.parentRef").immutable(old.at("spec.parentRef"));
    }

    fn columns(&self) -> Vec<Column> {
        let parent = |object: Field| {
            let part = |name| object.at("spec.parentRef").get(name).str();
            let resource =
                [part("resource"), part("group")].into_iter().filter(|it| !it.is_empty()).join(".");
            [&resource, part("namespace"), part("name")].into_iter().filter(|it| !it.is_empty()).join("/")
        };
        vec![Column::text("ParentRef", parent)]
    }
}

fn canonical_range(text: &str) -> FormatResult {
    let is_canonical = text.parse().is_ok_and(|range: IpNet| range.trunc().to_string() == text);
    is_canonical.then_some(()).ok_or("must be a CIDR in canonical form, such as 10.9.8.0/24 or 2001:db8::/64")
}

fn canonical_address(text: &str) -> FormatResult {
    let is_canonical = text.parse().is_ok_and(|address: IpAddr| address.to_canonical().to_string() == text);
    is_canonical
        .then_some(())
        .ok_or("must be an IP address in canonical form, such as 10.9.8.7 or 2001:db8::ffff")
}
