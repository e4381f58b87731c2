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
fn without_a_range_the_ready_nodes_lend_their_addresses() {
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
    for node in ["n1", "n3"] {
        sandbox
            .put::<Node>(node, json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}));
        assert_eq!(assigned(&mut sandbox), "ours=10.0.0.3 theirs=", "the last address stays");
    }
}

#[test]
fn an_address_that_is_promised_but_not_yet_visible_is_not_given_again() {
    let mut pool = AddressPool::new("192.0.2.0/31".parse().unwrap(), 32);
    let [a, b, c] = ["a", "b", "c"].map(ObjectKey::cluster_wide);
    let given = [&a, &b, &c].map(|key| pool.promise_any(key, |_| true));
    assert!(given[0] != given[1] && given[2].is_none());
    pool.settle(&a);
    assert_eq!(pool.promise_any(&c, |_| true), given[0]);
}
