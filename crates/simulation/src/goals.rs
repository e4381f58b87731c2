//! The desired state, which a cluster must reach once the faults are over. Like the checks, the goals call
//! none of the code that they judge.

mod workloads;

use flyball_api::rollouts::AUTO_ROLLBACK;
use itertools::Itertools;
use serde_json::Value;

use crate::{
    Object, Simulation, State, Verdict,
    state::{
        BUDGETS, CLAIMS, LEASES, NODES, PODS, QUOTAS, SERVICES, VOLUMES, count, items, millis, number, text,
    },
};

pub fn add(simulation: Simulation) -> Simulation {
    simulation
        .goal("nodes are ready", nodes)
        .goal("deletions finish", deletions)
        .goal("pods that fit are running", pods)
        .goal("workloads are whole", workloads::check)
        .goal("claims are bound", claims)
        .goal("Services lead to their pods", services)
        .goal("quotas and budgets report the truth", reports)
}

fn nodes(state: &State) -> Verdict {
    for node in state.all(NODES) {
        require!(node.is("Ready"), "{node} is not ready");
        let lease = state.get(LEASES, "kube-node-lease", &node.meta.name);
        let mut holders = lease.into_iter().flat_map(|lease| &lease.meta.owner_references);
        require!(holders.any(|owner| owner.uid == node.meta.uid), "{node} has no Lease");
        let mut taints = items(&node["spec"]["taints"]).iter().map(|taint| text(&taint["key"]));
        let stale = taints
            .find(|key| key.starts_with("node.kubernetes.io/") && node["spec"]["unschedulable"] != true);
        require!(stale.is_none(), "{node} has the taint {}", stale.unwrap_or_default());
    }
    Ok(())
}

fn deletions(state: &State) -> Verdict {
    for object in state.everything() {
        let owners = &object.meta.owner_references;
        let is_abandoned =
            !owners.is_empty() && owners.iter().all(|owner| state.by_uid(&owner.uid).is_none());
        let is_in_use = || match object.resource.as_str() {
            CLAIMS => is_mounted(object, state),
            VOLUMES => object["status"]["phase"] == "Bound",
            _ => state.controlled(CLAIMS, object).any(|claim| is_mounted(claim, state)),
        };
        require!(
            !object.meta.is_deleting() || is_in_use(),
            "{object} is held by {:?}",
            object.meta.finalizers
        );
        require!(object.meta.is_deleting() || !is_abandoned, "{object} has outlived its owners");
    }
    Ok(())
}

fn is_mounted(claim: &Object, state: &State) -> bool {
    let mut staying = state.beside(PODS, claim).filter(|pod| !pod.meta.is_deleting());
    staying.any(|pod| claims_of(pod).contains(&claim.meta.name.as_str()))
}

fn pods(state: &State) -> Verdict {
    for pod in state.all(PODS).filter(|pod| pod.is_active()) {
        let has_constraints =
            ["affinity", "nodeSelector", "schedulingGates"].iter().any(|it| !pod["spec"][it].is_null());
        let claim = |name| state.get(CLAIMS, &pod.meta.namespace, name).filter(|it| !it.meta.is_deleting());
        let has_constraints = has_constraints || claims_of(pod).into_iter().any(|name| claim(name).is_none());
        if let Some(node) = pod.node() {
            let condition = if has_unmet_readiness_gate(pod, state) { "ContainersReady" } else { "Ready" };
            require!(pod.is(condition), "{pod} is not ready on {node}");
        } else if let Some(node) = state.all(NODES).find(|node| !has_constraints && fits(pod, node, state)) {
            return Err(format!("{pod} waits, and fits {node}"));
        }
    }
    Ok(())
}

/// Nothing here opens a readiness gate, and no rollback replaces a pod whose workload has orphaned it.
fn has_unmet_readiness_gate(pod: &Object, state: &State) -> bool {
    let is_its_workload = |app: &Object| pod.matches(&app["spec"]["selector"]["matchLabels"]);
    !pod["spec"]["readinessGates"].is_null() && !state.asking_for(AUTO_ROLLBACK).any(is_its_workload)
}

