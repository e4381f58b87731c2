//! What a Service must satisfy, before or after its addresses and ports are allocated.

use std::collections::HashSet;

use flyball_api::{names, well_known::annotations};
use itertools::Itertools;

use super::TypeNeeds;
use crate::{Field, address, formats};

pub const PROTOCOLS: &[&str] = &["SCTP", "TCP", "UDP"];
const POLICIES: &[&str] = &["Cluster", "Local"];
const LOAD_BALANCER_ONLY: &str = "may only be used when `type` is 'LoadBalancer'";

pub fn validate(service: Field) {
    let spec = service.get("spec");
    let needs = TypeNeeds::of(spec.value());
    spec.get("type").one_of(&["ClusterIP", "ExternalName", "LoadBalancer", "NodePort"]);
    if needs.cluster_ip {
        validate_cluster_ips(spec, needs);
        if spec.get("clusterIP").str() != "None" {
            spec.get("ports").required();
        }
    } else {
        for name in ["clusterIPs", "ipFamilies", "ipFamilyPolicy"] {
            spec.get(name).forbidden("may not be set for ExternalName services");
        }
        spec.get("externalName")
            .required()
            .format(|name| names::dns_subdomain(name.strip_suffix('.').unwrap_or(name)));
    }
    validate_ports(spec.get("ports"), needs);
    spec.get("selector").labels();
    spec.get("sessionAffinity").one_of(&["ClientIP", "None"]);
    spec.at("sessionAffinityConfig.clientIP.timeoutSeconds").in_range(1..=24 * 60 * 60);
    spec.get("externalIPs").each_has_format(address::endpoint_ip);
    spec.get("internalTrafficPolicy").one_of(POLICIES);
    spec.get("trafficDistribution").one_of(&["PreferClose", "PreferSameZone", "PreferSameNode"]);
    spec.get("externalTrafficPolicy")
        .must(needs.external_policy, "may only be set for externally-accessible services")
        .one_of(POLICIES);
    spec.get("healthCheckNodePort")
        .must(
            needs.health_port,
            "may only be set when `type` is 'LoadBalancer' and `externalTrafficPolicy` is 'Local'",
        )
        .port();
    validate_balancer(service, needs);

    let annotations = service.at("metadata.annotations");
    let (mode, hints) = ("service.kubernetes.io/topology-mode", "service.kubernetes.io/topology-aware-hints");
    let agree = !annotations.has(hints) || annotations.key(mode) == annotations.key(hints);
    annotations
        .key(mode)
        .must(agree, format_args!("must match annotations[{hints}] when both are specified"));
}

fn validate_cluster_ips(spec: Field, needs: TypeNeeds) {
    let (addresses, families) = (spec.get("clusterIPs"), spec.get("ipFamilies"));
    let first = addresses.strs().next();
    addresses.must(first == spec.get("clusterIP").as_str(), "the first value must match `clusterIP`");
    spec.get("ipFamilyPolicy").one_of(&["PreferDualStack", "RequireDualStack", "SingleStack"]);
    families.unique_by(Field::str).items().for_each(|family| _ = family.one_of(&["IPv4", "IPv6"]));
    if first == Some("None") {
        addresses.must(addresses.len() == 1, "'None' must be the first and only value");
        addresses.must(!needs.node_ports, "may not be set to 'None' for NodePort or LoadBalancer services");
        return;
    }
    let family = |text| address::parse_ip(text).map(|ip| if ip.is_ipv4() { "IPv4" } else { "IPv6" });
    addresses.each_has_format(formats::ip);
    addresses.must(
        addresses.strs().filter_map(family).all_unique(),
        "may hold no more than one IP of each family",
    );
    for (address, wanted) in addresses.items().zip(families.strs()) {
        let fits = family(address.str()).is_none_or(|found| found == wanted);
        address.must(fits, format_args!("expected an {wanted} address, as `ipFamilies` says"));
    }
}

/// What the ports of a Service and of its Endpoints have in common.
pub fn validate_named_ports(ports: Field) {
    for port in ports.items() {
        let name = port.get("name");
        if ports.len() > 1 { name.required() } else { name }.format(names::dns_label);
        port.get("port").port();
        port.get("protocol").one_of(PROTOCOLS);
        port.get("appProtocol").format(names::qualified_name);
    }
}

fn validate_ports(ports: Field, needs: TypeNeeds) {
    let mut node_ports = HashSet::new();
    ports.unique("name").unique_by(|port| (port.get("protocol").str(), port.get("port").int()));
    validate_named_ports(ports);
    for port in ports.items() {
        port.get("targetPort").port();
        let Some(node_port) = port.get("nodePort").present() else { continue };
        if needs.cluster_ip && !needs.node_ports {
            node_port.forbid("may not be used when `type` is 'ClusterIP'");
        }
        if !node_ports.insert((port.get("protocol").str(), node_port.int())) {
            node_port.duplicate();
        }
    }
}

fn validate_balancer(service: Field, needs: TypeNeeds) {
    let spec = service.get("spec");
    let ranges = spec.get("loadBalancerSourceRanges");
    let annotated = service.at("metadata.annotations").key(annotations::LOAD_BALANCER_SOURCE_RANGES);
    if !needs.balancer {
        for field in
            [ranges, annotated, spec.get("allocateLoadBalancerNodePorts"), spec.get("loadBalancerClass")]
        {
            field.forbidden(LOAD_BALANCER_ONLY);
        }
        return;
    }
    spec.get("loadBalancerClass").format(names::qualified_name);
    ranges.each_has_format(|range| address::cidr(range.trim()));
    if ranges.is_empty() && !annotated.str().trim().is_empty() {
        annotated.format(|ranges| ranges.split(',').try_for_each(|range| address::cidr(range.trim())));
    }
}

pub fn validate_update(new: Field, old: Field) {
    let (needs, needed) = (TypeNeeds::of(new.value()), TypeNeeds::of(old.value()));
    if needs.cluster_ip && needed.cluster_ip {
        let is_headless = new.get("clusterIP").str() == "None";
        for list in ["clusterIPs", "ipFamilies"].into_iter().take(if is_headless { 1 } else { 2 }) {
            for (new, old) in new.get(list).items().zip(old.get(list).items()) {
                new.must(new == old, "may not change once set");
            }
        }
    }
    if needs.balancer && needed.balancer {
        new.get("loadBalancerClass").immutable(old.get("loadBalancerClass"));
    }
    if needs.health_port && needed.health_port {
        new.get("healthCheckNodePort").immutable(old.get("healthCheckNodePort"));
    }
}

pub fn validate_status(service: Field) {
    let points = service.at("status.loadBalancer.ingress");
    if service.at("spec.type").str() != "LoadBalancer" {
        points.forbidden("may only be used when `spec.type` is 'LoadBalancer'");
    }
    for point in points.items() {
        validate_balancer_address(point);
        if !point.has("ip") {
            point.get("ipMode").forbidden("may not be specified when `ip` is not set");
        }
        point.get("ipMode").one_of(&["Proxy", "VIP"]);
    }
}

pub fn validate_balancer_address(point: Field) {
    point.get("ip").format(formats::ip);
    let hostname = point.get("hostname").format(names::dns_subdomain);
    hostname.must(address::parse_ip(hostname.str()).is_none(), "must be a DNS name, not an IP address");
}
