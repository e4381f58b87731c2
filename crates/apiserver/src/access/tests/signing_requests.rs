//! CertificateSigningRequests, from the request to what its certificate can do.

use std::{sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use futures::StreamExt;
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, SanType};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use x509_parser::prelude::{FromDer, X509Certificate};

use super::*;
use crate::{
    ClientCertificate,
    access::{CLIENT_SIGNER, Sponsors},
    cluster::Signer,
    json::{has_condition, items, text},
    layout,
    pki::{CertificateIdentity, Pki},
    revocation::Subject,
};

const REQUESTS: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

async fn with_signer() -> Cluster {
    let cluster = Cluster::start().await;
    let pki = Arc::new(Pki::open(tempfile::tempdir().unwrap().path()).unwrap());
    tokio::spawn(Signer { api: cluster.server.api().clone(), pki }.run());
    cluster
}

fn subject(user: Option<&str>, group: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, group);
    if let Some(user) = user {
        params.distinguished_name.push(DnType::CommonName, user);
    }
    params
}

fn request(name: &str, params: &CertificateParams) -> Value {
    let pem = params.serialize_request(&crate::new_key().unwrap()).unwrap().pem().unwrap();
    let spec = json!({"request": BASE64_STANDARD.encode(pem), "signerName": CLIENT_SIGNER, "usages": ["client auth"]});
    json!({"metadata": {"name": name}, "spec": spec})
}

async fn decide(caller: &Caller, name: &str, decision: &str) {
    let patch = json!({"status": {"conditions": [{"type": decision, "status": "True"}]}});
    let reply = caller.merge(&format!("{REQUESTS}/{name}/approval"), patch).await;
    assert_eq!(reply.code, 200, "{}", reply.text);
}

/// The certificate, or the message of the failure.
async fn answer(cluster: &Cluster, name: &str) -> Result<CertificateDer<'static>, String> {
    let mut events =
        cluster.admin.watch(&format!("{REQUESTS}?watch=1&fieldSelector=metadata.name={name}")).await;
    loop {
        let request = events.next().await.unwrap()["object"].take();
        if let Some(certificate) = request["status"]["certificate"].as_str() {
            return Ok(CertificateDer::from_pem_slice(&BASE64_STANDARD.decode(certificate).unwrap()).unwrap());
        } else if has_condition(&request, "Failed") {
            return Err(text(&request["status"]["conditions"][1]["message"]).into());
        }
    }
}

fn holder(cluster: &Cluster, certificate: &CertificateDer) -> Caller {
    cluster.presenting(ClientCertificate::of(&CertificateIdentity::of(certificate).unwrap()))
}

#[tokio::test]
async fn a_certificate_is_a_clients_whatever_its_request_asks_for() {
    let cluster = with_signer().await;
    let mut params = subject(Some("ada"), "dev");
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
    params.subject_alt_names = vec![
        SanType::DnsName("kubernetes".try_into().unwrap()),
        SanType::URI("flyball:lineage:e30".try_into().unwrap()),
    ];
    let mut greedy = request("one", &params);
    greedy["spec"]["expirationSeconds"] = i32::MAX.into();
    cluster.admin.create(REQUESTS, greedy).await;
    decide(&cluster.admin, "one", "Approved").await;

    let der = answer(&cluster, "one").await.unwrap();
    let (_, certificate) = X509Certificate::from_der(&der).unwrap();
    let purposes = certificate.extended_key_usage().unwrap().unwrap().value;
    assert!(purposes.client_auth && !purposes.server_auth && !certificate.is_ca());
    assert_eq!(certificate.subject_alternative_name().unwrap().unwrap().value.general_names.len(), 1);
    assert!(certificate.validity().time_to_expiration().unwrap().whole_days() <= 365);
    let identity = holder(&cluster, &der).identity().await;
    assert_eq!(identity, json!({"username": "ada", "groups": ["dev", "system:authenticated"]}));
    assert_eq!(cluster.server.api().cache().hidden_under(&layout::issued("user/ada", "")).len(), 1);
}

#[tokio::test]
async fn no_certificate_is_a_nodes_a_daemons_or_an_administrators() {
    let cluster = with_signer().await;
    let masters = request("one", &subject(Some("ada"), "system:masters"));
    assert_eq!(cluster.admin.post(REQUESTS, masters).await.code, 403);
    for (user, group, complaint) in [
        (Some("system:node:a"), "dev", "reserved"),
        (Some("system:kube-scheduler"), "dev", "reserved"),
        (Some("system:apiserver"), "dev", "reserved"),
        (Some("flyball-admin"), "dev", "reserved"),
        (Some("ada"), "system:nodes", "reserved"),
        (None, "dev", "common name"),
    ] {
        cluster.admin.create(REQUESTS, request("one", &subject(user, group))).await;
        decide(&cluster.admin, "one", "Approved").await;
        assert!(answer(&cluster, "one").await.unwrap_err().contains(complaint), "{user:?} {group}");
        cluster.admin.delete(&format!("{REQUESTS}/one")).await;
    }
}

#[tokio::test]
async fn revoking_the_holder_the_requester_or_the_approver_ends_a_certificate() {
    for revoked in ["holder", "requester", "approver"] {
        let cluster = with_signer().await;
        let [requester, approver] = ["requester", "approver"].map(|it| cluster.user(it, &["system:masters"]));
        requester.create(REQUESTS, request("one", &subject(Some("holder"), "dev"))).await;
        decide(&approver, "one", "Approved").await;
        let holder = holder(&cluster, &answer(&cluster, "one").await.unwrap());
        cluster.revoke(Subject::User("bystander".into())).await;
        assert_eq!(holder.get("/api").await.code, 200);
        cluster.revoke(Subject::User(revoked.into())).await;
        assert_eq!(holder.get("/api").await.code, 401, "{revoked}");
    }
}

#[tokio::test]
async fn a_pending_request_does_not_outlast_the_revocation_of_its_requester() {
    let cluster = with_signer().await;
    let ada = cluster.user("ada", &["system:masters"]);
    ada.create(REQUESTS, request("one", &subject(Some("ada"), "dev"))).await;
    cluster.revoke(Subject::User("ada".into())).await;
    decide(&cluster.admin, "one", "Approved").await;
    assert!(answer(&cluster, "one").await.unwrap_err().contains("revoked"));
}

#[tokio::test(start_paused = true)]
async fn answered_requests_go_after_an_hour_and_others_after_a_day() {
    let cluster = with_signer().await;
    for name in ["denied", "issued", "pending"] {
        cluster.admin.create(REQUESTS, request(name, &subject(Some("ada"), "dev"))).await;
    }
    decide(&cluster.admin, "denied", "Denied").await;
    decide(&cluster.admin, "issued", "Approved").await;
    answer(&cluster, "issued").await.unwrap();
    for (minutes, left) in [(50, &["denied", "issued", "pending"][..]), (11, &["pending"]), (23 * 60, &[])] {
        cluster.advance(minutes * 60);
        // The clock is paused, so this ends as soon as the next scan has.
        tokio::time::sleep(Duration::from_mins(11)).await;
        let list = cluster.admin.get(REQUESTS).await.json;
        let names: Vec<_> = items(&list["items"]).iter().map(|it| text(&it["metadata"]["name"])).collect();
        assert_eq!(names, left);
        assert_eq!(Sponsors::of(cluster.server.api().cache(), "pending").is_some(), !left.is_empty());
    }
}
