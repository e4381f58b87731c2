//! Each check is shown a history that is fine up to its last commit, which it must refuse.

mod rollouts;

use flyball_api::{Meta, Revision};
use flyball_controller_manager::LEASE;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::{Author, Commit, Object, Simulation, State, simulation::Check, state::*};

/// Puts each commit to one of the checks. An object's name is also its uid.
struct History {
    check: Check,
    state: State,
    revision: u64,
    author: Option<Author>,
    verdicts: Vec<Result<(), String>>,
}

impl History {
    fn judged_by(name: &str) -> Self {
        let Simulation { checks, debts, .. } = Simulation::new();
        let (_, check) = checks.into_iter().chain(debts).find(|(known, _)| *known == name).unwrap();
        Self { check, state: State::default(), revision: 0, author: None, verdicts: Vec::new() }
    }

    fn by_leader(self, name: &str, term: Option<u64>) -> Self {
        Self { author: Some(Author { name: name.into(), lease: Some(LEASE.into()), term }), ..self }
    }

    fn by_controller(self) -> Self {
        self.by_leader("manager", None)
    }

    fn by_other(self) -> Self {
        Self { author: None, ..self }
    }

    fn put(self, resource: &str, name: &str, body: Value) -> Self {
        let written: Meta =
            serde_json::from_value(body.get("metadata").cloned().unwrap_or(json!({}))).unwrap();
        let meta =
            Meta { name: name.into(), uid: name.into(), revision: Revision(self.revision + 1), ..written };
        self.commit(resource, name, Some(Object { resource: resource.into(), meta, body }))
    }

    fn remove(self, resource: &str, name: &str) -> Self {
        self.commit(resource, name, None)
    }

    fn commit(mut self, resource: &str, name: &str, object: Option<Object>) -> Self {
        self.revision += 1;
        let changes = vec![self.state.set(resource, flyball_api::ObjectKey::cluster_wide(name), object)];
        let commit = Commit {
            revision: self.revision,
            time: Timestamp::UNIX_EPOCH,
            author: self.author.clone(),
            changes,
        };
        self.verdicts.push((self.check)(&commit, &self.state));
        self
    }

    #[track_caller]
    fn ends_badly(mut self, why: &str) {
        assert_eq!(self.verdicts.pop(), Some(Err(why.into())));
        assert_eq!(self.verdicts.into_iter().find(Result::is_err), None);
    }
}

fn owned_by(kind: &str, name: &str) -> Value {
    json!({"metadata": {"ownerReferences": [{"kind": kind, "name": name, "uid": name, "controller": true}]}})
}

fn with(mut object: Value, pointer: &str, value: Value) -> Value {
    *pointer.split('.').fold(&mut object, |inner, field| &mut inner[field]) = value;
    object
}

fn deleting(object: Value) -> Value {
    with(object, "metadata.deletionTimestamp", json!("2030-01-01T00:00:00Z"))
}

fn pod_on_node(cpu: &str) -> Value {
    json!({"spec": {"nodeName": "n", "containers": [{"resources": {"requests": {"cpu": cpu}}}]}})
}

#[test]
fn writes_from_old_terms() {
    let held = |holder: &str, time: u8| json!({"spec": {"holderIdentity": holder, "acquireTime": time}});
    let elected = || {
        let history = History::judged_by("no write from an old term").put(LEASES, LEASE, held("a", 1));
        history.put(LEASES, LEASE, held("a", 1)).by_leader("a", Some(1)).put(PODS, "p", json!({})).by_other()
    };
    let write = |history: History, term| history.by_leader("a", term).remove(PODS, "p");
    write(elected().put(LEASES, LEASE, held("b", 2)), Some(1))
        .ends_badly("a wrote for term 1 in term 4 of b");
    write(elected().put(LEASES, LEASE, held("a", 2)), Some(1))
        .ends_badly("a wrote for term 1 in term 4 of a");
    write(elected(), None).ends_badly("a wrote for no term in term 1 of a");
    write(elected().put(LEASES, LEASE, held("", 1)), Some(1))
        .ends_badly("a wrote while nobody held kube-controller-manager");
}

