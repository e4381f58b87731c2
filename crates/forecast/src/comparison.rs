//! The differences between two settled states of the copy, by workload. Only what has changed is decoded.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{
    ApiError, Kind, Meta, ObjectKey, Revision, SmolStr, Uid,
    kinds::{Deployment, Event, PartialObject, Phase, PodView},
};
use flyball_apiserver::{Cache, Detail, Object, Selection};
use flyball_control_loop::internal::COMBINED_EVENT_PREFIX;

use crate::{
    DeletedPod, DeletionCause, Placement, Problem, ProblemKind, Workload, WorkloadId,
    capture::UNCOPIED_GROUP_PREFIX,
    coverage::{PODS, WORKLOADS},
    decode,
    prerequisites::Prerequisites,
    progress::Progress,
    simulated::ADMITTED,
};

/// The pods that a drain has tried to evict, each with the refusal if it has not gone.
pub type Evictions = BTreeMap<Uid, Option<ApiError>>;

/// The pods and workloads at one revision.
#[derive(Default)]
pub struct State {
    pub revision: Revision,
    pods: BTreeMap<Uid, Object>,
    workloads: BTreeMap<Uid, Object>,
}

impl State {
    pub fn of(cache: &Cache) -> Self {
        let by_uid = |resources: &[&str]| {
            let objects = resources.iter().flat_map(|resource| cache.select(&Selection::all(*resource)));
            objects.map(|object| (object.uid().clone(), object)).collect()
        };
        Self { revision: cache.revision(), pods: by_uid(&[PODS]), workloads: by_uid(&WORKLOADS) }
    }

    fn get(&self, uid: &Uid) -> Option<&Object> {
        self.workloads.get(uid).or(self.pods.get(uid))
    }

    fn progress(&self, uid: &Uid) -> Option<Progress> {
        self.get(uid).map(Progress::of)
    }
}

/// The `named` objects also report the problems that they had before. The `unstartable` workloads
/// could not start another pod.
pub fn compare(
    before: &State,
    after: &State,
    named: &BTreeSet<Uid>,
    unstartable: BTreeMap<Uid, String>,
    evictions: &Evictions,
    prerequisites: &Prerequisites,
) -> Vec<Workload> {
    let events = prerequisites.cache.select(&Selection::all(Event::resource().id.clone()));
    let mut events: Vec<Event> = events.iter().filter_map(decode).collect();
    events.sort_by_key(|event| event.metadata.revision);
    let mut comparison = Comparison { before, after, prerequisites, changes: BTreeMap::new() };
    let mut causes = BTreeMap::new();
    for event in &events {
        let subject = Uid::from(event.involved_object.uid.as_deref().unwrap_or_default());
        match event.reason.as_str() {
            "Preempted" => {
                _ = causes.insert(subject, DeletionCause::Preempted { by: comparison.preemptor(event) })
            }
            "TaintManagerEviction" => _ = causes.insert(subject, DeletionCause::Tainted),
            "FailedCreate" | "ReplicaSetCreateError" => comparison.note_refusal(&subject, &event.message),
            _ => {}
        }
    }
    for (uid, refusal) in evictions {
        match refusal {
            Some(refusal) => comparison.note_blocked(uid, refusal),
            None => _ = causes.insert(uid.clone(), DeletionCause::Drained),
        }
    }
    for (uid, old, new) in differences(&before.pods, &after.pods) {
        comparison.note_pod(old.and_then(decode), new.and_then(decode), causes.remove(uid));
    }
    for (_, old, new) in differences(&before.workloads, &after.workloads) {
        new.or(old).into_iter().for_each(|workload| _ = comparison.changes_of_workload(workload));
    }
    comparison.note_existing_problems(named);
    for (workload, missing) in
        unstartable.into_iter().filter_map(|(uid, missing)| Some((after.get(&uid)?, missing)))
    {
        comparison.changes_of_workload(workload).missing_for_next_pod = Some(missing);
    }
    let finish = |(uid, changes): (Uid, Changes)| {
        changes.finish(before.progress(&uid), after.progress(&uid), named.contains(&uid))
    };
    let mut workloads: Vec<_> = comparison.changes.into_iter().filter_map(finish).collect();
    workloads.sort_by(|a, b| a.id.cmp(&b.id));
    workloads
}