fn fits(pod: &Object, node: &Object, state: &State) -> bool {
    let together = || state.pods_on(node).chain([pod]);
    let has_room = |resource: &&str| {
        together().map(|pod| pod.request(resource)).sum::<i64>()
            <= millis(&node["status"]["allocatable"][resource])
    };
    ["cpu", "memory", "pods"].iter().all(has_room)
        && together().flat_map(Object::host_ports).all_unique()
        && items(&node["spec"]["taints"]).is_empty()
}

fn claims_of(pod: &Object) -> Vec<&str> {
    let volumes = items(&pod["spec"]["volumes"]).iter();
    volumes.filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str()).collect()
}

fn claims(state: &State) -> Verdict {
    for claim in state.all(CLAIMS).filter(|claim| claim["status"]["phase"] == "Pending") {
        let suits = |volume: &&Object| {
            volume["status"]["phase"] == "Available"
                && volume["spec"]["storageClassName"] == claim["spec"]["storageClassName"]
                && millis(&volume["spec"]["capacity"]["storage"])
                    >= millis(&claim["spec"]["resources"]["requests"]["storage"])
        };
        if let Some(volume) = state.all(VOLUMES).find(suits) {
            return Err(format!("{claim} waits, and {volume} is free"));
        }
    }
    for volume in state.all(VOLUMES) {
        let claim = state.by_uid(&text(&volume["spec"]["claimRef"]["uid"]).into());
        let is_used = claim.is_some_and(|it| {
            it["spec"]["volumeName"] == volume.meta.name.as_str() && it["status"]["phase"] == "Bound"
        });
        let phase = &volume["status"]["phase"];
        require!(
            is_used == (phase == "Bound") && phase != "Pending",
            "{volume} is {phase}, and its claim disagrees"
        );
    }
    Ok(())
}

fn services(state: &State) -> Verdict {
    for service in state.all(SERVICES) {
        let has_address = !items(&service["status"]["loadBalancer"]["ingress"]).is_empty();
        require!(
            has_address == (service["spec"]["type"] == "LoadBalancer"),
            "{service} has {}",
            service["status"]
        );
        if service["spec"]["selector"].is_null() {
            continue;
        }
        let pods = state
            .beside(PODS, service)
            .filter(|pod| pod.is_serving() && pod.matches(&service["spec"]["selector"]));
        let wanted = pods.map(|pod| text(&pod["status"]["podIP"])).sorted().collect_vec();
        let slices = state.controlled("endpointslices.discovery.k8s.io", service);
        let ready = slices
            .flat_map(|slice| items(&slice["endpoints"]))
            .filter(|it| it["conditions"]["ready"] == true);
        let listed = ready.map(|endpoint| text(&endpoint["addresses"][0])).sorted().collect_vec();
        require!(listed == wanted, "the slices of {service} list {listed:?}, and its pods are at {wanted:?}");
        let endpoints = state.get("endpoints", &service.meta.namespace, &service.meta.name);
        let subsets = items(endpoints.map_or(&Value::Null, |endpoints| &endpoints["subsets"])).iter();
        let listed =
            subsets.flat_map(|it| items(&it["addresses"])).map(|it| text(&it["ip"])).sorted().collect_vec();
        require!(
            listed == wanted,
            "the Endpoints of {service} list {listed:?}, and its pods are at {wanted:?}"
        );
    }
    Ok(())
}

fn reports(state: &State) -> Verdict {
    for quota in state.all(QUOTAS).filter(|quota| !quota["spec"]["hard"]["pods"].is_null()) {
        let (used, pods) = (
            &quota["status"]["used"]["pods"],
            count(state.beside(PODS, quota).filter(|pod| !pod.has_ended())),
        );
        require!(millis(used) == pods * 1000, "{quota} reports {used} pods, and there are {pods}");
    }
    for budget in state.all(BUDGETS) {
        let covered =
            state.beside(PODS, budget).filter(|pod| pod.matches(&budget["spec"]["selector"]["matchLabels"]));
        let (healthy, reported) =
            (count(covered.filter(|pod| pod.is_serving())), number(&budget["status"]["currentHealthy"]));
        require!(reported == healthy, "{budget} reports {reported} healthy pods, and there are {healthy}");
    }
    Ok(())
}
