use expect_test::expect;
use flyball_api::kinds::Phase;
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::testing::{merged, report, template};

fn serving(spec: Value) -> Sandbox {
    let mut sandbox = Sandbox::new(ServiceEndpoints::default());
    sandbox.put::<Service>(
        "web",
        json!({"spec": merged(json!({"selector": {"app": "web"}, "ports": [{"port": 80}]}), spec)}),
    );
    sandbox
}

/// A ready pod, named `p` and its number.
fn add_pod(sandbox: &mut Sandbox, number: u16, spec: Value) {
    let (name, [high, low]) = (format!("p{number}"), number.to_be_bytes());
    sandbox.put::<PodView>(
        &name,
        merged(template("v1"), json!({"spec": spec, "status": {"podIP": format!("10.0.{high}.{low}")}})),
    );
    report(sandbox, &name, Phase::Running, true);
}

/// Every endpoint of the slices, then every address of the Endpoints. `!` is unready, `~` terminating.
fn published(sandbox: &mut Sandbox) -> String {
    sandbox.converge();
    let ports = |ports: &[flyball_api::kinds::EndpointPort]| {
        ports.iter().map(|port| format!(":{}", port.port.unwrap())).collect::<String>()
    };
    let mut words = Vec::new();
    for slice in sandbox.list::<EndpointSlice>() {
        for endpoint in &slice.endpoints {
            let unready = if endpoint.conditions.ready == Some(false) { "!" } else { "" };
            let terminating = if endpoint.conditions.terminating == Some(true) { "~" } else { "" };
            words.push(format!("{unready}{terminating}{}{}", endpoint.addresses[0], ports(&slice.ports)));
        }
    }
    words.push("|".into());
    for subset in sandbox.find::<Endpoints>("web").into_iter().flat_map(|listing| listing.subsets) {
        for (mark, addresses) in [("", &subset.addresses), ("!", &subset.not_ready_addresses)] {
            words.extend(
                addresses.iter().map(|address| format!("{mark}{}{}", address.ip, ports(&subset.ports))),
            );
        }
    }
    words.join(" ")
}

#[test]
fn a_pod_is_followed_through_its_life() {
    let mut sandbox = serving(json!({}));
    sandbox.put::<PodView>("addressless", template("v1"));
    assert_eq!((published(&mut sandbox).as_str(), sandbox.list::<EndpointSlice>().len()), ("|", 1));
    add_pod(&mut sandbox, 1, json!({}));
    assert_eq!(published(&mut sandbox), "10.0.0.1:80 | 10.0.0.1:80");
    report(&mut sandbox, "p1", Phase::Running, false);
    assert_eq!(published(&mut sandbox), "!10.0.0.1:80 | !10.0.0.1:80");
    sandbox.delete::<PodView>("p1");
    assert_eq!(published(&mut sandbox), "!~10.0.0.1:80 |");
    report(&mut sandbox, "p1", Phase::Failed, false);
    assert_eq!((published(&mut sandbox).as_str(), sandbox.list::<EndpointSlice>().len()), ("|", 1));
    sandbox.delete::<Service>("web");
    expect!["delete Endpoints web: Unneeded"].assert_eq(&sandbox.settle());
}

#[test]
fn when_readiness_flaps_the_last_state_wins() {
    let mut sandbox = serving(json!({}));
    add_pod(&mut sandbox, 1, json!({}));
    for ready in [false, true, false, true] {
        sandbox.step();
        report(&mut sandbox, "p1", Phase::Running, ready);
    }
    sandbox.settle();
    assert_eq!(sandbox.get::<Endpoints>("web").subsets[0].addresses.len(), 1);
}

#[test]
fn a_named_port_is_resolved_for_each_pod() {
    let mut sandbox = serving(json!({"ports": [{"port": 80, "targetPort": "http"}]}));
    for (number, name, port) in [(1, "http", 8080), (2, "http", 9090), (3, "admin", 7000)] {
        add_pod(
            &mut sandbox,
            number,
            json!({"containers": [{"ports": [{"name": name, "containerPort": port}]}]}),
        );
    }
    assert_eq!(published(&mut sandbox), "10.0.0.3 10.0.0.1:8080 10.0.0.2:9090 | 10.0.0.1:8080 10.0.0.2:9090");
}

