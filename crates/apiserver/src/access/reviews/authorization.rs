//! The access reviews, which put a question to the same authorizer that a request would meet.

use flyball_api::{ApiError, FieldSelector, FieldTerm, ResourceId};
use serde_json::{Value, json};

use super::ReviewCall;
use crate::{
    Attributes, Authorizer, Selection, User,
    access::rules::Rule,
    json::{items, text},
};

pub fn self_subject_access_review(call: &ReviewCall, review: &mut Value) -> Result<Value, ApiError> {
    decide(call, call.user, &review["spec"])
}

pub fn subject_access_review(call: &ReviewCall, review: &mut Value) -> Result<Value, ApiError> {
    let spec = &review["spec"];
    let groups = items(&spec["groups"]).iter().map(|group| text(group).into()).collect();
    let user = User { name: text(&spec["user"]).into(), groups, ..User::default() };
    if user.name.is_empty() && user.groups.is_empty() {
        return Err(call.invalid("spec.user", "expected a user or a group"));
    }
    decide(call, &user, spec)
}

pub fn local_subject_access_review(call: &ReviewCall, review: &mut Value) -> Result<Value, ApiError> {
    if review["spec"]["resourceAttributes"]["namespace"] != call.target.key.namespace.as_str() {
        return Err(call.invalid("spec.resourceAttributes.namespace", "expected the review's own namespace"));
    }
    subject_access_review(call, review)
}

pub fn self_subject_rules_review(call: &ReviewCall, review: &mut Value) -> Result<Value, ApiError> {
    let namespace = text(&review["spec"]["namespace"]);
    if namespace.is_empty() {
        return Err(ApiError::bad_request("a SelfSubjectRulesReview needs spec.namespace"));
    }
    let roles = call.access.policy.rules_of(call.cache, call.user, namespace);
    let (on_paths, on_resources): (Vec<&Rule>, Vec<&Rule>) =
        roles.iter().flat_map(|rules| rules.iter()).partition(|rule| rule.is_about_paths());
    let is_node = crate::access::node::Node::of(call.user).is_some();
    Ok(json!({"resourceRules": on_resources, "nonResourceRules": on_paths, "incomplete": is_node}))
}

fn decide(call: &ReviewCall, user: &User, spec: &Value) -> Result<Value, ApiError> {
    let decision = match (&spec["resourceAttributes"], &spec["nonResourceAttributes"]) {
        (asked @ Value::Object(_), Value::Null) => {
            let field = |name| text(&asked[name]);
            let (plural, part) =
                field("resource").split_once('/').unwrap_or((field("resource"), field("subresource")));
            let resource = ResourceId::new(field("group"), plural);
            let selection = required_fields(&asked["fieldSelector"])
                .map(|fields| Selection { fields, ..Selection::all(resource.clone()) });
            let attributes = Attributes {
                verb: field("verb"),
                resource: &resource,
                subresource: part,
                namespace: field("namespace"),
                name: field("name"),
                selection: selection.as_ref(),
            };
            call.access.authorize(call.cache, user, &attributes)
        }
        (Value::Null, asked @ Value::Object(_)) => {
            call.access.authorize_path(call.cache, user, text(&asked["verb"]), text(&asked["path"]))
        }
        _ => {
            return Err(
                call.invalid("spec.resourceAttributes", "expected either this or nonResourceAttributes")
            );
        }
    };
    Ok(json!({"allowed": decision.is_ok()}))
}

/// The terms that pin a field to one value, which are all that can widen what is allowed.
fn required_fields(selector: &Value) -> Option<FieldSelector> {
    let pinned = items(&selector["requirements"]).iter().filter_map(|requirement| {
        let ([value], "In") = (items(&requirement["values"]), text(&requirement["operator"])) else {
            return None;
        };
        Some(FieldTerm { field: text(&requirement["key"]).into(), equal: true, value: text(value).into() })
    });
    let mut fields: FieldSelector = text(&selector["rawSelector"]).parse().ok()?;
    fields.0.extend(pinned);
    (!fields.0.is_empty()).then_some(fields)
}