fn differences<'a>(
    old: &'a BTreeMap<Uid, Object>,
    new: &'a BTreeMap<Uid, Object>,
) -> impl Iterator<Item = (&'a Uid, Option<&'a Object>, Option<&'a Object>)> {
    let uids = old.keys().chain(new.keys().filter(|uid| !old.contains_key(*uid)));
    let pairs = uids.map(|uid| (uid, old.get(uid), new.get(uid)));
    pairs.filter(|(_, old, new)| old.map(Object::revision) != new.map(Object::revision))
}

fn metadata(object: &Object) -> Meta {
    PartialObject::decode(&object.to_json(Detail::MetadataWithoutManagedFields)).unwrap_or_default().metadata
}

struct Comparison<'a> {
    before: &'a State,
    after: &'a State,
    prerequisites: &'a Prerequisites,
    /// By the uid of the workload.
    changes: BTreeMap<Uid, Changes>,
}

/// What has been found about one workload so far.
#[derive(Default)]
struct Changes {
    workload: Workload,
    pod_problems: BTreeMap<(ProblemKind, String), Vec<SmolStr>>,
    /// The latest refusal that its controller got.
    refusal: Option<String>,
    missing_for_next_pod: Option<String>,
}

impl Comparison<'_> {
    fn note_refusal(&mut self, subject: &Uid, message: &str) {
        let after = self.after;
        if let Some(workload) = after.workloads.get(subject).filter(|it| Progress::of(it).lacks_pods) {
            let message = message.trim_start_matches(COMBINED_EVENT_PREFIX);
            let message = message.trim_start_matches("Error creating: ");
            self.changes_of_workload(workload).refusal = Some(message.into());
        }
    }

    fn note_blocked(&mut self, pod: &Uid, refusal: &ApiError) {
        let Some(pod) = self.after.pods.get(pod).map(metadata) else { return };
        let cause = refusal.details.as_ref().and_then(|details| details.causes.first());
        let message = cause.map_or(&refusal.message, |cause| &cause.message).clone();
        self.changes_of_pod(&pod).add_problem(&pod, ProblemKind::Blocked, message);
    }

    fn note_pod(&mut self, old: Option<PodView>, new: Option<PodView>, cause: Option<DeletionCause>) {
        let Some(pod) = new.as_ref().or(old.as_ref()) else { return };
        let (meta, prerequisites) = (&pod.metadata, self.prerequisites);
        let placement = Placement { pod: meta.name.clone(), node: pod.node().cloned() };
        let changes = self.changes_of_pod(meta);
        match (&old, new.as_ref().filter(|new| !new.metadata.is_deleting())) {
            (None, Some(new)) => {
                changes.workload.created.push(placement);
                if !is_healthy(new) {
                    let node_is_down =
                        || (ProblemKind::Unstartable, format!("node {} is missing or not ready", node(new)));
                    let (kind, message) = pending_reason(new, prerequisites).unwrap_or_else(node_is_down);
                    changes.add_problem(meta, kind, message);
                }
            }
            (Some(old), Some(new)) if !is_healthy(old) && is_healthy(new) => {
                changes.workload.started.push(placement)
            }
            (Some(old), None) if !old.metadata.is_deleting() => {
                let is_forced_out = cause.is_some();
                changes
                    .workload
                    .deleted
                    .push(DeletedPod { placement, cause: cause.unwrap_or(DeletionCause::Retired) });
                if is_forced_out && meta.controller().is_none() && !old.is_finished() {
                    changes.add_problem(meta, ProblemKind::Lost, "it has no controller to replace it".into());
                }
                if new.is_some() {
                    changes.add_problem(meta, ProblemKind::Terminating, termination_blocker(pod));
                }
            }
            _ => {}
        }
    }

    /// Looks at the pods that were there before, of those named workloads that were not complete then.
    fn note_existing_problems(&mut self, named: &BTreeSet<Uid>) {
        let (before, after) = (self.before, self.after);
        let incomplete = named.iter().filter(|uid| before.progress(uid).is_some_and(|it| !it.is_complete()));
        let mut namespaces = BTreeSet::new();
        for workload in incomplete.filter_map(|uid| after.get(uid)) {
            self.changes_of_workload(workload);
            namespaces.insert(&workload.key().namespace);
        }
        let old = after
            .pods
            .values()
            .filter(|pod| namespaces.contains(&pod.key().namespace) && before.pods.contains_key(pod.uid()));
        for pod in old.filter_map(decode::<PodView>).filter(|pod| pod.status.phase == Phase::Pending) {
            let (uid, id) = self.owner_of_pod(&pod.metadata);
            if named.contains(&uid)
                && !pod.metadata.is_deleting()
                && let Some((kind, message)) = pending_reason(&pod, self.prerequisites)
            {
                self.changes_of((uid, id)).add_problem(&pod.metadata, kind, message);
            }
        }
    }

    fn changes_of_pod(&mut self, pod: &Meta) -> &mut Changes {
        self.changes_of(self.owner_of_pod(pod))
    }

    fn changes_of_workload(&mut self, workload: &Object) -> &mut Changes {
        self.changes_of(owner_of_workload(workload))
    }

    fn changes_of(&mut self, (uid, id): TopLevelOwner) -> &mut Changes {
        let empty = || Changes { workload: Workload { id, ..Workload::default() }, ..Changes::default() };
        self.changes.entry(uid).or_insert_with(empty)
    }

    /// From `Preempted by pod shop/web on node a`.
    fn preemptor(&self, event: &Event) -> WorkloadId {
        let (namespace, name) =
            event.message.split(' ').find_map(|word| word.split_once('/')).unwrap_or_default();
        let key = ObjectKey::new(namespace, name);
        match self.prerequisites.cache.get(&PODS.into(), &key) {
            Some(pod) => self.owner_of_pod(&metadata(&pod)).1,
            None => WorkloadId::new(PodView::resource(), &key),
        }
    }

    fn owner_of_pod(&self, pod: &Meta) -> TopLevelOwner {
        let Some(owner) = pod.controller() else {
            return (pod.uid.clone(), WorkloadId::new(PodView::resource(), &pod.key()));
        };
        if let Some(workload) = self.after.workloads.get(&owner.uid).or(self.before.workloads.get(&owner.uid))
        {
            return owner_of_workload(workload);
        }
        let api_version =
            owner.api_version.trim_start_matches(UNCOPIED_GROUP_PREFIX).trim_start_matches('/').into();
        let (namespace, kind, name) = (pod.namespace.clone(), owner.kind.clone(), owner.name.clone());
        (owner.uid.clone(), WorkloadId { namespace, kind, name, api_version })
    }
}

