//! Each workload has the pods that it asks for, from its latest template, and says so.

use flyball_api::rollouts::RESTARTED;
use itertools::Itertools;

use crate::{
    Object, State, Verdict,
    state::{DAEMON_SETS, DEPLOYMENTS, JOBS, NODES, PODS, REPLICA_SETS, STATEFUL_SETS, count, number},
};

pub fn check(state: &State) -> Verdict {
    for set in state.all(REPLICA_SETS) {
        has_pods(set, &active(state, set), number(&set["spec"]["replicas"]), "availableReplicas")?;
    }
    for deployment in state.all(DEPLOYMENTS).filter(|it| it["spec"]["paused"] != true) {
        let pods =
            state.controlled(REPLICA_SETS, deployment).flat_map(|set| active(state, set)).collect_vec();
        // A rollout cannot go on while a pod has no room.
        if pods.iter().all(|pod| pod.node().is_some()) {
            has_pods(deployment, &pods, number(&deployment["spec"]["replicas"]), "availableReplicas")?;
            is_rolled_out(deployment, &pods)?;
        }
    }
    for set in state.all(STATEFUL_SETS) {
        let (pods, replicas) = (active(state, set), number(&set["spec"]["replicas"]));
        has_pods(set, &pods, replicas, "availableReplicas")?;
        is_rolled_out(set, &pods)?;
        let name = |ordinal| format!("{}-{ordinal}", set.meta.name);
        let missing = (0..replicas).map(name).find(|name| pods.iter().all(|pod| pod.meta.name != name));
        require!(missing.is_none(), "{set} lacks {}", missing.unwrap_or_default());
    }
    for set in state.all(DAEMON_SETS) {
        let pods = active(state, set);
        has_pods(set, &pods, count(state.all(NODES)), "numberAvailable")?;
        is_rolled_out(set, &pods)?;
        require!(pods.iter().map(|pod| pod.node().ok_or(())).all_unique(), "{set} has two pods on one node");
    }
    state.all(JOBS).try_for_each(|job| has_finished(job, state))
}

fn active<'a>(state: &'a State, owner: &'a Object) -> Vec<&'a Object> {
    state.controlled(PODS, owner).filter(|pod| pod.is_active()).collect()
}

fn has_pods(owner: &Object, pods: &[&Object], wanted: i64, ready_field: &str) -> Verdict {
    let (status, ready) = (&owner["status"], count(pods.iter().filter(|pod| pod.is("Ready"))));
    require!(count(pods) == wanted, "{owner} has {} of its {wanted} pods", pods.len());
    let is_current =
        status["observedGeneration"] == owner.meta.generation && number(&status[ready_field]) == ready;
    require!(is_current, "{owner} has {ready} ready pods, and reports {status}");
    Ok(())
}

fn is_rolled_out(owner: &Object, pods: &[&Object]) -> Verdict {
    let image = &owner["spec"]["template"]["spec"]["containers"][0]["image"];
    let restart = owner["spec"]["template"]["metadata"]["annotations"][RESTARTED].as_str();
    if let Some(pod) = pods.iter().find(|pod| pod.meta.annotation(RESTARTED) != restart) {
        return Err(format!("{pod} of {owner} is from another restart than {restart:?}"));
    }
    match pods.iter().find(|pod| pod["spec"]["containers"][0]["image"] != *image) {
        Some(pod) => Err(format!("{pod} of {owner} does not run {image}")),
        None => Ok(()),
    }
}

fn has_finished(job: &Object, state: &State) -> Verdict {
    let (spec, status) = (&job["spec"], &job["status"]);
    let to_come = spec["completions"].as_i64().map_or(i64::MAX, |all| all - number(&status["succeeded"]));
    let unplaced = count(active(state, job).into_iter().filter(|pod| pod.node().is_none()));
    let awaits_room = unplaced > 0 && unplaced == to_come.min(number(&spec["parallelism"]));
    if spec["suspend"] == true || awaits_room {
        return Ok(());
    }
    require!(job.is("Complete") || job.is("Failed"), "{job} has not finished: {status}");
    require!(spec["ttlSecondsAfterFinished"].is_null(), "{job} has not expired");
    let is_exact = spec["completions"].is_null() || status["succeeded"] == spec["completions"];
    require!(
        is_exact || job.is("Failed"),
        "{job} is complete with {} of {}",
        status["succeeded"],
        spec["completions"]
    );
    match state.controlled(PODS, job).find(|pod| !pod.has_ended() || !pod.meta.finalizers.is_empty()) {
        Some(pod) => Err(format!("{job} has finished, and is not done with {pod}")),
        None => Ok(()),
    }
}
