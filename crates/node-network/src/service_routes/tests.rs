use expect_test::expect;
use flyball_api::Kind;
use itertools::Itertools;
use serde_json::{Value, json};

use super::*;

pub const NODE: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// default/web on 10.96.0.7:80, with `spec` over that.
pub fn service(spec: Value) -> Service {
    let mut service = json!({
        "metadata": {"namespace": "default", "name": "web"},
        "spec": {"clusterIP": "10.96.0.7", "ports": [{"port": 80}]},
    });
    spec.as_object().unwrap().iter().for_each(|(field, value)| service["spec"][field] = value.clone());
    Service::decode(&service.to_string()).unwrap()
}

pub fn balanced(mut spec: Value, address: &str) -> Service {
    spec["type"] = json!("LoadBalancer");
    spec["ports"] = json!([{"port": 80, "nodePort": 30080}]);
    let status = serde_json::from_value(json!({"loadBalancer": {"ingress": [{"ip": address}]}})).unwrap();
    Service { status, ..service(spec) }
}

/// Each endpoint is an address and a node.
pub fn slice(endpoints: &[(&str, &str)]) -> EndpointSlice {
    let endpoints = endpoints.iter().map(|(address, node)| json!({"addresses": [address], "nodeName": node}));
    let ports = json!([{"port": 8080}, {"port": 8080, "protocol": "UDP"}]);
    EndpointSlice::decode(&json!({"ports": ports, "endpoints": endpoints.collect_vec()}).to_string()).unwrap()
}

/// As node a sees them.
fn shown(service: &Service, slice: &EndpointSlice) -> String {
    let line = |Route { frontend, exposure, destination, local_destination, sources, .. }| {
        let local = local_destination.map(|it| format!(", from outside {it:?}")).unwrap_or_default();
        let sources = sources.map(|it| format!(", only for {it:?}")).unwrap_or_default();
        format!(
            "{exposure:?} {:?} {}: {destination:?}{local}{sources}\n",
            frontend.protocol, frontend.address
        )
    };
    routes(service, &[slice], "a", NODE).routes.into_iter().map(line).collect()
}

#[test]
fn every_frontend_leads_to_the_endpoints_and_only_the_balancer_filters_sources() {
    let ranges = [" 203.0.113.9/24 ", "203.0.113.0/25", "fd00::/8", "1.2.3.4/32 } flush ruleset"];
    let spec = json!({"externalIPs": ["192.0.2.9", "fd00::9"], "loadBalancerSourceRanges": ranges});
    expect![[r#"
        ClusterIp Tcp 10.96.0.7:80: Backends([10.1.0.2:8080, 10.2.0.2:8080])
        NodePort Tcp 192.0.2.1:30080: Backends([10.1.0.2:8080, 10.2.0.2:8080])
        LoadBalancer Tcp 192.0.2.200:80: Backends([10.1.0.2:8080, 10.2.0.2:8080]), only for [203.0.113.0/24]
        ExternalIp Tcp 192.0.2.9:80: Backends([10.1.0.2:8080, 10.2.0.2:8080])
    "#]]
    .assert_eq(&shown(&balanced(spec, "192.0.2.200"), &slice(&[("10.2.0.2", "b"), ("10.1.0.2", "a")])));
}

#[test]
fn local_policies_drop_what_other_nodes_could_serve_and_refuse_what_none_can() {
    let spec = json!({"internalTrafficPolicy": "Local", "externalTrafficPolicy": "Local"});
    let service = balanced(spec, "127.0.0.1");
    let slices = [slice(&[("10.1.0.2", "a"), ("10.2.0.2", "b")]), slice(&[("10.2.0.2", "b")]), slice(&[])];
    expect![[r#"
        ClusterIp Tcp 10.96.0.7:80: Backends([10.1.0.2:8080])
        NodePort Tcp 192.0.2.1:30080: Backends([10.1.0.2:8080, 10.2.0.2:8080]), from outside Backends([10.1.0.2:8080])

        ClusterIp Tcp 10.96.0.7:80: Drop
        NodePort Tcp 192.0.2.1:30080: Backends([10.2.0.2:8080]), from outside Drop

        ClusterIp Tcp 10.96.0.7:80: Refuse
        NodePort Tcp 192.0.2.1:30080: Refuse, from outside Refuse
    "#]].assert_eq(&slices.map(|slice| shown(&service, &slice)).join("\n"));
}

#[test]
fn a_terminating_endpoint_serves_its_node_while_that_has_no_other() {
    let mut slice = slice(&[("10.1.0.2", "a"), ("10.2.0.2", "b")]);
    slice.endpoints[0].conditions =
        serde_json::from_value(json!({"ready": false, "serving": true, "terminating": true})).unwrap();
    expect![[r#"
        ClusterIp Tcp 10.96.0.7:80: Backends([10.2.0.2:8080])
        NodePort Tcp 192.0.2.1:30080: Backends([10.2.0.2:8080]), from outside Backends([10.1.0.2:8080])
    "#]]
    .assert_eq(&shown(&balanced(json!({"externalTrafficPolicy": "Local"}), ""), &slice));
}

#[test]
fn the_apis_address_also_serves_dns_and_falls_back_on_the_relay() {
    let mut api = service(json!({}));
    api.metadata.name = "kubernetes".into();
    expect![[r#"
        ClusterIp Tcp 10.96.0.7:80: Backends([192.0.2.1:294])
        ClusterIp Udp 10.96.0.7:53: Backends([192.0.2.1:293])
        ClusterIp Tcp 10.96.0.7:53: Backends([192.0.2.1:293])

        ClusterIp Tcp 10.96.0.7:80: Backends([192.0.2.5:8080])
        ClusterIp Udp 10.96.0.7:53: Backends([192.0.2.1:293])
        ClusterIp Tcp 10.96.0.7:53: Backends([192.0.2.1:293])
    "#]]
    .assert_eq(&[slice(&[]), slice(&[("192.0.2.5", "")])].map(|slice| shown(&api, &slice)).join("\n"));
}
