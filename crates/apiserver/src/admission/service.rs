//! A Service's cluster address and node ports: kept across updates that leave them out, allocated where
//! missing, and reserved and released in the commit that changes the Service. None is ever given twice or leaked.

pub mod pool;
pub mod ranges;

use std::collections::{BTreeMap, BTreeSet};
use std::{net::IpAddr, ops::RangeInclusive};

use flyball_api::{ApiError, FieldError, Problem};
use flyball_kinds::Edit;
use flyball_store::Key;
use futures::future::{BoxFuture, ready};
use ipnet::IpNet;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{Admission, AdmissionResult, Review, allocations};
use crate::json::{items, text};
use crate::registry::{IP_ADDRESSES, SERVICES};

const HEADLESS: &str = "None";
const HEALTH_PORT: &str = "healthCheckNodePort";

pub struct ServiceAllocator {
    pub service_range: IpNet,
    pub node_ports: RangeInclusive<u16>,
}

impl Admission for ServiceAllocator {
    fn mutate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(ready(self.allocate(review)))
    }

    fn validate<'a>(&'a self, review: &'a mut Review<'_>) -> BoxFuture<'a, AdmissionResult> {
        Box::pin(ready(self.reserve_and_release(review)))
    }
}

impl ServiceAllocator {
    fn allocate(&self, review: &mut Review) -> AdmissionResult {
        if !review.writes(&SERVICES) {
            return Ok(());
        }
        let old = review.old.map_or(&Value::Null, |old| &old["spec"]);
        let mut spec = review.object.ensure("spec").take();
        align_addresses(&mut spec, old);
        if has_address(&spec) {
            choose_families(review, self.service_range, &mut spec, old)?;
            allocate_address(review, self.service_range, &mut spec, old)?;
        }
        if has_node_ports(&spec) {
            keep_node_ports(&mut spec, old);
            allocate_node_ports(review, &self.node_ports, &mut spec)?;
        }
        review.object.set("spec", spec);
        Ok(())
    }

    /// Reserves what the Service asked for by number, and releases what it has given up.
    fn reserve_and_release(&self, review: &mut Review) -> AdmissionResult {
        if review.is(&IP_ADDRESSES) {
            return ranges::reserve_for_ip_address(review);
        }
        if !review.is(&SERVICES) {
            return Ok(());
        }
        let held: BTreeSet<_> = review.old.map(allocations_of).unwrap_or_default().into_keys().collect();
        let wanted = if review.removes { BTreeMap::new() } else { allocations_of(review.object) };
        let taken = allocations::taken(review);
        for (key, (field, allocation)) in &wanted {
            if !held.contains(key) && !taken.contains(key) {
                self.check_available(review, key, field, allocation)?;
                allocations::take(review, key.clone());
            }
        }
        allocations::keep_only(review, held, &wanted.into_keys().collect());
        Ok(())
    }

    fn check_available(
        &self,
        review: &Review,
        key: &Key,
        field: &str,
        allocation: &Allocation,
    ) -> AdmissionResult {
        let (noun, shown, is_in_range, range) = match *allocation {
            Allocation::Address(address) => {
                let ranges = ranges::open_ranges(review.cache, self.service_range);
                let is_in_range = ranges.iter().any(|&range| pool::is_host_of(range, address));
                ("IP", json!([address.to_string()]), is_in_range, ranges.iter().join(" or "))
            }
            Allocation::Port(port) => {
                let range = &self.node_ports;
                let is_in_range = u16::try_from(port).is_ok_and(|port| range.contains(&port));
                ("port", json!(port), is_in_range, format!("{}-{}", range.start(), range.end()))
            }
        };
        let why = if !is_in_range {
            format!("provided {noun} is not in the valid range, which is {range}")
        } else if !allocations::is_free(review, key) {
            format!("provided {noun} is already allocated")
        } else {
            return Ok(());
        };
        Err(review.invalid(FieldError::new(field, Problem::Invalid, why).showing(&shown)))
    }
}

fn has_address(spec: &Value) -> bool {
    spec.is_object() && spec["type"] != "ExternalName"
}

fn has_node_ports(spec: &Value) -> bool {
    matches!(text(&spec["type"]), "NodePort" | "LoadBalancer")
}

/// Whether a port that states no node port gets one.
fn wants_node_ports(spec: &Value) -> bool {
    spec["type"] == "NodePort" || spec["allocateLoadBalancerNodePorts"] != false
}

fn has_health_port(spec: &Value) -> bool {
    spec["type"] == "LoadBalancer" && spec["externalTrafficPolicy"] == "Local"
}

/// Older clients know `clusterIP` alone, so `clusterIPs` follows it.
fn align_addresses(spec: &mut Value, old: &Value) {
    let address = spec["clusterIP"].clone();
    let is_stale = spec["clusterIPs"] == old["clusterIPs"] && address != old["clusterIP"];
    if is_stale || items(&spec["clusterIPs"]).is_empty() {
        spec.set("clusterIPs", (!text(&address).is_empty()).then(|| json!([address])));
    }
}

