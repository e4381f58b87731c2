//! The judgement on one pod, as a function of the books and the snapshot.

use std::collections::BTreeMap;

use flyball_api::{SmolStr, kinds::PodView};
use flyball_control_loop::{Change, Snapshot};
use itertools::Either;

use crate::{
    diagnosis::{Diagnosis, Misfit, Obstacle},
    filter::{self, Filters},
    ledger::{Host, Ledger},
    needs::Needs,
    preemption::{self, Budgets, Clearance},
    resident::Resident,
    score::{self, Contest},
    storage::{Pledges, Supply},
};

/// The search for nodes that fit ends when it has this many.
const SAMPLE: usize = 100;
/// For a pod with preferences of its own, which a small sample is likelier to miss.
const CHOOSY_SAMPLE: usize = 500;

/// What a decision reads. The ledger has seen every change that the snapshot holds.
#[derive(Clone, Copy)]
pub struct World<'a> {
    pub cluster: &'a Snapshot,
    pub ledger: &'a Ledger,
    pub pledges: &'a Pledges,
}

pub enum Decision<'a> {
    Bind(&'a Host),
    /// The pod goes here once its claims are bound.
    AwaitVolumes(&'a Host, Vec<Supply<'a>>),
    Preempt(Clearance<'a>, Diagnosis),
    Unschedulable(Diagnosis),
}

/// `kept` is the node that was chosen for the pod before its claims were bound.
pub fn decide<'a>(
    pod: &PodView,
    resident: &Resident,
    needs: &'a Needs,
    kept: Option<&str>,
    world: World<'a>,
    budgets: Budgets,
) -> Decision<'a> {
    let filters = Filters::new(needs, world);
    let fits = |host: &&Host| filters.admit(host, &[]);
    let nominated = needs.nomination.as_ref().and_then(|nomination| world.ledger.host(&nomination.node));
    let kept = kept.and_then(|node| world.ledger.host(node));
    let best = kept.into_iter().chain(nominated).find(fits).or_else(|| {
        let sample = if score::is_choosy(pod, resident) { CHOOSY_SAMPLE } else { SAMPLE };
        let hosts: Vec<_> = candidates(needs, world.ledger).filter(fits).take(sample).collect();
        hosts.get(Contest { pod, resident, hosts: &hosts, world }.winner()).copied()
    });
    match best {
        Some(host) if filters.storage.is_bound() => Decision::Bind(host),
        Some(host) => {
            Decision::AwaitVolumes(host, filters.storage.on(&host.node).flatten().flatten().collect())
        }
        None => {
            let hosts = nominated.into_iter().chain(candidates(needs, world.ledger));
            match needs.may_preempt.then(|| preemption::cheapest(hosts, &filters, budgets)).flatten() {
                Some(clearance) => Decision::Preempt(clearance, diagnose(&filters, world.ledger)),
                None => Decision::Unschedulable(diagnose(&filters, world.ledger)),
            }
        }
    }
}

/// Whether a pod with these needs could go to this host, by preemption if need be.
pub fn has_chance(needs: &Needs, host: &Host, world: World) -> bool {
    let lesser: Vec<_> = host.residents_below(needs.priority).take_while(|_| needs.may_preempt).collect();
    filter::admit_locally(needs, host, &lesser) && {
        let filters = Filters::new(needs, world);
        filters.admit(host, &[]) || (!lesser.is_empty() && filters.admit(host, &lesser))
    }
}

/// For each node, every reason why the pod cannot go there now. A node that fits has none.
///
/// The snapshot must hold pods, nodes, namespaces, claims, volumes and storage classes. The time
/// taken grows with the number of pods in it.
pub fn explain(cluster: &Snapshot, pod: &PodView) -> BTreeMap<SmolStr, Vec<Misfit>> {
    let mut ledger = Ledger::of(cluster);
    // A pod that has a node is not in its own way.
    ledger.track_pod(&Change { old: Some(pod), new: None });
    let needs = Needs::of(pod, &Resident::of(pod), &ledger);
    let pledges = Pledges::new();
    let filters = Filters::new(&needs, World { cluster, ledger: &ledger, pledges: &pledges });
    ledger.hosts().map(|host| (host.name().clone(), filters.misfits(host))).collect()
}

/// Every node, unless the pod names some, as those of a DaemonSet do.
fn candidates<'a>(needs: &'a Needs, ledger: &'a Ledger) -> impl Iterator<Item = &'a Host> {
    match needs.nodes.names() {
        Some(names) => Either::Left(names.into_iter().filter_map(|name| ledger.host(name))),
        None => Either::Right(ledger.hosts()),
    }
}

fn diagnose(filters: &Filters, ledger: &Ledger) -> Diagnosis {
    let mut diagnosis = Diagnosis::default();
    candidates(filters.needs, ledger).for_each(|host| diagnosis.add(1, filters.misfits(host)));
    diagnosis.add(ledger.node_count() - diagnosis.node_count, [Obstacle::NotSelected.into()]);
    diagnosis
}
