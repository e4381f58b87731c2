use serde_json::json;

use crate::Part;
use crate::testing::{
    assert_invalid_fields, create, invalid_fields, patched, row, stored, update, warnings, yaml,
};

#[test]
fn a_namespace_keeps_its_finalizers_until_finalize() {
    let namespace = stored("{apiVersion: v1, kind: Namespace}");
    assert_eq!(namespace["metadata"]["labels"], yaml("kubernetes.io/metadata.name: one"));
    assert_eq!(row(&namespace), "one | Active | 60m");
    let emptied = |part| update(&namespace, "spec: {finalizers: []}", part).unwrap()["spec"].clone();
    assert_eq!(emptied(Part::Object), yaml("finalizers: [kubernetes]"));
    assert_eq!(emptied(Part::Other("finalize")), json!({}));
    assert_eq!(
        invalid_fields(update(&namespace, "status: {phase: Terminating}", Part::Status)),
        "status.phase"
    );
}

#[test]
fn nodes() {
    let node = "{apiVersion: v1, kind: Node, metadata: {labels: {node-role.kubernetes.io/edge: ''}},
        spec: {podCIDR: 10.1.0.0/24, unschedulable: true},
        status: {capacity: {cpu: '2'}, conditions: [{type: Ready, status: 'True'}], addresses: [{type: InternalIP, address: 10.0.0.1}]}}";
    assert_eq!(stored(node)["status"]["allocatable"], yaml("cpu: '2'"));
    assert!(
        row(&stored(node)).starts_with("one | Ready,SchedulingDisabled | edge | 60m |  | 10.0.0.1 | <none>")
    );
    assert_invalid_fields(
        node,
        &[
            ("spec: {taints: [{key: a, effect: Soon}]}", "spec.taints[0].effect"),
            ("spec: {podCIDRs: [10.1.0.0/24, 10.2.0.0/24]}", "spec.podCIDRs"),
        ],
        &[
            ("spec: {podCIDR: 10.2.0.0/24}", "spec.podCIDRs"),
            ("status: {capacity: {pods: 1500m}}", "status.capacity[pods]"),
        ],
    );
}

#[test]
fn config_maps_and_secrets() {
    let large = format!("data: {{b: {}}}", "x".repeat(1 << 20));
    assert_invalid_fields(
        "{apiVersion: v1, kind: ConfigMap, immutable: true, data: {a: b}}",
        &[("data: {a/b: c}", "data"), ("binaryData: {a: YQ==}", "data"), (&large, "data")],
        &[("data: {a: c}", "data"), ("immutable: false", "immutable"), ("metadata: {labels: {a: b}}", "")],
    );
    let secret = "{apiVersion: v1, kind: Secret, stringData: {a: a}}";
    assert_eq!(stored(secret)["data"], yaml("a: YQ=="));
    assert_invalid_fields(
        secret,
        &[("type: kubernetes.io/tls", "data[tls.crt] data[tls.key]")],
        &[("type: other", "type")],
    );
}

#[test]
fn no_error_shows_a_secret() {
    let secret =
        "{apiVersion: v1, kind: Secret, type: kubernetes.io/dockercfg, data: {.dockercfg: aHVudGVyMg==}}";
    assert_eq!(
        create(&yaml(secret)).unwrap_err().to_string(),
        "data[.dockercfg]: Invalid value: must hold a JSON object"
    );
}

const SERVICE: &str = "{apiVersion: v1, kind: Service, spec: {type: LoadBalancer, clusterIP: 10.96.0.9,
    clusterIPs: [10.96.0.9], selector: {a: b}, ports: [{port: 80, nodePort: 30080}]}}";

#[test]
fn services() {
    assert_eq!(
        row(&stored(SERVICE)),
        "one | LoadBalancer | 10.96.0.9 | <pending> | 80:30080/TCP | 60m | a=b"
    );
    assert_invalid_fields(
        SERVICE,
        &[
            ("spec: {ports: [{port: 80, targetPort: '80'}]}", "spec.ports[0].targetPort"),
            ("spec: {ports: [{name: a, port: 80}, {port: 80}]}", "spec.ports[1] spec.ports[1].name"),
            ("spec: {type: ClusterIP}", "spec.ports[0].nodePort"),
            ("spec: {clusterIP: None, clusterIPs: [None]}", "spec.clusterIPs"),
            ("spec: {loadBalancerSourceRanges: [all]}", "spec.loadBalancerSourceRanges[0]"),
        ],
        &[
            ("spec: {clusterIP: 10.96.0.8, clusterIPs: [10.96.0.8]}", "spec.clusterIPs[0]"),
            (
                "status: {loadBalancer: {ingress: [{hostname: 10.0.0.1}]}}",
                "status.loadBalancer.ingress[0].hostname",
            ),
        ],
    );
}

#[test]
fn a_services_condition_needs_no_time() {
    let service =
        update(&stored(SERVICE), "status: {conditions: [{type: Up, status: 'True'}]}", Part::Status);
    assert_eq!(service.unwrap()["status"]["conditions"][0]["type"], "Up");
}