/// The workload under which a pod or a ReplicaSet is reported.
type TopLevelOwner = (Uid, WorkloadId);

/// A ReplicaSet is reported under its Deployment.
fn owner_of_workload(workload: &Object) -> TopLevelOwner {
    let meta = metadata(workload);
    match meta.controller().filter(|owner| owner.is_a(Deployment::resource())) {
        Some(owner) => {
            (owner.uid.clone(), WorkloadId::new(Deployment::resource(), &meta.key().sibling(&*owner.name)))
        }
        None => (meta.uid.clone(), WorkloadId::new(workload.served().resource(), workload.key())),
    }
}

pub fn is_part_of_deployment(workload: &Object) -> bool {
    owner_of_workload(workload).0 != *workload.uid()
}

impl Changes {
    fn add_problem(&mut self, pod: &Meta, kind: ProblemKind, message: String) {
        self.pod_problems.entry((kind, message)).or_default().push(pod.name.clone());
    }

    /// `None` if the workload is as it was.
    fn finish(self, before: Option<Progress>, after: Option<Progress>, is_named: bool) -> Option<Workload> {
        let Self { mut workload, pod_problems, refusal, missing_for_next_pod } = self;
        let about_pods = pod_problems.into_iter().map(|((kind, message), mut pods)| {
            pods.sort();
            Problem { kind, message, pods }
        });
        workload.problems = about_pods.collect();
        [workload.before, workload.after] = [&before, &after].map(|it| it.as_ref().map(|it| it.count));
        if let Some(after) = &after {
            let baseline = before.filter(|_| !is_named).unwrap_or_default();
            let problems = workload_problems(&baseline, after, refusal, !workload.problems.is_empty());
            let problems =
                problems.into_iter().map(|(kind, message)| Problem { kind, message, pods: Vec::new() });
            workload.problems.extend(problems);
        }
        if let Some(message) = missing_for_next_pod.filter(|_| workload.problems.is_empty()) {
            workload.problems.push(Problem { kind: ProblemKind::Unstartable, message, pods: Vec::new() });
        }
        workload.created.sort_by(|a, b| a.pod.cmp(&b.pod));
        workload.started.sort_by(|a, b| a.pod.cmp(&b.pod));
        workload.deleted.sort_by(|a, b| a.placement.pod.cmp(&b.placement.pod));
        let events = workload.created.len() + workload.started.len() + workload.deleted.len();
        (events > 0 || !workload.problems.is_empty() || workload.before != workload.after).then_some(workload)
    }
}

