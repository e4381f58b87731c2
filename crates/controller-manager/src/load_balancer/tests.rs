use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::testing::merged;

/// With two usable addresses, `.1` and `.2`.
fn with_range() -> Sandbox {
    Sandbox::new(LoadBalancers::new("192.0.2.0/30".parse().ok()))
}

fn expose(sandbox: &mut Sandbox, name: &str, spec: Value) {
    sandbox.put::<Service>(name, json!({"spec": merged(json!({"type": "LoadBalancer"}), spec)}));
}

fn assigned(sandbox: &mut Sandbox) -> String {
    sandbox.converge();
    let describe = |service: &Service| {
        format!("{}={}", service.metadata.name, Vec::from_iter(addresses(service)).join("+"))
    };
    sandbox.list().iter().map(describe).collect::<Vec<_>>().join(" ")
}

#[test]
fn exhaustion_is_an_event_and_a_freed_address_goes_to_whoever_waits() {
    let mut sandbox = with_range();
    ["a", "b", "c"].into_iter().for_each(|name| expose(&mut sandbox, name, json!({})));
    assert_eq!(assigned(&mut sandbox), "a=192.0.2.1 b=192.0.2.2 c=");
    assert!(sandbox.events().contains(&"c AllocationFailed: Every address of 192.0.2.0/30 is in use".into()));
    sandbox.delete::<Service>("a");
    sandbox.settle();
    assert_eq!(Vec::from_iter(addresses(&sandbox.get("c"))), ["192.0.2.1"]);
}

#[test]
fn a_requested_address_is_kept_for_its_requester_and_given_once() {
    let mut sandbox = with_range();
    expose(&mut sandbox, "any", json!({}));
    for (name, address) in [("first", "192.0.2.1"), ("second", "192.0.2.1"), ("wrong", "198.51.100.1")] {
        expose(&mut sandbox, name, json!({"loadBalancerIP": address}));
    }
    assert_eq!(assigned(&mut sandbox), "any=192.0.2.2 first=192.0.2.1 second= wrong=");
}

#[test]
fn a_change_of_type_frees_the_address_even_if_no_leader_saw_it() {
    let mut sandbox = with_range();
    ["a", "b", "c"].into_iter().for_each(|name| expose(&mut sandbox, name, json!({})));
    sandbox.settle();
    expose(&mut sandbox, "b", json!({"type": "ClusterIP"}));
    sandbox.restart();
    assert_eq!(assigned(&mut sandbox), "a=192.0.2.1 b= c=192.0.2.2");
}

#[test]
fn without_a_range_the_addresses_of_ready_nodes_are_used() {
    let mut sandbox = Sandbox::new(LoadBalancers::new(None));
    expose(&mut sandbox, "ours", json!({}));
    expose(&mut sandbox, "theirs", json!({"loadBalancerClass": "example.com/other"}));
    sandbox.settle();
    for (node, ready) in [(1, "True"), (2, "Unknown"), (3, "True")] {
        let addresses = json!([{"type": "InternalIP", "address": format!("10.0.0.{node}")}]);
        let status = json!({"addresses": addresses, "conditions": [{"type": "Ready", "status": ready}]});
        sandbox.put::<Node>(&format!("n{node}"), json!({"status": status}));
    }
    assert_eq!(assigned(&mut sandbox), "ours=10.0.0.1+10.0.0.3 theirs=");
    sandbox.put::<Node>("n1", json!({"metadata": {"labels": {EXCLUDED_NODE: ""}}}));
    assert_eq!(assigned(&mut sandbox), "ours=10.0.0.3 theirs=");
    sandbox.put::<Node>("n3", json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}));
    assert_eq!(assigned(&mut sandbox), "ours= theirs=");
    assert!(reason(&mut sandbox, "ours").contains("No node is ready"));
}

