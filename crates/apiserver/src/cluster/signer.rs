//! The signer `kubernetes.io/kube-apiserver-client`, which answers approved CertificateSigningRequests.
//!
//! Its certificates are a person's, as from `flyball kubeconfig`. Only the key, the user and the groups come from
//! the request, so none can serve, sign, or state a lineage of its own. Every API server runs the signer, and the
//! first to write a certificate wins.

use std::{sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use flyball_api::{ApiError, FieldSelector, Revision};
use flyball_kinds::certificates::{APPROVED, FAILED, SigningRequest, is_answered};
use rcgen::SubjectPublicKeyInfo;
use serde_json::{Value, json};
use tracing::{info, warn};

use super::issued::{Credential, Issued};
use crate::access::{CLIENT_SIGNER, Sponsor, Sponsors};
use crate::json::{has_condition, items, set_condition, text};
use crate::pki::{self, Pki};
use crate::registry::SIGNING_REQUESTS;
use crate::revocation::{Revocations, Subject};
use crate::users::{self, MASTERS, NODES_GROUP};
use crate::write::{Intent, Write};
use crate::{
    Api, ChangeKind, Detail, Object, Progress, Selection, Target, User, WatchStart, WriteOptions, retry,
};

const CLIENT_AUTH: &str = "client auth";
const USAGES: [&str; 3] = [CLIENT_AUTH, "digital signature", "key encipherment"];

pub struct Signer {
    pub api: Api,
    pub pki: Arc<Pki>,
}

/// A certificate as PEM, and its entry in the list of what was issued.
struct Signed {
    certificate: String,
    record: Issued,
}

impl Signer {
    /// Runs until the server stops.
    pub async fn run(self) {
        retry::until_ok("sign certificates", || self.follow()).await;
    }

    async fn follow(&self) -> Result<(), ApiError> {
        let fields = FieldSelector::equal("spec.signerName", CLIENT_SIGNER);
        let own = vec![Selection { fields, ..Selection::all(SIGNING_REQUESTS) }];
        let start = WatchStart::Snapshot { not_older_than: Revision::ZERO };
        let mut watch = self.api.cache().watch(own, start, Progress::Never).await?;
        while let Some(batch) = watch.next().await.transpose()? {
            // One request whose status cannot be written must not hold up the others.
            let mut outcome = Ok(());
            for change in batch.changes.iter().filter(|change| change.kind != ChangeKind::Deleted) {
                match retry::ignore_stale(self.answer(&change.object).await) {
                    Err(error) if error.reason.http_code() < 500 => {
                        warn!(request = %change.object.key(), %error, "cannot answer a signing request");
                    }
                    answered => outcome = outcome.and(answered),
                }
            }
            outcome?;
        }
        Ok(())
    }

    async fn answer(&self, object: &Object) -> Result<(), ApiError> {
        let (mut request, name) = (object.to_value(Detail::WithoutManagedFields), &object.key().name);
        if is_answered(&request) || !has_condition(&request, APPROVED) {
            return Ok(());
        }
        let (cache, now) = (self.api.cache(), self.api.now());
        match self.sign(&request["spec"], Sponsors::of(cache, name), &Revocations::stored(cache)?) {
            Ok(Signed { certificate, record }) => {
                let (status, subject) =
                    (json!({"certificate": BASE64_STANDARD.encode(certificate)}), record.subject.to_string());
                self.write_status(object, status, record.into_transaction(cache, now)?.writes).await?;
                info!(request = ?name, ?subject, "certificate issued");
                Ok(())
            }
            Err(why) => {
                let failed = json!({"type": FAILED, "status": "True", "reason": "SignerValidationFailure", "message": why});
                set_condition(&mut request, failed, now);
                self.write_status(object, request["status"].take(), Vec::new()).await
            }
        }
    }

    /// The error is for the requester to read.
    fn sign(
        &self,
        spec: &Value,
        sponsors: Option<Sponsors>,
        revocations: &Revocations,
    ) -> Result<Signed, String> {
        check_usages(items(&spec["usages"]))?;
        let request = SigningRequest::decode(text(&spec["request"]))?;
        let (user, groups) = identity(&request)?;
        let Some(Sponsors { requester, approver: Some(approver) }) = sponsors else {
            return Err("the cluster has no record of who asked and who approved".into());
        };
        let subject = Subject::User(user.into());
        if revocations.ends(&requester.lineage) || revocations.ends(&approver.lineage) {
            return Err("the credentials of its requester or its approver have been revoked".into());
        }
        // A ServiceAccount's token has no holder, so each sponsor is also linked by its name.
        let named = |it: &Sponsor| revocations.lineage_for(Subject::User(it.name.clone()), &it.lineage);
        let lineage = revocations
            .lineage_for(subject.clone(), &approver.lineage)
            .and_issuer(&named(&approver))
            .and_issuer(&named(&requester));

        let asked = spec["expirationSeconds"].as_u64().map_or(Duration::MAX, Duration::from_secs);
        let lifetime = asked.min(self.pki.lifetime());
        let key = SubjectPublicKeyInfo::from_der(&request.public_key)
            .map_err(|error| format!("cannot use the public key: {error}"))?;
        let certificate = self
            .pki
            .certify(user, &groups, &key, Some(lifetime), &lineage)
            .map_err(|why| format!("{why:#}"))?;
        let record = Issued {
            subject,
            issuer: Some(Subject::User(approver.name)),
            requester: Some(Subject::User(requester.name)),
            lineage,
            credential: Credential::Certificate { groups, expiry: self.api.now() + lifetime },
        };
        Ok(Signed { certificate: pki::to_pem(&certificate), record })
    }

    /// Commits `record` with it, unless the request has changed since it was read.
    async fn write_status(
        &self,
        request: &Object,
        status: Value,
        record: Vec<flyball_store::Write>,
    ) -> Result<(), ApiError> {
        let patch =
            Intent::merge(json!({"metadata": {"resourceVersion": request.revision()}, "status": status}));
        let target = Target::new(SIGNING_REQUESTS, request.key().clone()).subresource("status");
        let write = Write::new(self.api.writer(), &User::system(), target, patch, WriteOptions::own())?;
        write.with_extra_writes(record).run().await.map(drop)
    }
}

fn check_usages(usages: &[Value]) -> Result<(), String> {
    match usages.iter().map(text).find(|usage| !USAGES.contains(usage)) {
        Some(usage) => Err(format!("invalid usage for client certificate: {usage}")),
        None if usages.iter().any(|usage| usage == CLIENT_AUTH) => Ok(()),
        None => Err(format!("missing required usage for client certificate: {CLIENT_AUTH}")),
    }
}

/// The user and the groups. A daemon's or a node's certificate would renew itself for ever, and an administrator's
/// could take a backup, which no role grants.
fn identity(request: &SigningRequest) -> Result<(&str, Vec<String>), String> {
    let user = match &request.common_names[..] {
        [Some(user)] if !user.is_empty() => user,
        _ => return Err("the subject needs exactly one common name, which is the user's name".into()),
    };
    if users::is_reserved(user) {
        return Err(format!("the name {user:?} is reserved for the cluster's own credentials"));
    }
    let group = |organization: &Option<String>| match organization.as_deref() {
        None | Some("") => Err("each organization of the subject must be the name of a group".into()),
        Some(group @ (MASTERS | NODES_GROUP)) => {
            Err(format!("the group {group:?} is reserved for the cluster's own credentials"))
        }
        Some(group) => Ok(group.to_owned()),
    };
    Ok((user, request.organizations.iter().map(group).collect::<Result<_, _>>()?))
}