/// What is wrong with a workload, if its spec has changed or it is worse off than the `baseline`.
fn workload_problems(
    baseline: &Progress,
    after: &Progress,
    refusal: Option<String>,
    is_explained: bool,
) -> Vec<(ProblemKind, String)> {
    if let Some(failure) = after.failure.as_ref().filter(|_| baseline.failure.is_none()) {
        return vec![(ProblemKind::Failed, failure.clone())];
    }
    let is_worse = after.count.shortfall() > baseline.count.shortfall() || after.outdated > baseline.outdated;
    if after.is_complete() || !(is_worse || after.generation != baseline.generation) {
        return Vec::new();
    }
    let mut problems = Vec::from_iter(refusal.map(|message| (ProblemKind::Refused, message)));
    if after.outdated > 0 {
        problems.push((
            ProblemKind::Stalled,
            format!("the rollout stops with {} still to replace", after.outdated),
        ));
    } else if problems.is_empty() && !is_explained {
        problems.push((
            ProblemKind::Stalled,
            "pods that are not ready now stay so; `flyball why` says why".into(),
        ));
    }
    problems
}

fn is_healthy(pod: &PodView) -> bool {
    pod.is_ready() || pod.status.phase == Phase::Succeeded
}

/// What is known to keep a pending pod from running.
fn pending_reason(pod: &PodView, prerequisites: &Prerequisites) -> Option<(ProblemKind, String)> {
    if let Some(unscheduled) = pod.status.conditions.get("PodScheduled").filter(|it| !it.is_true()) {
        return Some((ProblemKind::Unschedulable, unscheduled.message.clone()));
    }
    let refusal = pod.status.conditions.get(ADMITTED).map(|it| it.message.clone());
    prerequisites.missing_for_pod(pod).or(refusal).map(|cause| (ProblemKind::Unstartable, cause))
}

fn node(pod: &PodView) -> SmolStr {
    pod.node().cloned().unwrap_or_default()
}

/// What keeps a deleted pod from going.
fn termination_blocker(pod: &PodView) -> String {
    match (pod.metadata.deletion_grace_period_seconds, pod.metadata.finalizers.first()) {
        (Some(0), Some(finalizer)) => format!("it waits for the finalizer {finalizer}"),
        _ => format!("node {} is not ready, and cannot stop it", node(pod)),
    }
}
