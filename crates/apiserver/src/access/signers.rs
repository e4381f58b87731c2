//! Who may approve and sign a CertificateSigningRequest, and whose credentials its certificate rests on.

use flyball_api::{ApiError, SmolStr};
use flyball_kinds::certificates::{APPROVAL, APPROVED, SigningRequest};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{policy::Policy, rules::Permission};
use crate::json::{has_condition, text};
use crate::registry::SIGNING_REQUESTS;
use crate::{Cache, Lineage, Operation, Review, User, layout, users::MASTERS};

/// The signer whose certificates this server accepts.
pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client";

/// Those who led to a certificate of the [`CLIENT_SIGNER`], so that revoking either of them ends it.
///
/// It is stored beside the request, where no client can change it. Its JSON is part of the data folder's format.
#[derive(Serialize, Deserialize)]
pub struct Sponsors {
    pub requester: Sponsor,
    pub approver: Option<Sponsor>,
}

#[derive(Serialize, Deserialize)]
pub struct Sponsor {
    /// The caller behind any impersonation.
    pub name: SmolStr,
    pub lineage: Lineage,
}

impl Sponsors {
    pub fn of(cache: &Cache, request: &str) -> Option<Self> {
        serde_json::from_slice(&cache.hidden(&layout::sponsors(request))?.value).ok()
    }
}

impl From<&User> for Sponsor {
    fn from(user: &User) -> Self {
        Self { name: user.impersonator.as_ref().unwrap_or(&user.name).clone(), lineage: user.lineage.clone() }
    }
}

pub(super) fn admit(policy: &Policy, review: &mut Review) -> Result<(), ApiError> {
    if !review.is(&SIGNING_REQUESTS) {
        return Ok(());
    }
    match review.subresource {
        APPROVAL => require(policy, review, "approve")?,
        "status" if review.old.is_some_and(|old| old["status"] != review.object["status"]) => {
            require(policy, review, "sign")?;
        }
        _ => {}
    }
    if review.object["spec"]["signerName"] != CLIENT_SIGNER {
        return Ok(());
    }
    if review.operation == Operation::Create && asks_for_masters(review.object) {
        let why = format_args!("use of {CLIENT_SIGNER} signer with {MASTERS} group is not allowed");
        return Err(review.forbid(why));
    }
    record_sponsors(review)
}

/// A role names a signer, or all of a domain's as `example.com/*`.
fn require(policy: &Policy, review: &Review, verb: &str) -> Result<(), ApiError> {
    let signer = text(&review.object["spec"]["signerName"]);
    let domain = signer.split_once('/').map_or(signer, |(domain, _)| domain);
    let allows = |name: &str| {
        let group = review.resource.id.group();
        let permission = Permission::Resource { verb, group, resource: "signers", subresource: "", name };
        policy.allows(review.cache, review.user, "", &permission)
    };
    if allows(signer) || allows(&format!("{domain}/*")) {
        return Ok(());
    }
    Err(review.forbid(format_args!("user not permitted to {verb} requests with signerName {signer:?}")))
}

fn asks_for_masters(request: &Value) -> bool {
    SigningRequest::decode(text(&request["spec"]["request"]))
        .is_ok_and(|request| request.organizations.iter().flatten().any(|group| group == MASTERS))
}

/// The record changes only in a commit that changes its request, whose condition therefore guards both.
fn record_sponsors(review: &mut Review) -> Result<(), ApiError> {
    let key = layout::sponsors(&review.key.name);
    if review.removes {
        review.transaction.writes.push(flyball_store::Write::Delete { key });
        return Ok(());
    }
    let sponsors = match review.old {
        None => Some(Sponsors { requester: review.user.into(), approver: None }),
        Some(old) if has_condition(review.object, APPROVED) && !has_condition(old, APPROVED) => {
            let approver = Some(review.user.into());
            Sponsors::of(review.cache, &review.key.name).map(|sponsors| Sponsors { approver, ..sponsors })
        }
        Some(_) => None,
    };
    if let Some(sponsors) = sponsors {
        let value = serde_json::to_vec(&sponsors).map_err(ApiError::internal)?.into();
        review.transaction.writes.push(flyball_store::Write::Put { key, value });
    }
    Ok(())
}
