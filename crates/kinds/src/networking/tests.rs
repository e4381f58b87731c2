use crate::testing::{assert_invalid_fields, row, stored, warnings, yaml};

const INGRESS: &str =
    "{apiVersion: networking.k8s.io/v1, kind: Ingress, spec: {rules: [{host: '*.a.io'}], tls: [{}]}}";
const CLASS: &str = "{apiVersion: networking.k8s.io/v1, kind: IngressClass, spec: {controller: a.io/b}}";
const POLICY: &str = "{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, spec: {egress: [{}]}}";

#[test]
fn ingresses() {
    assert_eq!(row(&stored(INGRESS)), "one | <none> | *.a.io |  | 80, 443 | 60m");
    let route =
        "spec: {rules: [{http: {paths: [{path: /a/.., pathType: Exact, backend: {service: {name: a}}}]}}]}";
    assert_invalid_fields(
        INGRESS,
        &[
            ("spec: {rules: []}", "spec"),
            ("spec: {rules: [{host: 10.0.0.1}]}", "spec.rules[0].host"),
            (route, "spec.rules[0].http.paths[0].path spec.rules[0].http.paths[0].backend.service.port"),
        ],
        &[],
    );
    let namespaced = "spec: {parameters: {kind: A, name: b, scope: Namespace}}";
    assert_invalid_fields(
        CLASS,
        &[(namespaced, "spec.parameters.namespace")],
        &[("spec: {controller: a.io/c}", "spec.controller")],
    );
}

#[test]
fn network_policies() {
    assert_eq!(stored(POLICY)["spec"]["policyTypes"], yaml("[Ingress, Egress]"));
    assert_invalid_fields(
        POLICY,
        &[
            (
                "spec: {egress: [{ports: [{port: 80, endPort: 79}], to: [{}]}]}",
                "spec.egress[0].ports[0].endPort spec.egress[0].to[0]",
            ),
            (
                "spec: {egress: [{to: [{ipBlock: {cidr: 10.0.0.0/8, except: [10.0.0.0/8]}}]}]}",
                "spec.egress[0].to[0].ipBlock.except[0]",
            ),
        ],
        &[],
    );
}

#[test]
fn each_kind_says_that_it_is_only_stored() {
    for object in [INGRESS, CLASS, POLICY] {
        assert!(warnings(&yaml(object))[0].contains("is stored, but Flyball"), "{object}");
    }
}
