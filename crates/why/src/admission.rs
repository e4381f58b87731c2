//! Why a workload's next pod would be refused.
//!
//! The API server names only the first obstacle, and the event that quotes it goes out of date. So the usual
//! obstacles are all checked against the cluster as it is, and the event is quoted only for others, such as webhooks.

use flyball_api::{
    ErrorCause, Kind, Meta, ObjectKey, Quantity, kind,
    kinds::{Event, LimitRange, Namespace, Pod, PodView, PriorityClass, ResourceQuota, ServiceAccount},
    limit_range::Limits,
    quota::{Charge, Excess, Unspecified},
};
use flyball_kinds::pod_security::pod_security_refusal;
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::json;

use crate::{Evidence, Finding, ReadError, finding::or_unknown, references, wording};

const POD_SECURITY_FIX: &str = "change the template as the refusal says, or lower the namespace's label pod-security.kubernetes.io/enforce";

kind! {
    RuntimeClass("node.k8s.io/v1", "RuntimeClass", "runtimeclasses.node.k8s.io", Cluster) {}
}

/// The API server's last refusal of a controller's write.
#[derive(Clone, Copy)]
pub enum Refusal<'a> {
    Event(&'a Event),
    /// The message of a status condition, which has no field for the cause.
    Condition(&'a str),
}

impl Refusal<'_> {
    pub fn finding(self) -> Finding {
        let (message, cause) = match self {
            Self::Event(event) => (event.message.as_str(), ErrorCause::of_event(event)),
            Self::Condition(message) => (message, None),
        };
        let fix = match cause {
            Some(ErrorCause::QuotaExceeded | ErrorCause::QuotaUnspecified) => {
                "raise that quota, or ask for less"
            }
            Some(ErrorCause::PodSecurity) => POD_SECURITY_FIX,
            Some(ErrorCause::AdmissionPolicy) => {
                "change the template as the policy asks, or narrow its binding"
            }
            _ => "mend what the refusal names",
        };
        Finding::fault("Refused", "the controller's last attempt was refused").quoting(message).fix(fix)
    }
}

/// The objects that admission looks up for a pod of this spec, and does not find.
pub fn missing(evidence: &Evidence, owner: &Meta, spec: &PodSpec) -> Vec<Finding> {
    lookups(evidence, owner, spec).into_iter().flat_map(or_unknown).collect()
}

