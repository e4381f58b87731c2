//! What sets two quiet states of the copy apart, workload by workload. Only what has changed is decoded.

use std::collections::{BTreeMap, BTreeSet};

use flyball_api::{
    ApiError, Kind, Meta, ObjectKey, Revision, SmolStr, Uid,
    kinds::{Deployment, Event, PartialObject, Phase, PodView},
};
use flyball_apiserver::{Cache, Detail, Object, Selection};
use flyball_control_loop::internal::COMBINED_EVENT_PREFIX;

use crate::{
    Cause, Departure, Placement, Problem, ProblemKind, Workload, WorkloadId,
    capture::UNSEEN,
    coverage::{PODS, WORKLOADS},
    decode,
    needs::Supplies,
    stand_ins::ADMITTED,
    standing::Standing,
};

/// The pods that a drain has tried to evict, each with the refusal if it has not gone.
pub type Evictions = BTreeMap<Uid, Option<ApiError>>;

/// The pods and workloads at one revision.
#[derive(Default)]
pub struct Census {
    pub revision: Revision,
    pods: BTreeMap<Uid, Object>,
    workloads: BTreeMap<Uid, Object>,
}

impl Census {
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

    fn standing(&self, uid: &Uid) -> Option<Standing> {
        self.get(uid).map(Standing::of)
    }
}

/// The objects that are `named` answer for the trouble that they had before, too. The `stranded` workloads
/// could not start another pod.
pub fn compare(
    before: &Census,
    after: &Census,
    named: &BTreeSet<Uid>,
    stranded: BTreeMap<Uid, String>,
    evictions: &Evictions,
    supplies: &Supplies,
) -> Vec<Workload> {
    let events = supplies.cache.select(&Selection::all(Event::resource().id.clone()));
    let mut events: Vec<Event> = events.iter().filter_map(decode).collect();
    events.sort_by_key(|event| event.metadata.revision);
    let mut comparison = Comparison { before, after, supplies, accounts: BTreeMap::new() };
    let mut causes = BTreeMap::new();
    for event in &events {
        let subject = Uid::from(event.involved_object.uid.as_deref().unwrap_or_default());
        match event.reason.as_str() {
            "Preempted" => _ = causes.insert(subject, Cause::Preempted { by: comparison.preemptor(event) }),
            "TaintManagerEviction" => _ = causes.insert(subject, Cause::Tainted),
            "FailedCreate" | "ReplicaSetCreateError" => comparison.note_refusal(&subject, &event.message),
            _ => {}
        }
    }
    for (uid, refusal) in evictions {
        match refusal {
            Some(refusal) => comparison.note_blocked(uid, refusal),
            None => _ = causes.insert(uid.clone(), Cause::Drained),
        }
    }
    for (uid, old, new) in differences(&before.pods, &after.pods) {
        comparison.note_pod(old.and_then(decode), new.and_then(decode), causes.remove(uid));
    }
    for (_, old, new) in differences(&before.workloads, &after.workloads) {
        new.or(old).into_iter().for_each(|workload| _ = comparison.account_of_workload(workload));
    }
    comparison.note_old_trouble(named);
    for (workload, lack) in stranded.into_iter().filter_map(|(uid, lack)| Some((after.get(&uid)?, lack))) {
        comparison.account_of_workload(workload).next_pod_lacks = Some(lack);
    }
    let close = |(uid, account): (Uid, Account)| {
        account.close(before.standing(&uid), after.standing(&uid), named.contains(&uid))
    };
    let mut workloads: Vec<_> = comparison.accounts.into_iter().filter_map(close).collect();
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
    before: &'a Census,
    after: &'a Census,
    supplies: &'a Supplies,
    /// By the uid of the workload.
    accounts: BTreeMap<Uid, Account>,
}

/// One workload's part, as it is gathered.
#[derive(Default)]
struct Account {
    workload: Workload,
    troubled_pods: BTreeMap<(ProblemKind, String), Vec<SmolStr>>,
    /// The last that its controller heard.
    refusal: Option<String>,
    next_pod_lacks: Option<String>,
}

