//! What holds up a deletion: finalizers, dependents, a namespace's contents, or a node.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{
    Kind, Meta, Resource, SmolStr, Uid,
    kinds::{Namespace, PersistentVolume, PersistentVolumeClaim, Pod, PodView},
    volumes::{LOCAL_FOLDER, LOCAL_NODE},
    well_known::finalizers,
};
use jiff::Timestamp;
use serde_json::json;

use crate::{Evidence, Finding, ReadError, claim, daemons, finding::or_unknown, node, wording};

/// Bounds both the depth and the breadth of a walk through dependents.
const MAX_OBJECTS_EXAMINED: usize = 64;

pub fn diagnose(evidence: &Evidence, resource: &Resource, object: &Meta) -> Finding {
    Walk { evidence, seen: BTreeSet::new() }.diagnose_object(resource, object)
}

struct Walk<'a> {
    evidence: &'a Evidence,
    seen: BTreeSet<Uid>,
}

type Found<'a> = Vec<(&'a Resource, &'a Meta)>;

impl<'a> Walk<'a> {
    fn diagnose_object(&mut self, resource: &Resource, object: &Meta) -> Finding {
        let subject = resource.kubectl_name(&object.name);
        let Some(deadline) = object.deletion_timestamp else {
            let idle = daemons::no_controller_manager(self.evidence);
            return Finding::state(false, "it has yet to be deleted").about(subject).because(idle);
        };
        let grace = object.deletion_grace_period_seconds.unwrap_or_default();
        let asked = Timestamp::from_second(deadline.as_second().saturating_sub(grace)).unwrap_or(deadline);
        let finding = Finding::state(
            false,
            format!("deleted {} ago, and still here", wording::elapsed(asked, self.evidence.now)),
        );
        if self.seen.len() >= MAX_OBJECTS_EXAMINED || !self.seen.insert(object.uid.clone()) {
            return finding.about(subject);
        }
        let mut causes = match resource.id.as_str() {
            "pods" if grace > 0 => or_unknown(self.stopping(object, deadline)),
            "namespaces" => or_unknown(self.contents(object)),
            _ => Vec::new(),
        };
        for finalizer in &object.finalizers {
            causes.extend(self.finalizer(resource, object, finalizer));
        }
        if causes.is_empty() {
            causes.extend(daemons::no_controller_manager(self.evidence));
        }
        finding.about(subject).because(causes)
    }

    fn finalizer(&mut self, resource: &Resource, object: &Meta, name: &str) -> Option<Finding> {
        let evidence = self.evidence;
        let waits = |what: &str, causes: Vec<Finding>| {
            let causes = if causes.is_empty() {
                Vec::from_iter(daemons::no_controller_manager(evidence))
            } else {
                causes
            };
            let finding = Finding::fault("Finalizer", format!("it waits for {what}"));
            if causes.is_empty() { finding.fix("wait") } else { finding.because(causes) }
        };
        let finding = match name {
            finalizers::FOREGROUND => waits("the dependents to go", self.dependents(object)),
            finalizers::ORPHAN => waits("the dependents to be released", Vec::new()),
            finalizers::PVC_PROTECTION => {
                waits("the pods that use the claim to go", or_unknown(self.users(object)))
            }
            finalizers::PV_PROTECTION => {
                waits("the volume's claim to go", or_unknown(self.bound_claim(object)))
            }
            LOCAL_FOLDER => {
                let lost = object.label(LOCAL_NODE).map(|name| or_unknown(node::lost(evidence, name)));
                waits("the volume's node to remove its folder", lost.unwrap_or_default())
            }
            "customresourcecleanup.apiextensions.k8s.io" => {
                let (objects, error) = self.find("", |defined| defined.id.as_str() == object.name.as_str());
                waits(
                    "the objects of its kind to go",
                    self.diagnose_each(objects).into_iter().chain(error).collect(),
                )
            }
            // The Job's controller removes it as soon as the pod has stopped.
            finalizers::JOB_TRACKING => return None,
            _ => {
                let others: Vec<&SmolStr> =
                    object.finalizers.iter().filter(|it| it.as_str() != name).collect();
                let patch = json!({"metadata": {"finalizers": others}}).to_string();
                let command = wording::kubectl("patch", resource, object, &["--type", "merge", "-p", &patch]);
                Finding::fault("Finalizer", "its controller has not lifted it")
                    .fix(format!("get that controller running, or skip its cleanup: {command}"))
            }
        };
        Some(finding.about(format!("finalizer {name}")))
    }

    fn stopping(&self, pod: &Meta, deadline: Timestamp) -> Result<Option<Finding>, ReadError> {
        let state = self.evidence.get::<PodView>(&pod.key())?;
        let Some(node) = state.and_then(|state| state.spec.node_name.as_deref()) else { return Ok(None) };
        let force = wording::kubectl("delete", Pod::resource(), pod, &["--force"]);
        let lost = or_unknown(node::lost(self.evidence, node));
        let finding = if self.evidence.now < deadline && !lost.iter().any(Finding::is_fault) {
            let left = wording::elapsed(self.evidence.now, deadline);
            Finding::fault("Stopping", format!("its containers have {left} more to stop")).fix("wait")
        } else {
            Finding::fault("Stopping", format!("{node} has not confirmed that its containers have stopped"))
                .fix(format!("bring the node's agent back, or if the machine is off for good: {force}"))
                .because(lost)
        };
        Ok(Some(finding))
    }