#[test]
fn a_service_drops_the_fields_that_its_new_type_cannot_have() {
    let balanced =
        update(&stored(SERVICE), "status: {loadBalancer: {ingress: [{ip: 10.0.0.1}]}}", Part::Status)
            .unwrap();
    let alias = update(&balanced, "spec: {type: ExternalName, externalName: a.io}", Part::Object).unwrap();
    let spec = "{type: ExternalName, externalName: a.io, selector: {a: b}, sessionAffinity: None,
        ports: [{port: 80, protocol: TCP, targetPort: 80}]}";
    assert_eq!((&alias["spec"], &alias["status"]), (&yaml(spec), &yaml("loadBalancer: {}")));
    assert!(warnings(&patched(&alias, "spec: {externalIPs: [10.0.0.1]}"))[0].contains("ignored"));
    assert!(warnings(&patched(&alias, "spec: {trafficDistribution: PreferClose}"))[0].contains("ignored"));
}

#[test]
fn endpoints_may_be_pods_on_loopback_but_not_the_host() {
    for (ip, is_admitted) in [
        ("10.0.0.1", true),
        ("127.1.0.1", true),
        ("127.0.0.1", false),
        ("127.0.9.9", false),
        ("::ffff:127.0.0.1", false),
        ("::1", false),
        ("0.0.0.0", false),
        ("169.254.0.9", false),
    ] {
        let endpoints =
            json!({"apiVersion": "v1", "kind": "Endpoints", "subsets": [{"addresses": [{"ip": ip}]}]});
        let slice = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "endpoints": [{"addresses": [ip]}]});
        assert_eq!([create(&endpoints).is_ok(), create(&slice).is_ok()], [is_admitted; 2], "{ip}");
    }
    let many = "{apiVersion: v1, kind: Endpoints, subsets: [{addresses: [{ip: 10.0.0.1}, {ip: 'fd00::1'}], ports: [{name: a, port: 1}, {name: b, port: 2}]}]}";
    assert_eq!(row(&stored(many)), "one | 10.0.0.1:1,[fd00::1]:1,10.0.0.1:2 + 1 more... | 60m");
}

#[test]
fn limit_ranges() {
    let range = "{apiVersion: v1, kind: LimitRange, spec: {limits: [{type: Container, max: {cpu: '2'}, min: {memory: 1Mi}}]}}";
    assert_eq!(stored(range)["spec"]["limits"][0]["defaultRequest"], yaml("{cpu: '2', memory: 1Mi}"));
    let inverted = "spec: {limits: [{type: Pod, min: {cpu: '2'}, max: {cpu: '1'}}]}";
    assert_invalid_fields(
        range,
        &[(inverted, "spec.limits[0].min[cpu]"), ("spec: {limits: [{type: Box}]}", "spec.limits[0].type")],
        &[],
    );
}

#[test]
fn resource_quotas() {
    let quota = "{apiVersion: v1, kind: ResourceQuota, spec: {hard: {pods: '2', limits.cpu: '1'}}}";
    assert_invalid_fields(
        quota,
        &[
            ("spec: {hard: {cats: '1'}}", "spec.hard"),
            ("spec: {scopes: [BestEffort]}", "spec.scopes[0]"),
            ("spec: {scopes: [Terminating, NotTerminating]}", "spec.scopes[1]"),
        ],
        &[
            ("spec: {scopes: [Terminating]}", "spec.scopes"),
            ("status: {used: {pods: '-1'}}", "status.used[pods]"),
        ],
    );
    let counted = patched(&stored(quota), "status: {hard: {pods: '2', limits.cpu: '1'}, used: {pods: '1'}}");
    assert_eq!(row(&counted), "one | pods: 1/2 | limits.cpu: 0/1 | 60m");
}

#[test]
fn suspicious_fields_get_warnings() {
    for (kind, fields, warning) in [
        ("Node", "spec: {externalID: a}", "spec.externalID: this field is deprecated"),
        ("Node", "spec: {podCIDR: 10.0.0.1/8}", r#"use "10.0.0.0/8""#),
        (
            "ServiceAccount",
            "metadata: {annotations: {kubernetes.io/enforce-mountable-secrets: 'true'}}",
            "use separate namespaces",
        ),
        ("Endpoints", "subsets: [{addresses: [{ip: 10.0.0.01}]}]", r#"use "10.0.0.1""#),
        (
            "ResourceQuota",
            "spec: {hard: {requests.cpu: '2', limits.cpu: '1'}}",
            "should be less than limits.cpu",
        ),
        (
            "PersistentVolumeClaim",
            "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1500m}}}",
            "fractional",
        ),
    ] {
        let found = warnings(&yaml(&format!("{{apiVersion: v1, kind: {kind}, {fields}}}"))).concat();
        assert!(found.contains(warning), "{found}");
    }
    let slice = yaml("{apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, addressType: FQDN}");
    assert!(warnings(&slice)[0].contains("no traffic"));
}
