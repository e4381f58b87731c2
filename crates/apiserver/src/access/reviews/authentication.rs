//! TokenRequest, TokenReview and SelfSubjectReview.

use std::ops::RangeInclusive;

use flyball_api::{ApiError, ObjectKey, ResourceId, SmolStr};
use flyball_kinds::Edit;
use jiff::SignedDuration;
use serde_json::{Value, json};

use super::ReviewCall;
use crate::{
    Detail, User,
    access::{
        Access,
        node::Node,
        tokens::{Bearer, Binding, Reference},
    },
    json::{items, text, time},
    registry::{NODES, PODS, SECRETS, SERVICE_ACCOUNTS},
    users,
};

const DEFAULT_SECONDS: i64 = 3600;
const SECONDS: RangeInclusive<i64> = 600..=1 << 32;

/// Waits for the key that answering a TokenReview or a TokenRequest takes, if it is not at hand.
pub async fn await_key(access: &Access, kind: &str, spec: &Value) -> Result<(), ApiError> {
    match kind {
        "TokenReview" => access.await_key_of(text(&spec["token"])).await?,
        "TokenRequest" => access.tokens.await_key_for(items(&spec["audiences"]).iter().map(text)).await,
        _ => {}
    }
    Ok(())
}

pub fn self_subject_review(call: &ReviewCall, _: &mut Value) -> Result<Value, ApiError> {
    Ok(json!({"userInfo": user_info(call.user)}))
}

pub fn token_review(call: &ReviewCall, review: &mut Value) -> Result<Value, ApiError> {
    let token = text(&review["spec"]["token"]);
    if token.is_empty() {
        return Err(ApiError::bad_request("a TokenReview needs spec.token"));
    }
    let audiences: Vec<&str> = items(&review["spec"]["audiences"]).iter().map(text).collect();
    Ok(match call.access.verify_token(call.cache, call.now, token, &audiences) {
        Ok(Bearer { user, audiences }) => {
            json!({"authenticated": true, "user": user_info(&user), "audiences": audiences})
        }
        Err(why) => json!({"user": {}, "error": why}),
    })
}

pub fn token_request(call: &ReviewCall, request: &mut Value) -> Result<Value, ApiError> {
    let (key, now) = (&call.target.key, call.now);
    if let Some(node) = Node::of(call.user) {
        node.check_token_request(&call.access.policy, call.cache, call.user, key, &request["spec"])?;
    }
    for (field, own) in [("name", &key.name), ("namespace", &key.namespace)] {
        if !["", own.as_str()].contains(&text(&request["metadata"][field])) {
            return Err(call.invalid(&format!("metadata.{field}"), "expected that of the ServiceAccount"));
        }
    }
    let seconds = request["spec"]["expirationSeconds"].as_i64().unwrap_or(DEFAULT_SECONDS);
    if !SECONDS.contains(&seconds) {
        return Err(
            call.invalid("spec.expirationSeconds", "expected at least 10 minutes, and at most 2^32 seconds")
        );
    }
    let mut audiences: Vec<String> =
        items(&request["spec"]["audiences"]).iter().map(|it| text(it).into()).collect();
    audiences.extend(audiences.is_empty().then(|| call.access.tokens.issuer().url.clone()));
    let binding = bind(call, &request["spec"]["boundObjectRef"])?;

    request
        .ensure("metadata")
        .set("name", key.name.as_str())
        .set("namespace", key.namespace.as_str())
        .set("creationTimestamp", time(now));
    request.ensure("spec").set("expirationSeconds", seconds).set("audiences", audiences.clone());
    let expiry = now.checked_add(SignedDuration::from_secs(seconds)).map_err(ApiError::internal)?;
    let token = match call.dry_run {
        true => String::new(),
        false => call.access.tokens.issue(binding, audiences, now, Some(expiry))?,
    };
    Ok(json!({"token": token, "expirationTimestamp": time(expiry)}))
}

/// To the account, and to the object that `reference` names unless it is null.
fn bind(call: &ReviewCall, reference: &Value) -> Result<Binding, ApiError> {
    let (cache, account) = (call.cache, &call.target.key);
    let find = |resource: &ResourceId, key: &ObjectKey| {
        cache.get(resource, key).ok_or_else(|| ApiError::not_found(resource, &key.name))
    };
    let mut binding = Binding::to(&find(&SERVICE_ACCOUNTS, account)?);
    binding.lineage = Some(call.user.lineage.for_token(requester(call.user)));
    let (kind, name) = (text(&reference["kind"]), text(&reference["name"]));
    let is_core = !text(&reference["apiVersion"]).contains('/');
    let (object, slot) = match kind {
        _ if reference.is_null() => return Ok(binding),
        "Pod" if is_core => (find(&PODS, &account.sibling(name))?, &mut binding.pod),
        "Secret" if is_core => (find(&SECRETS, &account.sibling(name))?, &mut binding.secret),
        "Node" if is_core => (find(&NODES, &ObjectKey::cluster_wide(name))?, &mut binding.node),
        _ => {
            return Err(ApiError::bad_request(format_args!(
                "a token can be bound only to a Pod, Secret or Node of v1, and not to this {kind:?}"
            )));
        }
    };
    if !["", object.uid().as_str()].contains(&text(&reference["uid"])) {
        return Err(ApiError::conflict(&object.served().resource().id, name, "the object has another uid"));
    }
    *slot = Some((&object).into());
    if kind == "Pod" {
        let pod = object.to_value(Detail::WithoutManagedFields);
        if pod["spec"]["serviceAccountName"] != account.name.as_str() {
            return Err(ApiError::bad_request(format_args!(
                "the pod {name:?} runs as another ServiceAccount"
            )));
        }
        binding.node = pod["spec"]["nodeName"].as_str().map(|name| {
            cache
                .get(&NODES, &ObjectKey::cluster_wide(name))
                .as_ref()
                .map_or(Reference::by_name(name), Into::into)
        });
    }
    Ok(binding)
}

/// The caller behind any impersonation. A node asks for tokens on behalf of its pods, and so does not count.
fn requester(user: &User) -> Option<&SmolStr> {
    Some(user.impersonator.as_ref().unwrap_or(&user.name)).filter(|name| !users::is_daemon(name))
}

fn user_info(user: &User) -> Value {
    let mut info = json!({"username": user.name, "groups": user.groups});
    info.set("uid", (!user.uid.is_empty()).then_some(user.uid.as_str()));
    info.set("extra", (!user.extra.is_empty()).then(|| json!(user.extra)));
    info
}