/// All of the cluster's Service addresses are of one family.
fn choose_families(review: &Review, range: IpNet, spec: &mut Value, old: &Value) -> AdmissionResult {
    let (family, other) = if range.addr().is_ipv4() { ("IPv4", "IPv6") } else { ("IPv6", "IPv4") };
    // Nothing is allocated or selected for such a Service, so it may have endpoints of any family.
    let was_manual = old["clusterIP"] == HEADLESS && old["selector"].is_null();
    let address = if spec["clusterIP"].is_null() { &old["clusterIP"] } else { &spec["clusterIP"] };
    let is_manual = address == HEADLESS && spec["selector"].is_null();
    if is_manual || !was_manual {
        spec.or_insert("ipFamilyPolicy", old["ipFamilyPolicy"].clone());
    }
    spec.or_insert("ipFamilyPolicy", if is_manual { "RequireDualStack" } else { "SingleStack" });
    let policy = text(&spec["ipFamilyPolicy"]).to_owned();
    let mut families = items(&spec["ipFamilies"]).to_vec();
    let refuse = |field: &str, shown: &Value, why| {
        Err(review.invalid(FieldError::new(field, Problem::Invalid, why).showing(shown)))
    };
    if policy == "SingleStack" && families.len() > 1 {
        if spec["ipFamilies"] != old["ipFamilies"] {
            return refuse("spec.ipFamilyPolicy", &json!(policy), "two families need a dual-stack policy");
        }
        families.truncate(1);
    }
    if families.is_empty() {
        families.push(family.into());
    }
    if is_manual {
        if policy != "SingleStack" && families.len() == 1 {
            families.push(if families[0] == family { other } else { family }.into());
        }
    } else if policy == "RequireDualStack" {
        return refuse(
            "spec.ipFamilyPolicy",
            &json!(policy),
            "this cluster is not configured for dual-stack services",
        );
    } else if let Some(index) = families.iter().position(|it| it == other) {
        return refuse(&format!("spec.ipFamilies[{index}]"), &json!(other), "not configured on this cluster");
    }
    spec.set("ipFamilies", families);
    Ok(())
}

fn allocate_address(review: &mut Review, range: IpNet, spec: &mut Value, old: &Value) -> AdmissionResult {
    if !text(&spec["clusterIP"]).is_empty() || !items(&spec["clusterIPs"]).is_empty() {
        return Ok(());
    }
    if has_address(old) {
        spec.copy_from(old, "clusterIP").copy_from(old, "clusterIPs");
        return Ok(());
    }
    let full =
        || ApiError::internal(format_args!("failed to allocate a serviceIP: the range {range} is full"));
    let mut ranges = ranges::open_ranges(review.cache, range).into_iter();
    let address = ranges.find_map(|range| pool::take_address(review, range)).ok_or_else(full)?.to_string();
    spec.set("clusterIPs", json!([address])).set("clusterIP", address);
    Ok(())
}

/// A port that states no node port keeps the one that its name had, unless another has taken that over.
fn keep_node_ports(spec: &mut Value, old: &Value) {
    let stated = node_ports(spec);
    let before: BTreeMap<_, _> =
        items(&old["ports"]).iter().map(|port| (text(&port["name"]), port["nodePort"].as_i64())).collect();
    let is_wanted = wants_node_ports(spec);
    for port in spec.each_mut("ports").filter(|_| is_wanted) {
        let kept = before.get(text(&port["name"])).copied().flatten();
        port.or_insert("nodePort", kept.filter(|kept| !stated.contains(kept)));
    }
    if has_health_port(spec) && has_health_port(old) {
        spec.or_insert(HEALTH_PORT, old[HEALTH_PORT].clone());
    }
}

fn allocate_node_ports(
    review: &mut Review,
    range: &RangeInclusive<u16>,
    spec: &mut Value,
) -> AdmissionResult {
    let mut used = node_ports(spec);
    if spec[HEALTH_PORT].as_i64().is_some_and(|port| !used.insert(port)) {
        let error = FieldError::new(
            "spec.healthCheckNodePort",
            Problem::Invalid,
            "provided port is already allocated",
        );
        return Err(review.invalid(error.showing(&spec[HEALTH_PORT])));
    }
    let mut take = || {
        let full =
            || ApiError::internal(format_args!("failed to allocate a nodePort: the range {range:?} is full"));
        let port = pool::take_port(review, range, |port| used.contains(&port)).ok_or_else(full)?;
        used.insert(port);
        Ok::<_, ApiError>(port)
    };
    if wants_node_ports(spec) {
        // The protocols of one port number share a node port.
        let stated = |port: &Value| Some((port["port"].as_i64(), port["nodePort"].as_i64()?));
        let mut by_number: BTreeMap<_, _> = items(&spec["ports"]).iter().filter_map(stated).collect();
        for port in spec.each_mut("ports").filter(|port| port["nodePort"].is_null()) {
            let number = port["port"].as_i64();
            let node_port = by_number.get(&number).copied().map_or_else(&mut take, Ok)?;
            by_number.insert(number, node_port);
            port.set("nodePort", node_port);
        }
    }
    if has_health_port(spec) && spec[HEALTH_PORT].is_null() {
        spec.set(HEALTH_PORT, take()?);
    }
    Ok(())
}

fn node_ports(spec: &Value) -> BTreeSet<i64> {
    items(&spec["ports"]).iter().filter_map(|port| port["nodePort"].as_i64()).collect()
}

enum Allocation {
    Address(IpAddr),
    Port(i64),
}

/// The addresses and ports of a Service, each with the first field that names it.
fn allocations_of(service: &Value) -> BTreeMap<Key, (String, Allocation)> {
    let spec = &service["spec"];
    let ports = items(&spec["ports"]).iter().enumerate();
    let ports = ports.map(|(index, port)| (format!("spec.ports[{index}].nodePort"), &port["nodePort"]));
    let ports = ports.chain([(format!("spec.{HEALTH_PORT}"), &spec[HEALTH_PORT])]).rev().filter_map(
        |(field, port)| port.as_i64().map(|port| (pool::port_key(port), (field, Allocation::Port(port)))),
    );
    let addresses = items(&spec["clusterIPs"]).iter().filter_map(|address| text(address).parse().ok());
    let addresses =
        addresses.map(|it| (pool::address_key(it), ("spec.clusterIPs".into(), Allocation::Address(it))));
    ports.chain(addresses).collect()
}