    fn dependents(&mut self, owner: &Meta) -> Vec<Finding> {
        let is_cluster_wide = owner.namespace.is_empty();
        let (mut objects, error) = self.find(&owner.namespace, |it| is_cluster_wide || it.is_namespaced());
        objects.retain(|(_, it)| {
            it.owner_references.iter().any(|it| it.uid == owner.uid && it.block_owner_deletion)
        });
        self.diagnose_each(objects).into_iter().chain(error).collect()
    }

    fn contents(&mut self, object: &Meta) -> Result<Vec<Finding>, ReadError> {
        let Some(namespace) = self.evidence.get::<Namespace>(&object.key())? else { return Ok(Vec::new()) };
        let (mut objects, error) = self.find(&object.name, Resource::is_namespaced);
        // The rest are left alone until the pods have gone, and are not to blame.
        if objects.iter().any(|(_, object)| object.is_deleting()) {
            objects.retain(|(_, object)| object.is_deleting());
        }
        let is_unexplained = objects.iter().all(|(_, object)| !object.is_deleting());
        let mut findings = self.diagnose_each(objects);
        if is_unexplained {
            let reported = namespace.status.conditions.0.iter().filter(|condition| condition.is_true());
            findings.extend(
                reported.map(|it| Finding::fault("Condition", wording::condition(it)).quoting(&it.message)),
            );
        }
        for name in namespace.spec.finalizers.iter().flatten().filter(|name| name.as_str() != "kubernetes") {
            let finding =
                Finding::fault("Finalizer", "its controller has not lifted it from spec.finalizers").fix(
                    "get that controller running, or remove it through the namespace's finalize subresource",
                );
            findings.push(finding.about(format!("finalizer {name}")));
        }
        findings.extend(error);
        Ok(findings)
    }

    fn users(&mut self, claim: &Meta) -> Result<Vec<Finding>, ReadError> {
        let (evidence, key) = (self.evidence, claim.key());
        let mut pods = evidence.list::<PodView>(&claim.namespace, |all| all)?;
        pods.retain(|pod| pod.spec.node_name.is_some() && claim::uses(pod, &key));
        let (leaving, staying): (Vec<&PodView>, Vec<&PodView>) =
            pods.into_iter().partition(|it| it.metadata.is_deleting());
        let mut findings =
            self.diagnose_each(leaving.into_iter().map(|pod| (Pod::resource(), &pod.metadata)).collect());
        if let Some((first, others)) = staying.split_first() {
            let finding = Finding::fault("InUse", "it uses the claim").fix("delete the pod, or its owner");
            findings.push(
                finding.of::<Pod>(&first.metadata).and_alike(others.iter().map(|pod| &pod.metadata.name)),
            );
        }
        Ok(findings)
    }

    fn bound_claim(&mut self, volume: &Meta) -> Result<Option<Finding>, ReadError> {
        let evidence = self.evidence;
        let Some(key) = evidence.get::<PersistentVolume>(&volume.key())?.and_then(PersistentVolume::claim)
        else {
            return Ok(None);
        };
        let resource = PersistentVolumeClaim::resource();
        Ok(evidence.get::<PersistentVolumeClaim>(&key)?.map(|claim| {
            if claim.metadata.is_deleting() {
                return self.diagnose_object(resource, &claim.metadata);
            }
            let finding = Finding::fault("InUse", "it is bound to the volume");
            finding.about(resource.kubectl_name(&key.name)).fix(wording::kubectl(
                "delete",
                resource,
                &claim.metadata,
                &[],
            ))
        }))
    }

    /// The metadata of every object of some resources, and one finding for all that cannot be listed.
    fn find(&self, namespace: &str, is_wanted: impl Fn(&Resource) -> bool) -> (Found<'a>, Option<Finding>) {
        let (evidence, mut objects, mut unreadable) = (self.evidence, Vec::new(), Vec::new());
        for resource in evidence.served.iter().filter(|it| it.kind != "Event" && is_wanted(it)) {
            match evidence.list_metadata(resource, namespace) {
                Ok(found) => objects.extend(found.into_iter().map(|object| (resource, object))),
                Err(error) => unreadable.push(error.what),
            }
        }
        let error = (!unreadable.is_empty())
            .then(|| Finding::unknown(format!("cannot list {}", wording::short_list(unreadable))));
        (objects, error)
    }

    /// One finding for the objects of each kind that have the same finalizers.
    fn diagnose_each(&mut self, objects: Found) -> Vec<Finding> {
        let mut groups: BTreeMap<_, Vec<&Meta>> = BTreeMap::new();
        for (resource, object) in objects {
            groups.entry((resource, object.is_deleting(), &object.finalizers)).or_default().push(object);
        }
        let mut findings = Vec::new();
        for ((resource, ..), alike) in groups {
            let Some((first, others)) = alike.split_first() else { continue };
            if !self.seen.contains(&first.uid) {
                findings.push(
                    self.diagnose_object(resource, first).and_alike(others.iter().map(|other| &other.name)),
                );
            }
        }
        findings
    }
}
