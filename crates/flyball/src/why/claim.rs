//! Claims that have no volume, on their own and as the reason that a pod waits.

use flyball_api::{
    Kind, ObjectKey,
    kinds::{BindingMode, ClaimPhase, PersistentVolume, PersistentVolumeClaim as Claim, StorageClass},
    volumes::{self, LOCAL_PROVISIONER, SELECTED_NODE},
};

use super::{
    Evidence, Finding, Gap, daemons, deletion,
    finding::or_gap,
    pod::{self, PodState},
    references, words,
};

pub fn judge(evidence: &Evidence, claim: &Claim) -> Finding {
    match standing(evidence, claim) {
        Standing::Bound => Finding::state(
            true,
            format!("it is bound to {}", claim.spec.volume_name.as_deref().unwrap_or_default()),
        ),
        Standing::Faulty(finding) => finding,
        Standing::AwaitsPod => {
            let key = claim.metadata.key();
            let unplaced = evidence.list::<PodState>(&key.namespace, |all| all.fields("spec.nodeName="));
            let users =
                unplaced.map(|pods| pod::faults(evidence, pods.into_iter().filter(|pod| uses(pod, &key))));
            Finding::state(true, "it gets its volume once a pod that uses it has a node")
                .because(or_gap(users))
        }
    }
}

/// The faults of a pod's claims. One that only waits for the pod has none.
pub fn of_pod(evidence: &Evidence, pod: &PodState) -> Vec<Finding> {
    let mut findings = Vec::new();
    for volume in &pod.spec.volumes {
        let Some(key) = volume.claim(&pod.metadata) else { continue };
        findings.extend(or_gap(fault(evidence, &key, &volume.name)));
    }
    findings
}

/// The fault of the claim that a pod's volume names.
pub fn fault(evidence: &Evidence, key: &ObjectKey, volume: &str) -> Result<Option<Finding>, Gap> {
    Ok(match evidence.get::<Claim>(key)? {
        None => Some(references::missing(Claim::resource(), key, &format!("volume {volume}"))),
        Some(claim) if claim.metadata.is_deleting() => {
            Some(deletion::judge(evidence, Claim::resource(), &claim.metadata))
        }
        Some(claim) => match standing(evidence, claim) {
            Standing::Faulty(finding) => Some(finding.of::<Claim>(&claim.metadata)),
            Standing::Bound | Standing::AwaitsPod => None,
        },
    })
}

pub fn uses(pod: &PodState, claim: &ObjectKey) -> bool {
    pod.spec.volumes.iter().any(|volume| volume.claim(&pod.metadata).as_ref() == Some(claim))
}

enum Standing {
    Bound,
    AwaitsPod,
    Faulty(Finding),
}

fn standing(evidence: &Evidence, claim: &Claim) -> Standing {
    let causes = match (claim.status.phase, claim.volume()) {
        (ClaimPhase::Bound, _) => return Standing::Bound,
        (_, Some(volume)) => or_gap(named_volume(evidence, claim, &volume)),
        (_, None) => match class_of(evidence, claim) {
            Ok(Some(class))
                if class.volume_binding_mode == BindingMode::WaitForFirstConsumer
                    && claim.metadata.annotation(SELECTED_NODE).is_none() =>
            {
                return Standing::AwaitsPod;
            }
            Ok(Some(class)) if class.provisions() => or_gap(unprovisioned(evidence, claim, class)),
            Ok(None) if !claim.class().is_empty() => {
                let key = ObjectKey::cluster_wide(claim.class());
                vec![references::missing(StorageClass::resource(), &key, "the claim")]
            }
            Ok(_) => or_gap(no_match(evidence, claim)),
            // It may be waiting for its pod, which is no fault.
            Err(gap) => {
                return Standing::Faulty(
                    Finding::state(true, "it has no volume yet").because([Finding::from(gap)]),
                );
            }
        },
    };
    let summary = match claim.status.phase {
        ClaimPhase::Lost => "it has lost its volume".into(),
        _ => format!("it has no volume for its {}", claim.request()),
    };
    Standing::Faulty(Finding::state(false, summary).because(causes))
}

fn class_of<'a>(evidence: &'a Evidence, claim: &Claim) -> Result<Option<&'a StorageClass>, Gap> {
    match claim.class() {
        "" => Ok(None),
        class => evidence.get(&ObjectKey::cluster_wide(class)),
    }
}

fn named_volume(evidence: &Evidence, claim: &Claim, key: &ObjectKey) -> Result<Option<Finding>, Gap> {
    let Some(volume) = evidence.get::<PersistentVolume>(key)? else {
        return Ok(Some(references::missing(PersistentVolume::resource(), key, "the claim")));
    };
    let finding = match volume.claim() {
        _ if volumes::is_reserved_for(volume, claim) => return Ok(daemons::no_controller_manager(evidence)),
        Some(other) => {
            Finding::fault("VolumeTaken", format!("it belongs to the claim {other}, past or present"))
                .fix("use another volume, or remove this one's spec.claimRef")
        }
        None if volumes::satisfies(volume, claim) => return Ok(daemons::no_controller_manager(evidence)),
        None => Finding::fault(
            "VolumeUnfit",
            format!("it offers {}, and the claim asks {}", offer(volume), wish(claim)),
        )
        .fix("make the claim again, with the volume's size, class and modes"),
    };
    Ok(Some(finding.of::<PersistentVolume>(&volume.metadata)))
}

fn unprovisioned(evidence: &Evidence, claim: &Claim, class: &StorageClass) -> Result<Option<Finding>, Gap> {
    let refusal =
        evidence.latest_event(&claim.metadata, Default::default(), |event| event.type_ == "Warning")?;
    let provisioner = &class.provisioner;
    if refusal.is_none() && provisioner == LOCAL_PROVISIONER {
        return Ok(daemons::no_controller_manager(evidence));
    }
    let finding = Finding::fault("NotProvisioned", format!("its provisioner {provisioner} has not made one"))
        .quoting(refusal.map_or("", |event| event.message.as_str()))
        .fix(format!("check that {provisioner} runs and can serve the claim, or use another class"));
    Ok(Some(finding.of::<StorageClass>(&class.metadata)))
}

fn no_match(evidence: &Evidence, claim: &Claim) -> Result<Option<Finding>, Gap> {
    let mut free = evidence.list::<PersistentVolume>("", |all| all)?;
    free.retain(|volume| volumes::is_free(volume));
    if free.iter().any(|volume| volumes::is_candidate(volume, claim)) {
        return Ok(daemons::no_controller_manager(evidence));
    }
    let offers = free.iter().map(|volume| format!("{} ({})", volume.metadata.name, offer(volume)));
    let offers = if free.is_empty() { "none".into() } else { words::some_of(offers) };
    let summary =
        format!("nothing provisions its class, and no volume offers {}; free volumes: {offers}", wish(claim));
    let fix = "create a PersistentVolume that fits, or use a class that provisions";
    Ok(Some(Finding::fault("NoVolume", summary).fix(fix)))
}

fn offer(volume: &PersistentVolume) -> String {
    let modes = volume.spec.access_modes.as_deref().unwrap_or_default().join("+");
    format!("{} {modes} of class {:?}", volume.capacity(), volume.class())
}

fn wish(claim: &Claim) -> String {
    let modes = claim.spec.access_modes.as_deref().unwrap_or_default().join("+");
    format!("{} {modes} of class {:?}", claim.request(), claim.class())
}
