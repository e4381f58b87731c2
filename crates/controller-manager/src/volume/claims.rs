//! Finds or provisions a volume for each claim, and keeps a deleted claim for as long as a pod uses it.

mod provision;

use std::collections::BTreeMap;

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::{
        BindingMode, ClaimPhase, ClaimStatus, Node, PersistentVolume as Volume,
        PersistentVolumeClaim as Claim, PodView, StorageClass,
    },
    volumes::{
        self, BETA_STORAGE_PROVISIONER, BIND_COMPLETED, BOUND_BY_CONTROLLER, LOCAL_PROVISIONER,
        SELECTED_NODE, STORAGE_PROVISIONER,
    },
    well_known::{annotations, finalizers},
};
use flyball_control_loop::{
    Context, Controller, Index, Note, Outcome, Plan, Reason, Snapshot, Trigger, Watches, Write,
};

use self::provision::provision;
use super::remove_finalizer;

/// Tells an external provisioner that a claim is meant for it.
const PROVISIONER: [&str; 2] = [STORAGE_PROVISIONER, BETA_STORAGE_PROVISIONER];

static UNBOUND_BY_CLASS: Index<Claim> =
    Index(|claim| Vec::from_iter(claim.volume().is_none().then(|| claim.class().into())));
static BY_VOLUME: Index<Claim> = Index(|claim| Vec::from_iter(claim.volume().map(|volume| volume.name)));
static FREE_BY_CLASS: Index<Volume> =
    Index(|volume| Vec::from_iter(volumes::is_free(volume).then(|| volume.class().into())));
pub(super) static BY_CLAIM: Index<Volume> =
    Index(|volume| Vec::from_iter(volume.claim().map(|claim| claim.to_string().into())));
pub(super) static USERS: Index<PodView> =
    Index(|pod| in_use_by(pod).map(|claim| claim.to_string().into()).collect());

#[derive(Clone, Default)]
pub struct Claims {
    /// Free volumes that a plan in flight is binding, each with its claim.
    reserved: BTreeMap<SmolStr, ObjectKey>,
}