impl Comparison<'_> {
    fn note_refusal(&mut self, subject: &Uid, message: &str) {
        let after = self.after;
        if let Some(workload) = after.workloads.get(subject).filter(|it| Standing::of(it).lacks_pods) {
            let message = message.trim_start_matches(COMBINED_EVENT_PREFIX);
            let message = message.trim_start_matches("Error creating: ");
            self.account_of_workload(workload).refusal = Some(message.into());
        }
    }

    fn note_blocked(&mut self, pod: &Uid, refusal: &ApiError) {
        let Some(pod) = self.after.pods.get(pod).map(metadata) else { return };
        let cause = refusal.details.as_ref().and_then(|details| details.causes.first());
        let message = cause.map_or(&refusal.message, |cause| &cause.message).clone();
        self.account_of_pod(&pod).trouble(&pod, ProblemKind::Blocked, message);
    }

    fn note_pod(&mut self, old: Option<PodView>, new: Option<PodView>, cause: Option<Cause>) {
        let Some(pod) = new.as_ref().or(old.as_ref()) else { return };
        let (meta, supplies) = (&pod.metadata, self.supplies);
        let placement = Placement { pod: meta.name.clone(), node: pod.node().cloned() };
        let account = self.account_of_pod(meta);
        match (&old, new.as_ref().filter(|new| !new.metadata.is_deleting())) {
            (None, Some(new)) => {
                account.workload.created.push(placement);
                if !is_well(new) {
                    let node_is_down =
                        || (ProblemKind::Unstartable, format!("node {} is missing or not ready", node(new)));
                    let (kind, message) = hindrance(new, supplies).unwrap_or_else(node_is_down);
                    account.trouble(meta, kind, message);
                }
            }
            (Some(old), Some(new)) if !is_well(old) && is_well(new) => {
                account.workload.started.push(placement)
            }
            (Some(old), None) if !old.metadata.is_deleting() => {
                let is_forced_out = cause.is_some();
                account
                    .workload
                    .deleted
                    .push(Departure { placement, cause: cause.unwrap_or(Cause::Retired) });
                if is_forced_out && meta.controller().is_none() && !old.is_finished() {
                    account.trouble(meta, ProblemKind::Lost, "it has no controller to replace it".into());
                }
                if new.is_some() {
                    account.trouble(meta, ProblemKind::Terminating, hold(pod));
                }
            }
            _ => {}
        }
    }

    /// Looks at the pods that were there before, of those named workloads that were not whole then.
    fn note_old_trouble(&mut self, named: &BTreeSet<Uid>) {
        let (before, after) = (self.before, self.after);
        let troubled = named.iter().filter(|uid| before.standing(uid).is_some_and(|it| !it.is_whole()));
        let mut namespaces = BTreeSet::new();
        for workload in troubled.filter_map(|uid| after.get(uid)) {
            self.account_of_workload(workload);
            namespaces.insert(&workload.key().namespace);
        }
        let old = after
            .pods
            .values()
            .filter(|pod| namespaces.contains(&pod.key().namespace) && before.pods.contains_key(pod.uid()));
        for pod in old.filter_map(decode::<PodView>).filter(|pod| pod.status.phase == Phase::Pending) {
            let (uid, id) = self.holder_of_pod(&pod.metadata);
            if named.contains(&uid)
                && !pod.metadata.is_deleting()
                && let Some((kind, message)) = hindrance(&pod, self.supplies)
            {
                self.account((uid, id)).trouble(&pod.metadata, kind, message);
            }
        }
    }

    fn account_of_pod(&mut self, pod: &Meta) -> &mut Account {
        self.account(self.holder_of_pod(pod))
    }

    fn account_of_workload(&mut self, workload: &Object) -> &mut Account {
        self.account(holder_of_workload(workload))
    }

    fn account(&mut self, (uid, id): Holder) -> &mut Account {
        let open = || Account { workload: Workload { id, ..Workload::default() }, ..Account::default() };
        self.accounts.entry(uid).or_insert_with(open)
    }

    /// From `Preempted by pod shop/web on node a`.
    fn preemptor(&self, event: &Event) -> WorkloadId {
        let (namespace, name) =
            event.message.split(' ').find_map(|word| word.split_once('/')).unwrap_or_default();
        let key = ObjectKey::new(namespace, name);
        match self.supplies.cache.get(&PODS.into(), &key) {
            Some(pod) => self.holder_of_pod(&metadata(&pod)).1,
            None => WorkloadId::new(PodView::resource(), &key),
        }
    }

    fn holder_of_pod(&self, pod: &Meta) -> Holder {
        let Some(owner) = pod.controller() else {
            return (pod.uid.clone(), WorkloadId::new(PodView::resource(), &pod.key()));
        };
        if let Some(workload) = self.after.workloads.get(&owner.uid).or(self.before.workloads.get(&owner.uid))
        {
            return holder_of_workload(workload);
        }
        let api_version = owner.api_version.trim_start_matches(UNSEEN).trim_start_matches('/').into();
        let (namespace, kind, name) = (pod.namespace.clone(), owner.kind.clone(), owner.name.clone());
        (owner.uid.clone(), WorkloadId { namespace, kind, name, api_version })
    }
}

/// The workload in whose account something is entered.
type Holder = (Uid, WorkloadId);