#[test]
fn a_headless_service_names_its_own_subdomain_and_may_publish_unready_pods() {
    let mut sandbox = serving(json!({"clusterIP": "None", "ports": null, "publishNotReadyAddresses": true}));
    sandbox.put::<Node>("n1", json!({"metadata": {"labels": {ZONE_LABEL: "east"}}}));
    add_pod(&mut sandbox, 1, json!({"hostname": "first", "subdomain": "web"}));
    add_pod(&mut sandbox, 2, json!({"hostname": "second", "subdomain": "other"}));
    report(&mut sandbox, "p2", Phase::Running, false);
    assert_eq!(published(&mut sandbox), "10.0.0.1 10.0.0.2 | 10.0.0.1 10.0.0.2");
    let slice = sandbox.list::<EndpointSlice>().remove(0);
    assert_eq!(
        Vec::from_iter(slice.endpoints.iter().map(|endpoint| endpoint.hostname.as_deref())),
        [Some("first"), None]
    );
    assert_eq!(
        (slice.endpoints[0].zone.as_deref(), slice.metadata.label(HEADLESS)),
        (Some("east"), Some(""))
    );
}

#[test]
fn in_a_large_service_one_change_rewrites_one_slice() {
    let mut sandbox = serving(json!({}));
    (0..1050).for_each(|number| add_pod(&mut sandbox, number, json!({})));
    sandbox.converge();
    assert_eq!(sandbox.list::<EndpointSlice>().len(), 11);
    let listing = sandbox.get::<Endpoints>("web");
    assert_eq!((listing.subsets[0].addresses.len(), listing.metadata.annotations.len()), (1000, 1));

    sandbox.remove::<PodView>("p7");
    add_pod(&mut sandbox, 2000, json!({}));
    assert_eq!(sandbox.settle().matches("EndpointSlice").count(), 1);
}

#[test]
fn without_a_selector_written_endpoints_are_kept_and_mirrored() {
    let mut sandbox = serving(json!({"selector": null}));
    add_pod(&mut sandbox, 1, json!({}));
    sandbox.put::<Endpoints>(
        "web",
        json!({"subsets": [{"addresses": [{"ip": "192.0.2.1"}], "ports": [{"port": 5432}]}]}),
    );
    assert_eq!(published(&mut sandbox), "192.0.2.1:5432 | 192.0.2.1:5432");
    sandbox.delete::<Endpoints>("web");
    assert_eq!((published(&mut sandbox).as_str(), sandbox.list::<EndpointSlice>().len()), ("|", 0));
}

#[test]
fn written_endpoints_may_precede_their_service_but_do_not_outlast_it() {
    let mut sandbox = serving(json!({"selector": null}));
    for name in ["web", "early"] {
        sandbox.put::<Endpoints>(name, json!({}));
    }
    sandbox.delete::<Service>("web");
    expect!["delete Endpoints web: Unneeded"].assert_eq(&sandbox.settle());
    sandbox.put::<Endpoints>("web", json!({}));
    assert_eq!(sandbox.settle(), "idle");
}

#[test]
fn a_service_that_a_finalizer_holds_is_kept_true_but_gets_no_new_slice() {
    let mut sandbox = serving(json!({}));
    sandbox.put::<Service>("web", json!({"metadata": {"finalizers": ["example.com/hold"]}}));
    add_pod(&mut sandbox, 1, json!({}));
    sandbox.settle();
    sandbox.delete::<Service>("web");
    report(&mut sandbox, "p1", Phase::Running, false);
    assert_eq!(published(&mut sandbox), "!10.0.0.1:80 | !10.0.0.1:80");
    let slice = sandbox.list::<EndpointSlice>().remove(0);
    sandbox.delete::<EndpointSlice>(&slice.metadata.name);
    assert_eq!(sandbox.settle(), "idle");
}
