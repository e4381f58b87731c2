//! The `authorizer` of expressions: methods that put a question together, and one that asks it.

use std::{any::Any, rc::Rc, sync::Arc};

use flyball_api::{ObjectKey, SmolStr, names};
use flyball_cel::{Budget, EvalError, EvalResult, Library, Signatures, Type, Val};
use serde_json::Value;

use crate::json::text;

pub const LIBRARY: Library = Library { declare, call };

pub const AUTHORIZER: &str = "kubernetes.authorization.Authorizer";
pub const RESOURCE_CHECK: &str = "kubernetes.authorization.ResourceCheck";
const GROUP_CHECK: &str = "kubernetes.authorization.GroupCheck";
const PATH_CHECK: &str = "kubernetes.authorization.PathCheck";
const DECISION: &str = "kubernetes.authorization.Decision";

/// Kubernetes' price, which leaves room for two checks in an expression.
const CHECK_COST: usize = 350_000;

/// Answers whether something is allowed.
pub type AccessCheck = Arc<dyn Fn(&AccessQuestion) -> bool + Send + Sync>;

pub struct AccessQuestion<'a> {
    /// Whom it is about, if not the user of the request.
    pub service_account: Option<&'a ObjectKey>,
    pub verb: &'a str,
    pub target: &'a AccessTarget,
}

#[derive(Clone)]
pub enum AccessTarget {
    Path(SmolStr),
    Resource(ResourceAccess),
}

#[derive(Clone, Default)]
pub struct ResourceAccess {
    pub group: SmolStr,
    pub resource: SmolStr,
    pub subresource: SmolStr,
    pub namespace: SmolStr,
    pub name: SmolStr,
    pub field_selector: SmolStr,
}

/// The content of every opaque value here but a decision.
#[derive(Clone)]
struct Draft {
    access: AccessCheck,
    service_account: Option<ObjectKey>,
    target: AccessTarget,
}

impl Draft {
    fn about(&self, type_name: &'static str, target: AccessTarget) -> Val<'static> {
        Val::Opaque(type_name, Rc::new(Self { target, ..self.clone() }))
    }
}

/// The values of `authorizer` and of `authorizer.requestResource`.
pub fn values(access: &AccessCheck, request: &Value) -> [Val<'static>; 2] {
    let requested = ResourceAccess {
        group: text(&request["requestResource"]["group"]).into(),
        resource: text(&request["requestResource"]["resource"]).into(),
        subresource: text(&request["subResource"]).into(),
        namespace: text(&request["namespace"]).into(),
        name: text(&request["name"]).into(),
        field_selector: SmolStr::default(),
    };
    let target = AccessTarget::Resource(requested);
    let draft: Rc<dyn Any> = Rc::new(Draft { access: access.clone(), service_account: None, target });
    [Val::Opaque(AUTHORIZER, draft.clone()), Val::Opaque(RESOURCE_CHECK, draft)]
}

fn declare(all: &mut Signatures) {
    use Type::{Bool, Opaque, String};
    all.method(&["serviceAccount"], &[Opaque(AUTHORIZER), String, String], Opaque(AUTHORIZER));
    all.method(&["path"], &[Opaque(AUTHORIZER), String], Opaque(PATH_CHECK));
    all.method(&["group"], &[Opaque(AUTHORIZER), String], Opaque(GROUP_CHECK));
    all.method(&["resource"], &[Opaque(GROUP_CHECK), String], Opaque(RESOURCE_CHECK));
    all.method(
        &["subresource", "namespace", "name", "fieldSelector", "labelSelector"],
        &[Opaque(RESOURCE_CHECK), String],
        Opaque(RESOURCE_CHECK),
    );
    for check in [PATH_CHECK, RESOURCE_CHECK] {
        all.method(&["check"], &[Opaque(check), String], Opaque(DECISION));
    }
    all.method(&["allowed", "errored"], &[Opaque(DECISION)], Bool);
    all.method(&["reason", "error"], &[Opaque(DECISION)], String);
}

fn call<'a>(name: &str, arguments: &[Val<'a>], budget: &Budget) -> EvalResult<'a> {
    let [Val::Opaque(type_name, receiver), rest @ ..] = arguments else { return Err(EvalError::NoOverload) };
    if let Some(is_allowed) = receiver.downcast_ref::<bool>() {
        // Roles are in memory, so a check cannot fail, and they give no reasons.
        return match name {
            "allowed" => Ok(Val::Bool(*is_allowed)),
            "errored" => Ok(Val::Bool(false)),
            "reason" | "error" => Ok(Val::text("")),
            _ => Err(EvalError::NoOverload),
        };
    }
    let draft = receiver.downcast_ref::<Draft>().ok_or(EvalError::NoOverload)?;
    match (*type_name, name, rest) {
        (AUTHORIZER, "serviceAccount", [Val::String(namespace), Val::String(name)]) => {
            let is_valid = names::dns_label(namespace).and(names::dns_subdomain(name)).is_ok();
            let service_account = Some(ObjectKey::new(&**namespace, &**name));
            let account = Val::Opaque(AUTHORIZER, Rc::new(Draft { service_account, ..draft.clone() }));
            is_valid.then_some(account).ok_or_else(|| EvalError::Failed("invalid service account".into()))
        }
        (PATH_CHECK | RESOURCE_CHECK, "check", [Val::String(verb)]) => {
            budget.charge(CHECK_COST)?;
            let Draft { access, service_account, target } = draft;
            let question = AccessQuestion { service_account: service_account.as_ref(), verb, target };
            Ok(Val::Opaque(DECISION, Rc::new(access(&question))))
        }
        (_, "path" | "resource", [Val::String(blank)]) if blank.trim().is_empty() => {
            Err(EvalError::Failed(format!("{name} must not be empty")))
        }
        (_, _, [Val::String(argument)]) => narrow(draft, type_name, name, SmolStr::new(&**argument)),
        _ => Err(EvalError::NoOverload),
    }
}

/// Runs a method that says more about the target.
fn narrow(draft: &Draft, type_name: &str, method: &str, argument: SmolStr) -> EvalResult<'static> {
    let AccessTarget::Resource(mut target) = draft.target.clone() else { return Err(EvalError::NoOverload) };
    match (type_name, method) {
        (AUTHORIZER, "path") => return Ok(draft.about(PATH_CHECK, AccessTarget::Path(argument))),
        (AUTHORIZER, "group") => {
            let target = ResourceAccess { group: argument, ..ResourceAccess::default() };
            return Ok(draft.about(GROUP_CHECK, AccessTarget::Resource(target)));
        }
        (GROUP_CHECK, "resource") => target.resource = argument,
        (RESOURCE_CHECK, "subresource") => target.subresource = argument,
        (RESOURCE_CHECK, "namespace") => target.namespace = argument,
        (RESOURCE_CHECK, "name") => target.name = argument,
        (RESOURCE_CHECK, "fieldSelector") => target.field_selector = argument,
        // No right depends on labels.
        (RESOURCE_CHECK, "labelSelector") => {}
        _ => return Err(EvalError::NoOverload),
    }
    Ok(draft.about(RESOURCE_CHECK, AccessTarget::Resource(target)))
}
