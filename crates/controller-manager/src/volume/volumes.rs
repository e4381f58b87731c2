//! Keeps each volume's phase, reclaims it when its claim is gone, and holds a deleted one until then.

use flyball_api::{
    ObjectKey,
    kinds::{Node, PersistentVolume as Volume, PersistentVolumeClaim as Claim, VolumePhase},
    volumes::{
        BOUND_BY_CONTROLLER, LOCAL_NODE, LOCAL_PROVISIONER, LOCAL_ROOT, PROVISIONED_BY, is_reserved_for,
    },
    well_known::finalizers,
};
use flyball_control_loop::{Context, Controller, Index, Note, Outcome, Plan, Reason, Watches, Write};

use super::{claims::BY_CLAIM, local, remove_finalizer};

const NOTHING_RECLAIMS_IT: &str = "Nothing can carry out its reclaim policy, so its data is kept";

static BY_NODE: Index<Volume> =
    Index(|volume| Vec::from_iter(volume.metadata.label(LOCAL_NODE).map(Into::into)));

#[derive(Clone)]
pub struct Volumes;

#[derive(Debug)]
enum Why {
    Phase(VolumePhase),
    ClaimWentElsewhere,
    Reclaim,
    NotBound,
    Folder,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        let has_failed = matches!((self, outcome), (Self::Phase(VolumePhase::Failed), Outcome::Done(_)));
        has_failed.then(|| Note::warning("VolumeFailedDelete", NOTHING_RECLAIMS_IT))
    }
}

impl Controller for Volumes {
    const NAME: &'static str = "persistentvolume-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.plans::<Volume>();
        watches.on::<Claim>(|_, change, trigger| {
            let volumes = trigger.cluster.indexed(&BY_CLAIM, &change.latest().metadata.key().to_string());
            trigger.queue_all(volumes.into_iter().map(|volume| volume.metadata.key()));
        });
        watches.on::<Node>(|_, change, trigger| {
            if change.affects(|node| node.metadata.annotation(LOCAL_ROOT)) {
                let volumes = trigger.cluster.indexed(&BY_NODE, &change.latest().metadata.name);
                trigger.queue_all(volumes.into_iter().map(|volume| volume.metadata.key()));
            }
        });
    }

    fn plan(&mut self, key: &ObjectKey, Context { cluster, .. }: &Context) -> Plan {
        let Some(volume) = cluster.get::<Volume>(key) else { return Plan::idle() };
        let plan = Plan::about(volume);
        if let Some(write) = Write::update(volume, |volume| local::hold_for_agent(volume, cluster)) {
            return plan.with(write, Why::Folder);
        }
        let is_taken = volume.spec.claim_ref.as_ref().is_some_and(|reference| reference.uid.is_some());
        let claim = volume
            .claim()
            .and_then(|key| cluster.get::<Claim>(&key))
            .filter(|claim| is_reserved_for(volume, claim));
        let provisioner = volume.metadata.annotation(PROVISIONED_BY);
        let policy = volume.spec.persistent_volume_reclaim_policy.as_deref().unwrap_or("Retain");

        let phase = match claim.map(Claim::volume) {
            _ if !is_taken => VolumePhase::Available,
            Some(Some(bound)) if bound == *key => VolumePhase::Bound,
            // The claim's side of the binding is still to be written, unless the volume was deleted first.
            Some(None) if !volume.metadata.is_deleting() => return plan,
            Some(Some(_)) if provisioner.is_none() => {
                return plan.with(Write::update(volume, unbind), Why::ClaimWentElsewhere);
            }
            _ if policy == "Retain" || (policy == "Delete" && provisioner.is_some()) => VolumePhase::Released,
            _ => VolumePhase::Failed,
        };
        if phase != volume.status.phase {
            let message =
                if phase == VolumePhase::Failed { NOTHING_RECLAIMS_IT.into() } else { String::new() };
            plan.with(
                Write::update_status(volume, |volume| {
                    (volume.status.phase, volume.status.message) = (phase, message)
                }),
                Why::Phase(phase),
            )
        } else if volume.metadata.is_deleting() && phase != VolumePhase::Bound {
            plan.with(remove_finalizer(volume, finalizers::PV_PROTECTION), Why::NotBound)
        } else if phase == VolumePhase::Released
            && policy == "Delete"
            && provisioner == Some(LOCAL_PROVISIONER)
        {
            plan.with(Write::delete_if_unchanged(volume), Why::Reclaim)
        } else {
            plan
        }
    }
}

/// A `claimRef` that a user set stays, without the uid of the claim that was bound elsewhere.
fn unbind(volume: &mut Volume) {
    if volume.metadata.annotations.remove(BOUND_BY_CONTROLLER).is_some() {
        volume.spec.claim_ref = None;
    } else if let Some(reference) = &mut volume.spec.claim_ref {
        reference.uid = None;
    }
}
