//! Makes the claims behind a pod's `ephemeral` volumes. The pod owns them, so they go with it.

use flyball_api::{
    Meta, ObjectKey,
    kinds::{PersistentVolumeClaim as Claim, PodView, ResourceQuota},
};
use flyball_control_loop::{Context, Controller, Note, Outcome, Plan, Reason, Watches, Write};

use crate::workload::template;

#[derive(Clone)]
pub struct EphemeralClaims;

#[derive(Debug)]
enum Why {
    Missing,
    NameTaken(ObjectKey),
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::Missing, Outcome::Refused(error)) => Some(Note::warning("FailedBinding", error)),
            (Self::NameTaken(claim), _) => {
                Some(Note::warning("FailedBinding", format_args!("Claim {claim} was not made for this pod")))
            }
            _ => None,
        }
    }
}

impl Controller for EphemeralClaims {
    const NAME: &'static str = "ephemeral-volume-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.retries_on::<ResourceQuota>();
        watches.on::<PodView>(|_, change, trigger| {
            let has_some = |pod: &&PodView| pod.spec.volumes.iter().any(|volume| volume.ephemeral.is_some());
            trigger.queue_all(change.new.filter(has_some).map(|pod| pod.metadata.key()));
        });
        // A claim's name is its pod's and its volume's, joined by a hyphen.
        watches.on::<Claim>(|_, change, trigger| {
            let Some(Claim { metadata, .. }) = change.old.filter(|_| change.new.is_none()) else { return };
            trigger.queue_all(
                metadata
                    .name
                    .match_indices('-')
                    .map(|(end, _)| metadata.key().sibling(&metadata.name[..end])),
            );
        });
    }

    fn plan(&mut self, key: &ObjectKey, Context { cluster, .. }: &Context) -> Plan {
        let Some(pod) = cluster.get::<PodView>(key).filter(|pod| pod.is_active()) else {
            return Plan::idle();
        };
        let mut plan = Plan::about(pod);
        for volume in &pod.spec.volumes {
            let wanted = volume.ephemeral.as_ref().and_then(|source| source.volume_claim_template.as_ref());
            let Some((wanted, key)) = wanted.zip(volume.claim(&pod.metadata)) else { continue };
            match cluster.get::<Claim>(&key) {
                Some(claim) if claim.metadata.is_controlled_by(&pod.metadata) => {}
                Some(_) => plan.wait(Why::NameTaken(key)),
                None => {
                    let metadata = Meta { name: key.name, ..template::metadata(wanted.metadata.as_ref()) };
                    plan.write(
                        Write::create_for(
                            pod,
                            Claim { metadata, spec: wanted.spec.clone(), ..Claim::default() },
                        ),
                        Why::Missing,
                    );
                }
            }
        }
        plan
    }
}