/// A ReplicaSet's doings count as its Deployment's.
fn holder_of_workload(workload: &Object) -> Holder {
    let meta = metadata(workload);
    match meta.controller().filter(|owner| owner.is_a(Deployment::resource())) {
        Some(owner) => {
            (owner.uid.clone(), WorkloadId::new(Deployment::resource(), &meta.key().sibling(&*owner.name)))
        }
        None => (meta.uid.clone(), WorkloadId::new(workload.served().resource(), workload.key())),
    }
}

pub fn is_part_of_deployment(workload: &Object) -> bool {
    holder_of_workload(workload).0 != *workload.uid()
}

impl Account {
    fn trouble(&mut self, pod: &Meta, kind: ProblemKind, message: String) {
        self.troubled_pods.entry((kind, message)).or_default().push(pod.name.clone());
    }

    /// Nothing, if the workload is as it was.
    fn close(self, before: Option<Standing>, after: Option<Standing>, is_named: bool) -> Option<Workload> {
        let Self { mut workload, troubled_pods, refusal, next_pod_lacks } = self;
        let about_pods = troubled_pods.into_iter().map(|((kind, message), mut pods)| {
            pods.sort();
            Problem { kind, message, pods }
        });
        workload.problems = about_pods.collect();
        [workload.before, workload.after] = [&before, &after].map(|it| it.as_ref().map(|it| it.count));
        if let Some(after) = &after {
            let excused = before.filter(|_| !is_named).unwrap_or_default();
            let verdicts = verdicts(&excused, after, refusal, !workload.problems.is_empty());
            let verdicts =
                verdicts.into_iter().map(|(kind, message)| Problem { kind, message, pods: Vec::new() });
            workload.problems.extend(verdicts);
        }
        if let Some(message) = next_pod_lacks.filter(|_| workload.problems.is_empty()) {
            workload.problems.push(Problem { kind: ProblemKind::Unstartable, message, pods: Vec::new() });
        }
        workload.created.sort_by(|a, b| a.pod.cmp(&b.pod));
        workload.started.sort_by(|a, b| a.pod.cmp(&b.pod));
        workload.deleted.sort_by(|a, b| a.placement.pod.cmp(&b.placement.pod));
        let events = workload.created.len() + workload.started.len() + workload.deleted.len();
        (events > 0 || !workload.problems.is_empty() || workload.before != workload.after).then_some(workload)
    }
}

/// What is wrong with a workload, if its spec has changed or it stands worse than is `excused`.
fn verdicts(
    excused: &Standing,
    after: &Standing,
    refusal: Option<String>,
    is_explained: bool,
) -> Vec<(ProblemKind, String)> {
    if let Some(failure) = after.failure.as_ref().filter(|_| excused.failure.is_none()) {
        return vec![(ProblemKind::Failed, failure.clone())];
    }
    let is_worse = after.count.shortfall() > excused.count.shortfall() || after.outdated > excused.outdated;
    if after.is_whole() || !(is_worse || after.generation != excused.generation) {
        return Vec::new();
    }
    let mut verdicts = Vec::from_iter(refusal.map(|message| (ProblemKind::Refused, message)));
    if after.outdated > 0 {
        verdicts.push((
            ProblemKind::Stalled,
            format!("the rollout stops with {} still to replace", after.outdated),
        ));
    } else if verdicts.is_empty() && !is_explained {
        verdicts.push((
            ProblemKind::Stalled,
            "pods that are not ready now stay so; `flyball why` says why".into(),
        ));
    }
    verdicts
}

fn is_well(pod: &PodView) -> bool {
    pod.is_ready() || pod.status.phase == Phase::Succeeded
}

/// What is known to keep a pending pod from running.
fn hindrance(pod: &PodView, supplies: &Supplies) -> Option<(ProblemKind, String)> {
    if let Some(unscheduled) = pod.status.conditions.get("PodScheduled").filter(|it| !it.is_true()) {
        return Some((ProblemKind::Unschedulable, unscheduled.message.clone()));
    }
    let refusal = pod.status.conditions.get(ADMITTED).map(|it| it.message.clone());
    supplies.lack(pod).or(refusal).map(|cause| (ProblemKind::Unstartable, cause))
}

fn node(pod: &PodView) -> SmolStr {
    pod.node().cloned().unwrap_or_default()
}

/// What keeps a deleted pod from going.
fn hold(pod: &PodView) -> String {
    match (pod.metadata.deletion_grace_period_seconds, pod.metadata.finalizers.first()) {
        (Some(0), Some(finalizer)) => format!("it waits for the finalizer {finalizer}"),
        _ => format!("node {} is not ready, and cannot stop it", node(pod)),
    }
}
