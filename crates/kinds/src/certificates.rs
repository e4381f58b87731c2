//! CertificateSigningRequests. Their spec never changes, and their status only through `approval` and `status`.

mod encoding;
#[cfg(test)]
mod tests;

use flyball_api::{
    Problem, Resource,
    Scope::Cluster,
    names::{self, FormatResult},
};
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

pub use self::encoding::SigningRequest;
use crate::{
    Column, Definition, Document, Edit, Field, Format, Part, Rules, Selectable, cells::NONE, json::items,
};

/// The subresource through which a request is approved or denied.
pub const APPROVAL: &str = "approval";
/// The conditions that mean something to the server. Once set, they stay.
pub const APPROVED: &str = "Approved";
const DENIED: &str = "Denied";
pub const FAILED: &str = "Failed";

const LEGACY_SIGNER: &str = "kubernetes.io/legacy-unknown";
/// A domain, a slash, and room for `NAMESPACE.NAME`.
const MAX_SIGNER_BYTES: usize = 253 + 1 + 63 + 1 + 253;
const MIN_SECONDS: i64 = 600;
const USAGES: [&str; 23] = [
    "any",
    "cert sign",
    "client auth",
    "code signing",
    "content commitment",
    "crl sign",
    "data encipherment",
    "decipher only",
    "digital signature",
    "email protection",
    "encipher only",
    "ipsec end system",
    "ipsec tunnel",
    "ipsec user",
    "key agreement",
    "key encipherment",
    "microsoft sgc",
    "netscape sgc",
    "ocsp signing",
    "s/mime",
    "server auth",
    "signing",
    "timestamping",
];

pub(crate) fn definitions() -> Vec<Definition> {
    let resource = Resource::new(
        "certificates.k8s.io/v1",
        "CertificateSigningRequest",
        "certificatesigningrequests.certificates.k8s.io",
        Cluster,
    );
    let requests = Definition::new(resource, CertificateSigningRequest).short_name("csr");
    vec![requests.with_status().subresource(APPROVAL, &["get", "patch", "update"])]
}

/// Whether a request has been denied, has failed or has its certificate.
pub fn is_answered(request: &Value) -> bool {
    let document = Document::new(request);
    let request = document.root();
    has(request, DENIED) || has(request, FAILED) || !request.at("status.certificate").is_empty()
}

struct CertificateSigningRequest;

impl Rules for CertificateSigningRequest {
    fn name_format(&self) -> Format {
        names::path_segment
    }

    fn writes_status(&self, part: Part) -> bool {
        part != Part::Object
    }

    fn prepare_update(&self, new: &mut Value, old: &Value, part: Part) {
        new.copy_from(old, "spec");
        match part {
            Part::Object => {}
            Part::Status => keep_decision(new, old),
            Part::Other(_) => _ = new.ensure("status").copy_from(&old["status"], "certificate"),
        }
    }

    fn validate_create(&self, request: Field) {
        let spec = request.get("spec");
        if let Err(why) = SigningRequest::decode(spec.get("request").str()) {
            spec.get("request").report(Problem::Invalid, why);
        }
        for usage in spec.get("usages").required().unique_by(Field::str).items() {
            usage.one_of(&USAGES);
        }
        let signer = spec.get("signerName").required().max_bytes(MAX_SIGNER_BYTES).format(signer_name);
        signer.must(signer.str() != LEGACY_SIGNER, "the legacy signer is not allowed in this API version");
        spec.get("expirationSeconds").at_least(MIN_SECONDS);
    }

    fn validate_update(&self, new: Field, old: Field, part: Part) {
        if part != Part::Object {
            validate_conditions(new, old);
        }
    }

    fn validate_status(&self, new: Field, old: Field) {
        validate_conditions(new, old);
        for decision in [APPROVED, DENIED].into_iter().filter(|it| has(new, it) && !has(old, it)) {
            new.at("status.conditions")
                .forbid(format_args!("updates may not add a condition of type {decision:?}"));
        }
        let (certificate, before) = (new.at("status.certificate"), old.at("status.certificate"));
        if certificate.str() == before.str() {
            return;
        }
        if !before.is_empty() {
            certificate.forbid("updates may not modify existing certificate content");
        } else if let Err(why) = encoding::check_certificates(certificate.str()) {
            certificate.report(Problem::Invalid, why);
        }
    }

    fn columns(&self) -> Vec<Column> {
        vec![
            Column::age(),
            Column::text_at("SignerName", "spec.signerName", NONE),
            Column::text_at("Requestor", "spec.username", ""),
            Column::text("RequestedDuration", requested_duration),
            Column::text("Condition", progress),
        ]
    }

    fn selectable_fields(&self) -> Vec<Selectable> {
        vec![Selectable::at("spec.signerName")]
    }
}

/// A signer may not reword an approval or a denial.
fn keep_decision(new: &mut Value, old: &Value) {
    let conditions = items(&old["status"]["conditions"]);
    for decision in conditions.iter().filter(|it| it["type"] == APPROVED || it["type"] == DENIED) {
        for condition in new.each_mut("status.conditions").filter(|it| it["type"] == decision["type"]) {
            condition.clone_from(decision);
        }
    }
}

fn validate_conditions(new: Field, old: Field) {
    let conditions = new.at("status.conditions").unique("type");
    for condition in conditions.items() {
        let type_ = condition.get("type").required();
        let is_final = [APPROVED, DENIED, FAILED].contains(&type_.str());
        let statuses: &[&str] = if is_final { &["True"] } else { &["False", "True", "Unknown"] };
        condition.get("status").required().one_of(statuses);
    }
    if has(new, APPROVED) && has(new, DENIED) {
        conditions.report(Problem::Invalid, "Approved and Denied conditions are mutually exclusive");
    }
    for removed in [APPROVED, DENIED, FAILED].into_iter().filter(|it| has(old, it) && !has(new, it)) {
        conditions.forbid(format_args!("updates may not remove a condition of type {removed:?}"));
    }
}

fn has(request: Field, type_: &str) -> bool {
    request.at("status.conditions").items().any(|condition| condition.get("type").str() == type_)
}

fn signer_name(name: &str) -> FormatResult {
    const EXPECTED: &str = "expected a domain with a dot, a slash and a path, such as 'example.com/signer'";
    let (domain, path) = name.split_once('/').ok_or(EXPECTED)?;
    names::require(domain.contains('.') && !path.contains('/'), EXPECTED)?;
    names::dns_subdomain(domain)?;
    domain.split('.').try_for_each(names::dns_label)?;
    path.split('.').try_for_each(names::dns_subdomain)
}

fn requested_duration(request: Field) -> String {
    let Some(seconds) = request.at("spec.expirationSeconds").as_int() else { return NONE.into() };
    let start = Timestamp::UNIX_EPOCH;
    Column::elapsed(start, start.checked_add(SignedDuration::from_secs(seconds)).unwrap_or(start))
}

/// Such as `Approved,Issued`.
fn progress(request: Field) -> String {
    let decision = [DENIED, APPROVED].into_iter().find(|it| has(request, it)).unwrap_or("Pending");
    let failed = if has(request, FAILED) { ",Failed" } else { "" };
    let issued = if request.at("status.certificate").is_empty() { "" } else { ",Issued" };
    [decision, failed, issued].concat()
}
