//! Why a workload's next pod would be refused.
//!
//! The API server names only the first obstacle, and the record of it goes out of date. So the usual ones
//! are all checked against the cluster as it is, and the record is quoted for the rest, such as webhooks.

use flyball_api::{
    Kind, Meta, ObjectKey, Quantity, Resources, SmolStr, kind,
    kinds::{
        ContainerView, Namespace, Pod, PodView, PriorityClass, Requirements, ResourceQuota, ServiceAccount,
    },
    quota::Charge,
};
use flyball_kinds::pod_security::pod_security_refusal;
use itertools::Itertools;
use k8s_openapi::api::core::v1::PodSpec;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{Evidence, Finding, Gap, finding::or_gap, references, words};

/// Where a quota limits one of these, every container must state its share.
const MUST_BE_STATED: [&str; 6] =
    ["cpu", "memory", "requests.cpu", "requests.memory", "limits.cpu", "limits.memory"];

const MEET_POD_SECURITY: &str = "change the template as the refusal says, or lower the namespace's label pod-security.kubernetes.io/enforce";

kind! {
    LimitRange("v1", "LimitRange", "limitranges", Namespaced) {
        spec: LimitRangeSpec,
    }
    RuntimeClass("node.k8s.io/v1", "RuntimeClass", "runtimeclasses.node.k8s.io", Cluster) {}
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LimitRangeSpec {
    limits: Vec<Defaults>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Defaults {
    default: Resources,
    default_request: Resources,
}

/// The objects that admission looks up for a pod of this spec, and does not find.
pub fn missing(evidence: &Evidence, owner: &Meta, spec: &PodSpec) -> Vec<Finding> {
    lookups(evidence, owner, spec).into_iter().flat_map(or_gap).collect()
}

/// The namespace's level may have been raised since the pods were made. A user who may not read it hears nothing.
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
    Some(finding.quoting(&refusal).fix(MEET_POD_SECURITY))
}

/// Whether the finding quotes a refusal by Pod Security.
pub fn is_for_pod_security(finding: &Finding) -> bool {
    finding.fix.as_deref() == Some(MEET_POD_SECURITY)
}

fn lookups(evidence: &Evidence, owner: &Meta, spec: &PodSpec) -> [Result<Option<Finding>, Gap>; 3] {
    [
        absent::<ServiceAccount>(evidence, owner, &spec.service_account_name, "serviceAccountName"),
        absent::<PriorityClass>(evidence, owner, &spec.priority_class_name, "priorityClassName"),
        absent::<RuntimeClass>(evidence, owner, &spec.runtime_class_name, "runtimeClassName"),
    ]
}

/// `refusal` is the API server's last answer to the controller, if it has made no pod since.
pub fn obstacles(
    evidence: &Evidence,
    owner: &Meta,
    spec: &PodSpec,
    missing: i32,
    refusal: Option<&str>,
) -> Vec<Finding> {
    let [account, class, runtime] = lookups(evidence, owner, spec);
    let quotas = evidence.list::<ResourceQuota>(&owner.namespace, |all| all);
    let has_no_quota = quotas.as_ref().is_ok_and(Vec::is_empty);
    let excesses = quotas.and_then(|quotas| excesses(evidence, owner, spec, &quotas, missing));
    let is_covered = |refusal: &&str| {
        (refusal.contains("error looking up service account") && account.is_ok())
            || (refusal.contains("no PriorityClass with name") && class.is_ok())
            || (refusal.contains("pod rejected: RuntimeClass") && runtime.is_ok())
            || (is_for_quota(refusal)
                && (has_no_quota || excesses.as_ref().is_ok_and(|found| !found.is_empty())))
    };
    let quoted = refusal.filter(|refusal| !is_covered(refusal)).map(refused);
    [Vec::from_iter(quoted), or_gap(account), or_gap(class), or_gap(runtime), or_gap(excesses)].concat()
}

pub fn refused(message: &str) -> Finding {
    let fix = if is_for_quota(message) {
        "raise that quota, or ask for less"
    } else if message.contains("violates PodSecurity") {
        MEET_POD_SECURITY
    } else {
        "mend what the refusal names"
    };
    Finding::fault("Refused", "the controller's last attempt was refused").quoting(message).fix(fix)
}

fn is_for_quota(refusal: &str) -> bool {
    refusal.contains("exceeded quota:") || refusal.contains("failed quota:")
}

fn absent<K: Kind>(
    evidence: &Evidence,
    owner: &Meta,
    name: &Option<String>,
    field: &str,
) -> Result<Option<Finding>, Gap> {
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

fn excesses(
    evidence: &Evidence,
    owner: &Meta,
    spec: &PodSpec,
    quotas: &[&ResourceQuota],
    missing: i32,
) -> Result<Vec<Finding>, Gap> {
    if quotas.is_empty() {
        return Ok(Vec::new());
    }
    let pod = as_admitted(spec, &evidence.list::<LimitRange>(&owner.namespace, |all| all)?);
    let charge = Charge::of_pod(&pod);
    let mut findings = Vec::new();
    for quota in quotas.iter().filter(|quota| quota.covers(&charge.scopes)) {
        for (name, &hard) in quota.spec.hard.iter() {
            let (asked, used) = (charge.amounts.amount(name), quota.status.used.amount(name));
            let finding = unstated(&pod, name).or_else(|| excess(name, asked, used, hard, missing));
            findings.extend(finding.map(|finding| finding.of::<ResourceQuota>(&quota.metadata)));
        }
    }
    Ok(findings)
}

fn excess(name: &str, asked: Quantity, used: Quantity, hard: Quantity, missing: i32) -> Option<Finding> {
    (!asked.is_zero() && used + asked > hard).then(|| {
        let further = Quantity::from_nanos(asked.nanos().saturating_mul(i128::from(missing) - 1));
        let (enough, pods) = (used + asked + further, words::count(missing, "more pod"));
        Finding::fault(
            "QuotaExceeded",
            format!("{name}: {used} of {hard} is used, and each pod needs {asked}"),
        )
        .fix(format!("raise {name} to {enough} for {pods}, or use less"))
    })
}

fn unstated(pod: &PodView, name: &str) -> Option<Finding> {
    let (side, resource) = name.split_once('.').unwrap_or(("requests", name));
    let states = |it: &Requirements| {
        if side == "limits" { it.limits.contains_key(resource) } else { it.requests.contains_key(resource) }
    };
    let containers = pod.spec.init_containers.iter().chain(pod.spec.containers.iter());
    let silent = containers.filter(|container| !states(&container.resources)).map(|it| &it.name).join(", ");
    (MUST_BE_STATED.contains(&name) && !states(&pod.spec.resources) && !silent.is_empty()).then(|| {
        Finding::fault("QuotaUnstated", format!("it limits {name}, which is not set in container {silent}"))
            .fix(format!("set resources.{side}.{resource}, or add a LimitRange with a default"))
    })
}

/// The pod with the amounts that the API server fills in: requests from limits, then the namespace's defaults.
fn as_admitted(spec: &PodSpec, ranges: &[&LimitRange]) -> PodView {
    fn fill(amounts: &mut Resources, defaults: &Resources) {
        let absent: Vec<(SmolStr, Quantity)> = defaults
            .iter()
            .filter(|(name, _)| !amounts.contains_key(name))
            .map(|(name, it)| (name.clone(), *it))
            .collect();
        absent.into_iter().for_each(|(name, amount)| amounts.insert(name, amount));
    }
    let whole = Pod { spec: spec.clone(), ..Pod::default() };
    let mut pod = PodView::decode(&whole.encode().to_string()).unwrap_or_default();
    for ContainerView { resources, .. } in
        pod.spec.containers.iter_mut().chain(pod.spec.init_containers.iter_mut())
    {
        fill(&mut resources.requests, &resources.limits);
        for defaults in ranges.iter().flat_map(|range| &range.spec.limits) {
            fill(&mut resources.limits, &defaults.default);
            fill(&mut resources.requests, &defaults.default_request);
        }
    }
    pod
}