/// The namespace's level may have been raised since the pods were made. The check is skipped for a user who
/// may not read the namespace.
pub fn pod_security(evidence: &Evidence, owner: &Meta, spec: &PodSpec) -> Option<Finding> {
    let namespace = evidence.get::<Namespace>(&ObjectKey::cluster_wide(owner.namespace.clone())).ok()??;
    let refusal = pod_security_refusal(&namespace.metadata.labels, &json!({"spec": spec}))?;
    let webhooks = evidence.resource("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
    let finding =
        if webhooks.is_some_and(|it| evidence.list_metadata(it, "").is_ok_and(|all| !all.is_empty())) {
            Finding::note(
                "PodSecurity",
                "Pod Security refuses pods of its template, unless a webhook changes them",
            )
        } else {
            Finding::fault("PodSecurity", "Pod Security refuses pods of its template")
        };
    Some(finding.quoting(&refusal).fix(POD_SECURITY_FIX))
}

/// Whether the finding quotes a refusal by Pod Security.
pub fn is_for_pod_security(finding: &Finding) -> bool {
    finding.fix.as_deref() == Some(POD_SECURITY_FIX)
}

fn lookups(evidence: &Evidence, owner: &Meta, spec: &PodSpec) -> [Result<Option<Finding>, ReadError>; 3] {
    [
        absent::<ServiceAccount>(evidence, owner, &spec.service_account_name, "serviceAccountName"),
        absent::<PriorityClass>(evidence, owner, &spec.priority_class_name, "priorityClassName"),
        absent::<RuntimeClass>(evidence, owner, &spec.runtime_class_name, "runtimeClassName"),
    ]
}

/// What keeps `missing` more pods from being created. `refusal` is set if no pod has been created since it.
pub fn obstacles(
    evidence: &Evidence,
    owner: &Meta,
    spec: &PodSpec,
    missing: i32,
    refusal: Option<Refusal>,
) -> Vec<Finding> {
    let [account, class, runtime] = lookups(evidence, owner, spec);
    let quotas = evidence.list::<ResourceQuota>(&owner.namespace, |all| all);
    let has_no_quota = quotas.as_ref().is_ok_and(Vec::is_empty);
    let violations = quotas.and_then(|quotas| quota_violations(evidence, owner, spec, &quotas, missing));
    let exceeds_quota = violations.as_ref().is_ok_and(|found| !found.is_empty());
    // Whether the checks above have replaced the refusal, by confirming it or by showing that it is out of date.
    let is_superseded = |refusal: &Refusal| match refusal {
        Refusal::Event(event) => match ErrorCause::of_event(event) {
            Some(ErrorCause::ServiceAccountNotFound) => account.is_ok(),
            Some(ErrorCause::PriorityClassNotFound) => class.is_ok(),
            Some(ErrorCause::RuntimeClassNotFound) => runtime.is_ok(),
            Some(ErrorCause::QuotaExceeded | ErrorCause::QuotaUnspecified) => has_no_quota || exceeds_quota,
            _ => false,
        },
        Refusal::Condition(_) => {
            exceeds_quota || [&account, &class, &runtime].iter().any(|it| matches!(it, Ok(Some(_))))
        }
    };
    let quoted = refusal.filter(|refusal| !is_superseded(refusal)).map(Refusal::finding);
    [
        Vec::from_iter(quoted),
        or_unknown(account),
        or_unknown(class),
        or_unknown(runtime),
        or_unknown(violations),
    ]
    .concat()
}

fn absent<K: Kind>(
    evidence: &Evidence,
    owner: &Meta,
    name: &Option<String>,
    field: &str,
) -> Result<Option<Finding>, ReadError> {
    let resource = K::resource();
    let key = match name.as_deref().unwrap_or_default() {
        "" => return Ok(None),
        // No pod waits for the account that every namespace gets.
        "default" if resource == ServiceAccount::resource() => return Ok(None),
        name if resource.is_namespaced() => owner.key().sibling(name),
        name => ObjectKey::cluster_wide(name),
    };
    references::absence(evidence, resource, &key, field)
}

fn quota_violations(
    evidence: &Evidence,
    owner: &Meta,
    spec: &PodSpec,
    quotas: &[&ResourceQuota],
    missing: i32,
) -> Result<Vec<Finding>, ReadError> {
    if quotas.is_empty() {
        return Ok(Vec::new());
    }
    let whole = Pod { spec: spec.clone(), ..Pod::default() };
    let mut pod = PodView::decode(&whole.encode().to_string()).unwrap_or_default();
    Limits::of(evidence.list::<LimitRange>(&owner.namespace, |all| all)?).fill_defaults(&mut pod.spec);
    let charge = Charge::of_pod(&pod);
    let mut findings = Vec::new();
    for quota in quotas.iter().filter(|quota| quota.covers(&charge.scopes)) {
        let unspecified = quota.unspecified(&pod.spec);
        let mut excesses = quota.excesses(&quota.status.used, &charge.amounts);
        excesses.retain(|excess| unspecified.iter().all(|it| it.name != excess.name));
        let own = unspecified
            .iter()
            .map(unspecified_finding)
            .chain(excesses.iter().map(|it| excess_finding(it, missing)));
        findings.extend(own.map(|finding| finding.of::<ResourceQuota>(&quota.metadata)));
    }
    Ok(findings)
}

fn excess_finding(&Excess { name, requested, used, hard }: &Excess, missing: i32) -> Finding {
    let further = Quantity::from_nanos(requested.nanos().saturating_mul(i128::from(missing) - 1));
    let (enough, pods) = (used + requested + further, wording::count(missing, "more pod"));
    Finding::fault(
        "QuotaExceeded",
        format!("{name}: {used} of {hard} is used, and each pod needs {requested}"),
    )
    .fix(format!("raise {name} to {enough} for {pods}, or use less"))
}

fn unspecified_finding(Unspecified { name, list, resource, containers }: &Unspecified) -> Finding {
    let containers = containers.join(", ");
    Finding::fault("QuotaUnstated", format!("it limits {name}, which is not set in container {containers}"))
        .fix(format!("set resources.{list}.{resource}, or add a LimitRange with a default"))
}
