use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{CertificateParams, KeyPair};

use super::*;
use crate::testing::{assert_invalid_fields, invalid_fields, row, stored, update};

const APPROVE: &str = "status: {conditions: [{type: Approved, status: 'True', reason: Known}]}";

fn encoded(tag: &str, der: &[u8]) -> String {
    BASE64_STANDARD.encode(pem::encode(&pem::Pem::new(tag, der)))
}

fn request_der() -> Vec<u8> {
    CertificateParams::default().serialize_request(&KeyPair::generate().unwrap()).unwrap().der().to_vec()
}

fn certificate() -> String {
    let certificate = CertificateParams::default().self_signed(&KeyPair::generate().unwrap()).unwrap();
    format!("status: {{certificate: '{}'}}", encoded("CERTIFICATE", certificate.der()))
}

fn request() -> String {
    format!(
        "{{apiVersion: certificates.k8s.io/v1, kind: CertificateSigningRequest, spec: {{request: '{}',
          signerName: example.com/a, usages: [client auth], username: ada, expirationSeconds: 86400}}}}",
        encoded("CERTIFICATE REQUEST", &request_der())
    )
}

#[test]
fn a_request_needs_a_true_signature_a_signer_and_usages() {
    let with = |tag, der: &[u8]| format!("spec: {{request: '{}'}}", encoded(tag, der));
    let mut forged = request_der();
    *forged.last_mut().unwrap() ^= 1;
    assert_invalid_fields(
        &request(),
        &[
            ("metadata: {name: 'Any:Name'}", ""),
            (&with("CERTIFICATE REQUEST", &forged), "spec.request"),
            (&with("CERTIFICATE REQUEST", b"text"), "spec.request"),
            (&with("CERTIFICATE", &request_der()), "spec.request"),
            (
                "spec: {request: null, usages: null, signerName: null}",
                "spec.request spec.usages spec.signerName",
            ),
            ("spec: {usages: [any, any, flying]}", "spec.usages[1] spec.usages[2]"),
            ("spec: {signerName: example/a}", "spec.signerName"),
            ("spec: {signerName: example.com/a/b}", "spec.signerName"),
            ("spec: {signerName: kubernetes.io/legacy-unknown}", "spec.signerName"),
            ("spec: {expirationSeconds: 599}", "spec.expirationSeconds"),
        ],
        &[],
    );
}

#[test]
fn each_part_changes_only_what_is_its_own() {
    let pending = stored(&request());
    let approved = update(&pending, APPROVE, Part::Other(APPROVAL)).unwrap();
    for (patch, part) in [
        ("spec: {username: bob, signerName: example.com/b}", Part::Object),
        ("spec: {username: bob}", Part::Other(APPROVAL)),
        (&certificate(), Part::Object),
        (&certificate(), Part::Other(APPROVAL)),
        (&APPROVE.replace("Known", "Reworded"), Part::Status),
    ] {
        assert_eq!(update(&approved, patch, part).unwrap(), approved, "{patch}");
    }
}

#[test]
fn a_decision_and_a_certificate_are_final() {
    let (pending, approval) = (stored(&request()), Part::Other(APPROVAL));
    let approved = update(&pending, APPROVE, approval).unwrap();
    let issued = update(&approved, &certificate(), Part::Status).unwrap();
    let both = "status: {conditions: [{type: Approved, status: 'True'}, {type: Denied, status: 'True'}]}";
    for (old, patch, part, fields) in [
        (&pending, APPROVE, Part::Status, "status.conditions"),
        (&pending, &APPROVE.replace("True", "False"), approval, "status.conditions[0].status"),
        (&pending, "status: {conditions: [{type: Seen, status: Unknown}]}", Part::Status, ""),
        (&approved, both, approval, "status.conditions"),
        (&approved, "status: {conditions: null}", approval, "status.conditions"),
        (&approved, "status: {certificate: dGV4dA==}", Part::Status, "status.certificate"),
        (&issued, &certificate(), Part::Status, "status.certificate"),
        (&issued, "status: {certificate: null}", Part::Status, "status.certificate"),
    ] {
        assert_eq!(invalid_fields(update(old, patch, part)), fields, "{patch}");
    }
    assert_eq!(row(&pending), "one | 60m | example.com/a | ada | 24h | Pending");
    assert_eq!(row(&issued), "one | 60m | example.com/a | ada | 24h | Approved,Issued");
}
