use expect_test::expect;
use flyball_api::kinds::Service;
use serde_json::json;

use super::*;
use crate::service_routes::{
    FrontendOwners, ServiceRoutes, routes,
    tests::{NODE, balanced, service, slice},
};

struct Node {
    owners: FrontendOwners,
    ruleset: Ruleset,
}

impl Node {
    fn new() -> Self {
        let settings = NodeSettings {
            node: NODE,
            pods: "10.1.0.0/24".parse().unwrap(),
            is_builtin: true,
            filters_bridges: true,
        };
        Self { owners: FrontendOwners::default(), ruleset: Ruleset::new(settings) }
    }

    /// Returns the script that follows from it.
    fn set(&mut self, service: &Service, endpoints: &[(&str, &str)]) -> String {
        let service_routes = routes(service, &[&slice(endpoints)], "a", NODE);
        self.owners.set(&service.metadata.key(), service_routes, &mut self.ruleset);
        self.ruleset.incremental_script()
    }

    fn remove(&mut self, service: &Service) -> String {
        self.owners.set(&service.metadata.key(), ServiceRoutes::default(), &mut self.ruleset);
        self.ruleset.incremental_script()
    }
}

fn numbered(number: u32, mut spec: serde_json::Value) -> Service {
    spec["clusterIP"] = json!(Ipv4Addr::from(0x0a61_0000 + number));
    let mut service = service(spec);
    service.metadata.name = format!("other-{number}").into();
    service
}

#[test]
fn a_change_writes_only_its_difference_however_many_services_there_are() {
    let (mut node, web) = (Node::new(), service(json!({})));
    let endpoints = [("10.1.0.2", "a"), ("10.2.0.2", "b")];
    for number in 0..500 {
        node.set(&numbered(number, json!({})), &endpoints[1..]);
    }
    let scripts = [node.set(&web, &endpoints), node.set(&web, &endpoints), node.set(&web, &endpoints[..1])];
    expect![[r#"
        add chain ip flyball any-tcp-of-2
        add rule ip flyball any-tcp-of-2 ip saddr != 10.1.0.0/24 meta mark set meta mark | 0x4000
        add rule ip flyball any-tcp-of-2 dnat ip to ip daddr . tcp dport . numgen random mod 2 map @any-tcp-backends
        add element ip flyball any-tcp-backends {
          10.96.0.7 . 80 . 0 : 10.1.0.2 . 8080,
          10.96.0.7 . 80 . 1 : 10.2.0.2 . 8080 }
        add element ip flyball any-fronts {
          10.96.0.7 . 6 . 80 : goto any-tcp-of-2 }
        add element ip flyball hairpins {
          10.1.0.2 . 10.1.0.2 }
        add element ip flyball reserved {
          10.96.0.7 }
        --
        --
        delete element ip flyball any-fronts {
          10.96.0.7 . 6 . 80 }
        delete element ip flyball any-tcp-backends {
          10.96.0.7 . 80 . 1 }
        delete chain ip flyball any-tcp-of-2
        add element ip flyball any-fronts {
          10.96.0.7 . 6 . 80 : goto any-tcp-of-1 }
    "#]].assert_eq(&scripts.join("--\n"));
}

#[test]
fn a_removed_service_leaves_nothing() {
    let mut node = Node::new();
    let empty = node.ruleset.full_script(&[]);
    let spec = json!({"sessionAffinity": "ClientIP", "externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ["203.0.113.0/24"]});
    let web = balanced(spec, "192.0.2.200");
    node.set(&web, &[("10.1.0.2", "a"), ("10.2.0.2", "b")]);
    node.set(&web, &[("10.1.0.3", "a")]);
    node.remove(&web);
    assert_eq!(node.ruleset.full_script(&[]), empty);
}

#[test]
fn a_contested_frontend_goes_to_its_cluster_ip_and_then_to_the_older_service() {
    let (mut node, web) = (Node::new(), service(json!({})));
    let [mut younger, older] = [1, 2].map(|number| numbered(number, json!({"externalIPs": ["10.96.0.7"]})));
    younger.metadata.creation_timestamp = jiff::Timestamp::MAX;
    let leads_to =
        |script: String, backend| script.contains(&format!("10.96.0.7 . 80 . 0 : {backend} . 8080"));
    assert!(leads_to(node.set(&older, &[("10.2.0.2", "b")]), "10.2.0.2"));
    assert!(!node.set(&younger, &[("10.2.0.1", "b")]).contains("10.96.0.7"));
    assert!(leads_to(node.set(&web, &[("10.2.0.7", "b")]), "10.2.0.7"));
    assert!(leads_to(node.remove(&web), "10.2.0.2"));
    assert!(leads_to(node.remove(&older), "10.2.0.1"));
}

#[test]
fn clients_keep_their_backend_through_changes_and_rewrites() {
    let (mut node, web) = (Node::new(), service(json!({"sessionAffinity": "ClientIP"})));
    node.set(&web, &[("10.2.0.2", "b")]);
    assert!(!node.set(&web, &[("10.2.0.2", "b"), ("10.2.0.3", "b")]).contains("delete set"));
    let set = |handle, backend| TableObject::Set {
        handle,
        name: format!("clients-tcp-10.96.0.7-80-{backend}-8080"),
    };
    let script = node.ruleset.full_script(&[TableObject::Chain(1), set(2, "10.2.0.2"), set(3, "10.2.0.4")]);
    let deletions = script.lines().filter(|line| line.starts_with("delete")).collect_vec();
    assert_eq!(deletions, ["delete set ip flyball handle 3", "delete chain ip flyball handle 1"]);
}

#[test]
fn only_changed_udp_frontends_have_their_flows_checked() {
    let (mut node, web) =
        (Node::new(), service(json!({"ports": [{"port": 80}, {"port": 53, "protocol": "UDP"}]})));
    let mut udp_to_check = |endpoints: &[(&str, &str)]| {
        node.set(&web, endpoints);
        format!("{:?}", node.owners.take_flows_to_check())
    };
    assert_eq!(udp_to_check(&[("10.2.0.2", "b")]), "Some({10.96.0.7:53: {10.2.0.2:8080}})");
    assert_eq!(udp_to_check(&[("10.2.0.2", "b")]), "None");
    assert_eq!(udp_to_check(&[]), "Some({10.96.0.7:53: {}})");
}
