//! NetworkPolicies.

use serde_json::Value;

use crate::cells::{self, NONE};
use crate::core::service::PROTOCOLS;
use crate::{Column, Edit, Field, Rules, address};

/// Each list of rules, and its rules' list of peers.
const DIRECTIONS: [(&str, &str); 2] = [("ingress", "from"), ("egress", "to")];

pub struct NetworkPolicy;

impl Rules for NetworkPolicy {
    fn set_defaults(&self, policy: &mut Value) {
        let spec = policy.ensure("spec");
        let types = if spec["egress"].is_null() { vec!["Ingress"] } else { vec!["Ingress", "Egress"] };
        spec.or_insert("policyTypes", types);
        for (rules, _) in DIRECTIONS {
            spec.each_mut(rules)
                .flat_map(|rule| rule.each_mut("ports"))
                .for_each(|port| _ = port.or_insert("protocol", "TCP"));
        }
    }

    fn validate(&self, policy: Field) {
        let spec = policy.get("spec");
        spec.get("podSelector").label_selector();
        spec.get("policyTypes").max_items(2).items().for_each(|kind| _ = kind.one_of(&["Ingress", "Egress"]));
        for (rules, peers) in DIRECTIONS {
            for rule in spec.get(rules).items() {
                rule.get("ports").items().for_each(validate_port);
                rule.get(peers).items().for_each(validate_peer);
            }
        }
    }

    fn warn(&self, policy: Field) {
        policy.warn("this NetworkPolicy is stored, but Flyball does not enforce it; that takes a network plugin that does");
    }

    fn columns(&self) -> Vec<Column> {
        let selector =
            |policy: Field| cells::or(policy.at("spec.podSelector").selector().unwrap_or_default(), NONE);
        vec![Column::text("Pod-Selector", selector), Column::age()]
    }

    fn counts_generations(&self) -> bool {
        true
    }
}

fn validate_port(port: Field) {
    port.get("protocol").one_of(PROTOCOLS);
    let (first, last) = (port.get("port"), port.get("endPort"));
    if first.port().as_int().is_some() {
        last.port().at_least(first.int());
    } else {
        last.must(false, "may only be specified when `port` is a number");
    }
}

fn validate_peer(peer: Field) {
    let has_selector = peer.has("podSelector") || peer.has("namespaceSelector");
    peer.get("podSelector").label_selector();
    peer.get("namespaceSelector").label_selector();
    match peer.get("ipBlock").present() {
        Some(_) if has_selector => peer.forbid("may not specify both ipBlock and another peer"),
        Some(block) => validate_block(block),
        None if has_selector => {}
        None => peer.missing("must specify a peer"),
    }
}

fn validate_block(block: Field) {
    let Some(whole) = address::parse_cidr(block.get("cidr").required().format(address::cidr).str()) else {
        return;
    };
    for exception in block.get("except").items() {
        let is_inside = |part: ipnet::IpNet| whole.contains(&part) && part.prefix_len() > whole.prefix_len();
        let holds = address::parse_cidr(exception.str()).is_some_and(is_inside);
        exception.format(address::cidr).must(holds, "must be a strict subset of `cidr`");
    }
}