#[derive(Debug)]
enum Why {
    Bind,
    Status,
    Lost(&'static str),
    DefaultClass,
    Provision,
    SelectedNodeGone,
    NoLongerUsed,
    InUse,
    AwaitsConsumer,
    AwaitsProvisioner(SmolStr),
    Unsatisfied(&'static str, String),
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        Some(match (self, outcome) {
            (Self::Provision, Outcome::Done(volume)) => {
                Note::normal("ProvisioningSucceeded", format_args!("Provisioned volume {volume}"))
            }
            (Self::Provision, Outcome::Refused(error)) => Note::warning("ProvisioningFailed", error),
            (Self::Lost(why), Outcome::Done(_)) => Note::warning("ClaimLost", why),
            (Self::AwaitsConsumer, _) => {
                Note::normal("WaitForFirstConsumer", "The volume is chosen once a pod needs it")
            }
            (Self::AwaitsProvisioner(name), _) => {
                Note::normal("ExternalProvisioning", format_args!("Waiting for {name} to make a volume"))
            }
            (Self::Unsatisfied(reason, why), _) => Note::warning(reason, why),
            _ => return None,
        })
    }
}

impl Controller for Claims {
    const NAME: &'static str = "persistentvolume-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Claim>();
        watches.reads::<Node>();
        watches.on::<Volume>(|_, change, trigger| {
            trigger.queue_all(change.states().filter_map(Volume::claim));
            queue_indexed(&BY_VOLUME, &change.latest().metadata.name, trigger);
            if let Some(free) = change.new.filter(|volume| volumes::is_free(volume)) {
                queue_indexed(&UNBOUND_BY_CLASS, free.class(), trigger);
            }
        });
        watches.on::<StorageClass>(|_, change, trigger| {
            queue_indexed(&UNBOUND_BY_CLASS, &change.latest().metadata.name, trigger);
            queue_indexed(&UNBOUND_BY_CLASS, "", trigger);
        });
        watches.on::<PodView>(|_, change, trigger| {
            if change.affects(|pod| in_use_by(pod).count()) {
                trigger.queue_all(change.old.into_iter().flat_map(in_use_by));
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, Context { cluster, .. }: &Context) -> Plan {
        let Some(claim) = cluster.get::<Claim>(key) else { return Plan::idle() };
        let mut plan = Plan::about(claim);
        match claim.volume() {
            _ if claim.metadata.is_deleting() && cluster.indexed(&USERS, &key.to_string()).is_empty() => {
                plan.write(remove_finalizer(claim, finalizers::PVC_PROTECTION), Why::NoLongerUsed);
            }
            _ if claim.metadata.is_deleting() => plan.wait(Why::InUse),
            Some(volume) => follow(claim, cluster.get(&volume), &mut plan),
            None => self.find_volume(claim, cluster, &mut plan),
        }
        plan
    }

    fn settled(&mut self, key: &ObjectKey, trigger: &mut Trigger<ObjectKey>) {
        for (name, _) in self.reserved.extract_if(.., |_, claim| claim == key) {
            let volume = trigger.cluster.get::<Volume>(&ObjectKey::cluster_wide(name));
            if let Some(still_free) = volume.filter(|volume| volumes::is_free(volume)) {
                let others = trigger.cluster.indexed(&UNBOUND_BY_CLASS, still_free.class()).into_iter();
                trigger.queue_all(others.map(|claim| claim.metadata.key()).filter(|other| other != key));
            }
        }
    }
}

impl Claims {
    /// For a claim that names no volume.
    fn find_volume(&mut self, claim: &Claim, cluster: &Snapshot, plan: &mut Plan) {
        let mut reserved = cluster.indexed(&BY_CLAIM, &claim.metadata.key().to_string()).into_iter();
        if let Some(volume) = reserved.find(|volume| volumes::is_prebound_to(volume, claim)) {
            return bind(claim, volume, plan);
        }
        let class = cluster.get::<StorageClass>(&ObjectKey::cluster_wide(claim.class()));
        let awaits_consumer =
            class.is_some_and(|class| class.volume_binding_mode == BindingMode::WaitForFirstConsumer);
        if awaits_consumer && claim.metadata.annotation(SELECTED_NODE).is_none() {
            return plan.wait(Why::AwaitsConsumer);
        }

        let free = cluster.indexed(&FREE_BY_CLASS, claim.class()).into_iter().filter(|_| !awaits_consumer);
        let candidates = free.filter(|volume| {
            volumes::is_candidate(volume, claim) && !self.reserved.contains_key(&volume.metadata.name)
        });
        match (candidates.min_by_key(|volume| volumes::best_fit_key(volume)), class) {
            (Some(volume), _) => {
                self.reserved.insert(volume.metadata.name.clone(), claim.metadata.key());
                bind(claim, volume, plan);
            }
            (None, Some(class)) if class.provisioner == LOCAL_PROVISIONER => {
                provision(claim, class, cluster, plan)
            }
            (None, Some(class)) if class.provisions() => {
                let order = PROVISIONER.map(|key| (key.into(), class.provisioner.to_string()));
                match Write::update(claim, |claim| claim.metadata.annotations.extend(order)) {
                    None => plan.wait(Why::AwaitsProvisioner(class.provisioner.clone())),
                    write => plan.write(write, Why::AwaitsProvisioner(class.provisioner.clone())),
                }
            }
            (None, None) if !claim.class().is_empty() => {
                plan.wait(Why::Unsatisfied(
                    "ProvisioningFailed",
                    format!("There is no StorageClass {:?}, and no volume fits", claim.class()),
                ));
            }
            (None, _) => match default_class(cluster)
                .filter(|_| claim.spec.storage_class_name.is_none() && claim.class().is_empty())
            {
                Some(class) => plan.write(
                    Write::update(claim, |claim| claim.spec.storage_class_name = Some(class)),
                    Why::DefaultClass,
                ),
                None => plan.wait(Why::Unsatisfied(
                    "FailedBinding",
                    "No available volume fits, and nothing provisions one".into(),
                )),
            },
        }
    }
}

/// The claims that a pod keeps from being deleted. An unscheduled pod keeps none, since it cannot start with a
/// deleted claim. A pod that its node has stopped does not keep the claims that it may itself be waiting for:
/// its ephemeral ones, and in a foreground deletion all of them, since a StatefulSet's surplus pod can own its
/// claims.
fn in_use_by(pod: &PodView) -> impl Iterator<Item = ObjectKey> {
    let is_let_go = pod.metadata.deletion_grace_period_seconds == Some(0);
    let awaits_dependents = pod.metadata.has_finalizer(finalizers::FOREGROUND);
    let volumes = pod.spec.volumes.iter();
    volumes
        .filter(move |volume| {
            pod.node().is_some() && !(is_let_go && (awaits_dependents || volume.ephemeral.is_some()))
        })
        .filter_map(move |volume| volume.claim(&pod.metadata))
}

/// For a claim that names its volume.
fn follow(claim: &Claim, volume: Option<&Volume>, plan: &mut Plan) {
    let was_bound = claim.metadata.annotation(BIND_COMPLETED).is_some();
    let obstacle = match volume {
        None => "Its volume does not exist",
        Some(volume) if volumes::is_reserved_for(volume, claim) => return bind(claim, volume, plan),
        Some(volume) if volume.spec.claim_ref.is_some() => "Its volume belongs to another claim",
        Some(volume) if was_bound || volumes::satisfies(volume, claim) => return bind(claim, volume, plan),
        Some(_) => "Its volume is too small, or of another class, mode or access",
    };
    if was_bound {
        plan.write(
            Write::update_status(claim, |claim| claim.status.phase = ClaimPhase::Lost),
            Why::Lost(obstacle),
        );
    } else {
        plan.wait(Why::Unsatisfied("FailedBinding", obstacle.into()));
    }
}

/// Takes whichever steps of a binding are still to be taken.
fn bind(claim: &Claim, volume: &Volume, plan: &mut Plan) {
    let pointed_at = volume.spec.claim_ref.as_ref().and_then(|reference| reference.uid.as_deref());
    if pointed_at != Some(claim.metadata.uid.as_str()) {
        plan.write(
            Write::update(volume, |volume| volumes::reserve(volume, claim))
                .map(|write| write.while_alive(claim)),
            Why::Bind,
        );
        plan.then();
    }
    let point_back = Write::update(claim, |claim| {
        if claim.spec.volume_name.replace(volume.metadata.name.to_string()).is_none() {
            claim.metadata.annotations.insert(BOUND_BY_CONTROLLER.into(), "yes".into());
        }
        claim.metadata.annotations.insert(BIND_COMPLETED.into(), "yes".into());
    });
    if point_back.is_some() {
        plan.write(point_back, Why::Bind);
    } else if claim.status.phase != ClaimPhase::Bound {
        // From here on the capacity is a resizer's to report.
        let status = ClaimStatus {
            phase: ClaimPhase::Bound,
            access_modes: volume.spec.access_modes.clone().unwrap_or_default(),
            capacity: [("storage", volume.capacity())].into_iter().collect(),
            ..claim.status.clone()
        };
        plan.write(Write::update_status(claim, |claim| claim.status = status), Why::Status);
    }
}

/// For a claim that was made before there was a default class. Of several, the newest counts.
fn default_class(cluster: &Snapshot) -> Option<String> {
    let defaults = cluster
        .all::<StorageClass>()
        .filter(|class| class.metadata.annotation(annotations::DEFAULT_STORAGE_CLASS) == Some("true"));
    defaults
        .max_by_key(|class| class.metadata.creation_timestamp)
        .map(|class| class.metadata.name.to_string())
}

fn queue_indexed(index: &'static Index<Claim>, term: &str, trigger: &mut Trigger<ObjectKey>) {
    trigger.queue_all(trigger.cluster.indexed(index, term).into_iter().map(|claim| claim.metadata.key()));
}