/// Without a range, and with the ready nodes `n1` at 10.0.0.1 and `n2` at 10.0.0.2.
fn with_nodes() -> Sandbox {
    let mut sandbox = Sandbox::new(LoadBalancers::new(None));
    for node in [1, 2] {
        let addresses = json!([{"type": "InternalIP", "address": format!("10.0.0.{node}")}]);
        let status = json!({"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]});
        sandbox.put::<Node>(&format!("n{node}"), json!({"status": status}));
    }
    sandbox
}

fn port(number: u16) -> Value {
    json!({"ports": [{"port": number}]})
}

/// Without a new leader, which would hide a wake-up that is missing.
fn advertised(sandbox: &mut Sandbox, service: &str) -> String {
    sandbox.settle();
    Vec::from_iter(addresses(&sandbox.get(service))).join("+")
}

/// The Service's latest event.
fn reason(sandbox: &mut Sandbox, service: &str) -> String {
    sandbox.events().into_iter().rfind(|event| event.starts_with(&format!("{service} "))).unwrap_or_default()
}

fn put_slice(sandbox: &mut Sandbox, service: &str, port: u16, endpoint: Value) {
    let metadata = json!({"labels": {EndpointSlice::SERVICE_NAME: service}});
    sandbox.put::<EndpointSlice>(
        service,
        json!({"metadata": metadata, "ports": [{"port": port}], "endpoints": [endpoint]}),
    );
}

const BOTH: &str = "10.0.0.1+10.0.0.2";

#[test]
fn a_port_of_the_nodes_goes_to_one_service_and_then_to_the_oldest_that_waits() {
    let mut sandbox = with_nodes();
    for name in ["z", "y", "x"] {
        expose(&mut sandbox, name, json!({"ports": [{"port": 80}, {"port": 443}]}));
        sandbox.advance(1);
    }
    expose(&mut sandbox, "udp", json!({"ports": [{"port": 80, "protocol": "UDP"}]}));
    assert_eq!(assigned(&mut sandbox), format!("udp={BOTH} x= y= z={BOTH}"));
    let why = reason(&mut sandbox, "y");
    assert!(
        why.contains("AllocationFailed: Port 80/TCP of 10.0.0.1 is in use by the Service default/z"),
        "{why}"
    );
    sandbox.advance(REMINDER_PERIOD.as_secs());
    sandbox.settle();
    assert_eq!(reason(&mut sandbox, "y"), why);
    sandbox.delete::<Service>("z");
    assert_eq!(["y", "x"].map(|name| advertised(&mut sandbox, name)), [BOTH, ""]);
}

#[test]
fn of_two_that_advertise_one_port_the_one_that_the_agents_serve_keeps_it() {
    let mut sandbox = with_nodes();
    for name in ["older", "newer"] {
        expose(&mut sandbox, name, port(80));
        sandbox.put::<Service>(
            name,
            json!({"status": {"loadBalancer": {"ingress": [{"ip": "10.0.0.1"}, {"ip": "10.0.0.2"}]}}}),
        );
        sandbox.advance(1);
    }
    assert_eq!(assigned(&mut sandbox), format!("newer= older={BOTH}"));
}

#[test]
fn a_port_that_is_reserved_but_not_yet_visible_is_not_given_again() {
    let service = |name, number| {
        let json = json!({"metadata": {"name": name}, "spec": port(number)});
        serde_json::from_value::<Service>(json).unwrap()
    };
    let mut balancers = LoadBalancers::new(None);
    let given =
        [("a", 80), ("b", 80), ("c", 81)].map(|(name, port)| balancers.reserve_ports(&service(name, port)));
    assert_eq!(given, [true, false, true]);
}

#[test]
fn a_node_port_takes_the_port_for_as_long_as_it_exists() {
    let mut sandbox = with_nodes();
    expose(&mut sandbox, "web", port(30080));
    expose(&mut sandbox, "own", json!({"ports": [{"port": 30081, "nodePort": 30081}]}));
    assert_eq!(assigned(&mut sandbox), format!("own={BOTH} web={BOTH}"));
    expose(&mut sandbox, "other", json!({"type": "NodePort", "ports": [{"port": 80, "nodePort": 30080}]}));
    assert_eq!(advertised(&mut sandbox, "web"), "");
    assert!(reason(&mut sandbox, "web").contains("is a node port of the Service default/other"));
    sandbox.delete::<Service>("other");
    assert_eq!(advertised(&mut sandbox, "web"), BOTH);
}

#[test]
fn a_balancer_takes_no_external_ip_that_is_served_and_a_later_one_is_told_that_it_is_not() {
    let mut sandbox = with_nodes();
    let external = |address| merged(port(80), json!({"type": "ClusterIP", "externalIPs": [address]}));
    expose(&mut sandbox, "early", external("10.0.0.1"));
    expose(&mut sandbox, "web", port(80));
    assert_eq!(advertised(&mut sandbox, "web"), "10.0.0.2");
    expose(&mut sandbox, "late", external("10.0.0.2"));
    assert_eq!(advertised(&mut sandbox, "web"), "10.0.0.2");
    assert_eq!(
        reason(&mut sandbox, "late"),
        "late ExternalIPConflict: Port 80/TCP of 10.0.0.2 is in use by the Service default/web"
    );
    sandbox.delete::<Service>("early");
    assert_eq!(advertised(&mut sandbox, "web"), BOTH);
}

#[test]
fn a_host_port_rules_its_node_out_unless_the_pod_is_a_backend() {
    let mut sandbox = with_nodes();
    expose(&mut sandbox, "web", merged(port(80), json!({"selector": {"app": "web"}})));
    assert_eq!(advertised(&mut sandbox, "web"), BOTH);
    let containers = json!([{"ports": [{"containerPort": 8080, "hostPort": 80}]}]);
    for (change, expected) in [
        (json!({"spec": {"nodeName": "n1", "containers": containers}}), "10.0.0.2"),
        (json!({"metadata": {"labels": {"app": "web"}}}), BOTH),
        (json!({"metadata": {"labels": null}}), "10.0.0.2"),
        (json!({"status": {"phase": "Failed"}}), BOTH),
    ] {
        sandbox.put::<PodView>("holder", change);
        assert_eq!(advertised(&mut sandbox, "web"), expected);
    }
}

#[test]
fn the_ports_of_the_api_server_and_the_agents_are_not_taken() {
    let mut sandbox = with_nodes();
    expose(&mut sandbox, "api", port(6443));
    expose(&mut sandbox, "dns", port(services::DNS_PORT));
    assert_eq!(advertised(&mut sandbox, "dns"), "");
    put_slice(&mut sandbox, "kubernetes", 6443, json!({"addresses": ["10.0.0.1"]}));
    assert_eq!(advertised(&mut sandbox, "api"), "10.0.0.2");
}

#[test]
fn a_local_policy_advertises_the_nodes_that_have_endpoints() {
    let mut sandbox = with_nodes();
    expose(&mut sandbox, "web", merged(port(80), json!({"externalTrafficPolicy": "Local"})));
    for (node, expected) in [("n2", "10.0.0.2"), ("n1", "10.0.0.1"), ("gone", "")] {
        put_slice(&mut sandbox, "web", 8080, json!({"addresses": ["10.1.0.2"], "nodeName": node}));
        assert_eq!(advertised(&mut sandbox, "web"), expected);
    }
    assert!(reason(&mut sandbox, "web").contains("externalTrafficPolicy is Local"));
}

#[test]
fn a_virtual_address_is_neither_a_nodes_nor_an_external_ip() {
    let mut sandbox = with_range();
    sandbox.put::<Node>(
        "n1",
        json!({"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]}}),
    );
    expose(&mut sandbox, "external", json!({"type": "ClusterIP", "externalIPs": ["192.0.2.2"]}));
    expose(&mut sandbox, "web", port(80));
    assert_eq!(advertised(&mut sandbox, "web"), "");
    sandbox.delete::<Service>("external");
    assert_eq!(advertised(&mut sandbox, "web"), "192.0.2.2");
}

#[test]
fn an_address_that_is_reserved_but_not_yet_visible_is_not_given_again() {
    let mut pool = AddressPool::new("192.0.2.0/31".parse().unwrap(), 32);
    let [a, b, c] = ["a", "b", "c"].map(ObjectKey::cluster_wide);
    let given = [&a, &b, &c].map(|key| pool.reserve_any(key, |_| true));
    assert!(given[0] != given[1] && given[2].is_none());
    pool.release(&a);
    assert_eq!(pool.reserve_any(&c, |_| true), given[0]);
}