#[test]
fn overcommitted_nodes() {
    let node = json!({"status": {"allocatable": {"cpu": "2", "pods": "3"}}});
    let half_full = || {
        History::judged_by("no node is overcommitted")
            .put(NODES, "n", node.clone())
            .put(PODS, "ended", with(pod_on_node("2"), "status.phase", json!("Failed")))
            .put(PODS, "going", deleting(pod_on_node("1")))
    };
    half_full()
        .put(PODS, "p", pod_on_node("1001m"))
        .ends_badly("nodes/n has 2000m of cpu, and its pods ask for 2001m");
    let listener = with(pod_on_node("0"), "spec.containers", json!([{"ports": [{"hostPort": 80}]}]));
    half_full()
        .put(PODS, "a", listener.clone())
        .put(PODS, "b", listener)
        .ends_badly("two pods on nodes/n have host port 80");
}

#[test]
fn exceeded_quotas() {
    let limited = |hard| {
        History::judged_by("no quota is exceeded").put(PODS, "a", pod_on_node("2")).put(
            QUOTAS,
            "q",
            json!({"spec": {"hard": hard}}),
        )
    };
    limited(json!({"requests.cpu": "1"}))
        .put(PODS, "free", pod_on_node("0"))
        .put(PODS, "b", pod_on_node("1"))
        .ends_badly(r#"pods/b takes requests.cpu to 3000m, and resourcequotas/q allows "1""#);
    limited(json!({"services": "1"}))
        .put(SERVICES, "s", json!({}))
        .put(SERVICES, "t", json!({}))
        .ends_badly(r#"services/t takes services to 2000m, and resourcequotas/q allows "1""#);
}

#[test]
fn exceeded_budgets() {
    let budget = json!({"spec": {"minAvailable": 1, "selector": {"matchLabels": {}}}});
    let ready = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    let evicted = deleting(
        json!({"status": {"conditions": [{"type": "DisruptionTarget", "reason": "EvictionByEvictionAPI"}]}}),
    );
    let counted = || {
        let pods = History::judged_by("no budget is exceeded").put(PODS, "a", ready.clone()).put(
            PODS,
            "b",
            ready.clone(),
        );
        pods.put(BUDGETS, "x", budget.clone()).by_controller().put(BUDGETS, "x", budget.clone())
    };
    let why = "pods/b was evicted, and poddisruptionbudgets/x needs 1 pods and has 0";
    counted().put(PODS, "a", evicted.clone()).put(PODS, "b", evicted.clone()).ends_badly(why);
    // The second count cannot have missed the loss.
    let recounted =
        counted().remove(PODS, "a").put(BUDGETS, "x", budget.clone()).put(BUDGETS, "x", budget.clone());
    recounted.put(PODS, "b", evicted).ends_badly(why);
}

#[test]
fn ordinals_held_twice() {
    let member =
        with(owned_by("StatefulSet", "db"), "metadata.labels", json!({"apps.kubernetes.io/pod-index": "0"}));
    let member = with(member, "spec.nodeName", json!("n"));
    let running = || {
        History::judged_by("no two pods of one ordinal").put(STATEFUL_SETS, "db", json!({})).put(
            PODS,
            "db-0",
            member.clone(),
        )
    };
    running().put(PODS, "twin", member.clone()).ends_badly("statefulsets/db has two pods of ordinal 0");
    let replaced = running().remove(PODS, "db-0").by_controller().put(PODS, "db-0", member.clone());
    replaced
        .remove(PODS, "db-0")
        .ends_badly("kube-controller-manager freed the name of pods/db-0, which may still run on n");
}

#[test]
fn pods_too_many() {
    let set = |generation: u8, replicas: u8, seen: u8| json!({"metadata": {"generation": generation}, "spec": {"replicas": replicas}, "status": {"observedGeneration": seen}});
    let pod = owned_by("ReplicaSet", "r");
    let scaled_down = History::judged_by("no pod too many").put(REPLICA_SETS, "r", set(1, 2, 1)).put(
        REPLICA_SETS,
        "r",
        set(2, 1, 1),
    );
    let behind =
        scaled_down.by_controller().put(PODS, "a", pod.clone()).put(PODS, "b", pod.clone()).remove(PODS, "b");
    behind
        .put(REPLICA_SETS, "r", set(2, 1, 2))
        .put(PODS, "c", pod)
        .ends_badly("pods/c is one more than the 1 that replicasets/r asks for");

    let pod = with(
        owned_by("Job", "j"),
        "metadata.labels",
        json!({"batch.kubernetes.io/job-completion-index": "1"}),
    );
    let job = History::judged_by("no pod too many").put(JOBS, "j", json!({"spec": {"parallelism": 2}}));
    job.by_controller()
        .put(PODS, "a", pod.clone())
        .put(PODS, "b", pod)
        .ends_badly("jobs/j has two pods for index 1");
}

#[test]
fn job_pods_counted_twice() {
    let job = |succeeded: u8, listed: &[&str]| json!({"status": {"succeeded": succeeded, "uncountedTerminatedPods": {"succeeded": listed}}});
    let listed = || {
        History::judged_by("no Job pod is counted twice")
            .put(JOBS, "j", job(0, &[]))
            .put(PODS, "a", with(owned_by("Job", "j"), "status.phase", json!("Succeeded")))
            .put(JOBS, "j", job(0, &["a"]))
    };
    listed()
        .put(JOBS, "j", job(1, &[]))
        .put(JOBS, "j", job(1, &["a"]))
        .ends_badly("jobs/j lists pod a, which it has counted already");
    listed().put(JOBS, "j", job(2, &[])).ends_badly(r#"jobs/j counts 2 more succeeded for the pods ["a"]"#);
    listed().put(JOBS, "j", job(0, &["a", "a"])).ends_badly("jobs/j counts 2 successes, and had 1");
    let both = with(job(0, &["a"]), "status.uncountedTerminatedPods.failed", json!(["a"]));
    listed().put(JOBS, "j", both).ends_badly("jobs/j counts 1 and 1 of its 1 pods");
}

#[test]
fn volumes_given_twice() {
    let (claim, volume) =
        (json!({"spec": {"volumeName": "v"}}), |uid: &str| json!({"spec": {"claimRef": {"uid": uid}}}));
    let bound = || {
        History::judged_by("no volume is given twice").put(VOLUMES, "v", volume("a")).put(
            CLAIMS,
            "a",
            claim.clone(),
        )
    };
    bound()
        .put(CLAIMS, "b", claim.clone())
        .ends_badly(r#"both persistentvolumeclaims/a and persistentvolumeclaims/b have "v""#);
    bound()
        .put(VOLUMES, "v", volume("b"))
        .ends_badly("persistentvolumes/v was taken from persistentvolumeclaims/a");
}

#[test]
fn addresses_given_twice() {
    for (resource, field, value, shown) in [
        (SERVICES, "spec.clusterIPs", json!(["10.0.0.1"]), r#""10.0.0.1""#),
        (SERVICES, "spec.ports", json!([{"nodePort": 30000}]), "30000"),
        (SERVICES, "status.loadBalancer.ingress", json!([{"ip": "10.0.0.1"}]), r#""10.0.0.1""#),
        (NODES, "spec.podCIDR", json!("10.0.0.0/24"), r#""10.0.0.0/24""#),
        (PODS, "status.podIP", json!("10.0.0.1"), r#""10.0.0.1""#),
    ] {
        let holder = with(json!({}), field, value);
        let freed = History::judged_by("no address is given twice")
            .put(resource, "x", holder.clone())
            .remove(resource, "x");
        let twice = freed.put(resource, "a", holder.clone()).put(resource, "b", holder);
        twice.ends_badly(&format!("both {resource}/a and {resource}/b have {shown}"));
    }
}

#[test]
fn deletions_under_living_owners() {
    let family = || {
        History::judged_by("nothing is deleted that has a living owner")
            .put(SERVICES, "s", json!({}))
            .put(CLAIMS, "kept", owned_by("Service", "s"))
            .put(CLAIMS, "abandoned", owned_by("Service", "gone"))
            .by_controller()
            .remove(CLAIMS, "abandoned")
    };
    family()
        .put(CLAIMS, "kept", deleting(owned_by("Service", "s")))
        .ends_badly("persistentvolumeclaims/kept belongs to services/s");
    family().remove(SERVICES, "s").ends_badly("services/s has no owner to lose");
}

#[test]
fn dependents_of_departed_owners() {
    let pod = owned_by("ReplicaSet", "r");
    let set = || {
        let set = History::judged_by("nothing is made or adopted for a departed owner").put(
            REPLICA_SETS,
            "r",
            json!({}),
        );
        set.by_controller().put(PODS, "early", pod.clone()).put(PODS, "orphan", json!({}))
    };
    set()
        .remove(REPLICA_SETS, "r")
        .put(PODS, "late", pod.clone())
        .ends_badly("pods/late was given to ReplicaSet r");
    set()
        .put(REPLICA_SETS, "r", deleting(json!({})))
        .put(PODS, "orphan", pod.clone())
        .ends_badly("pods/orphan was given to ReplicaSet r");
}
