//! Claims, on their own and as the reason that a pod waits.

use flyball_api::{
    Kind, Meta, ObjectKey,
    kinds::{
        BindingMode, ClaimPhase, PersistentVolume, PersistentVolumeClaim as Claim, Phase, PodView,
        StorageClass,
    },
    references::{ClaimReference, required_claims, required_claims_of_template},
    volumes::{self, LOCAL_PROVISIONER, SELECTED_NODE},
};
use k8s_openapi::api::core::v1::PodSpec;

use crate::{
    Evidence, Finding, ReadError, daemons, deletion, finding::or_unknown, pod, references, volume, wording,
};

pub fn diagnose(evidence: &Evidence, claim: &Claim) -> Finding {
    match claim_state(evidence, claim) {
        ClaimState::Bound => {
            let summary = format!("it is bound to {}", claim.spec.volume_name.as_deref().unwrap_or_default());
            let mounts = or_unknown(failed_mounts(evidence, &claim.metadata.key()));
            Finding::state(true, summary)
                .because(bound_volume(evidence, claim))
                .because(resize(claim))
                .because(mounts)
        }
        ClaimState::Faulty(finding) => finding,
        ClaimState::AwaitsPod => {
            let key = claim.metadata.key();
            let pods = evidence.list::<PodView>(&key.namespace, |all| all);
            let users =
                pods.map(|pods| pod::faults(evidence, pods.into_iter().filter(|pod| waits_with(pod, &key))));
            Finding::state(true, "it gets its volume once a pod that uses it has a node")
                .because(or_unknown(users))
        }
    }
}

/// Few users may read volumes and nodes, and the binding is evidence of its own, so a failed read is not reported.
fn bound_volume(evidence: &Evidence, claim: &Claim) -> Option<Finding> {
    let key = claim.volume()?;
    match evidence.get::<PersistentVolume>(&key).ok()? {
        Some(volume) => match volume::missing_folder(volume) {
            Some(missing) => Some(missing.of::<PersistentVolume>(&volume.metadata)),
            None => volume::lost_node(evidence, volume).ok()?,
        },
        None => Some(references::missing(PersistentVolume::resource(), &key, "the claim")),
    }
}

fn resize(claim: &Claim) -> Option<Finding> {
    let (size, asked) = (claim.status.capacity.amount("storage"), claim.request());
    let progress =
        claim.status.conditions.0.iter().find(|it| it.is_true()).map_or("", |it| it.message.as_str());
    (!size.is_zero() && size < asked).then(|| {
        Finding::fault("NotResized", format!("it has {size} of the {asked} that it asks for"))
            .quoting(progress)
            .fix("wait, or check that its driver's resizer runs")
    })
}

/// The faults of the pods whose node cannot mount this claim's volume.
pub fn failed_mounts(evidence: &Evidence, claim: &ObjectKey) -> Result<Vec<Finding>, ReadError> {
    let is_held_up = |pod: &&PodView| {
        let mut own = pod.spec.volumes.iter().filter(|it| it.claim(&pod.metadata).as_ref() == Some(claim));
        own.any(|volume| {
            let failure = format!("cannot mount volume {:?}", volume.name);
            pod.container_statuses()
                .filter_map(|it| it.state.waiting.as_ref())
                .any(|wait| wait.message.contains(&failure))
        })
    };
    let pods = evidence.list::<PodView>(&claim.namespace, |all| all)?;
    Ok(pod::faults(evidence, pods.into_iter().filter(|pod| pod.is_active()).filter(is_held_up)))
}

/// The faults of the claims that a pod waits for. One that only waits for the pod to get a node has none.
pub fn of_pod(evidence: &Evidence, pod: &PodView, spec: &PodSpec) -> Vec<Finding> {
    let mut findings = Vec::new();
    for ClaimReference { volume, claim: key } in required_claims(&pod.metadata, spec) {
        findings.extend(or_unknown(fault(evidence, &key, volume)));
        if pod.spec.node_name.is_some()
            && let Ok(Some(claim)) = evidence.get::<Claim>(&key)
            && matches!(claim_state(evidence, claim), ClaimState::AwaitsPod)
        {
            let summary =
                "it gets a volume when the scheduler places its pod, and this pod names its own node";
            let finding =
                Finding::fault("BypassedScheduler", summary).fix("use a nodeSelector in place of nodeName");
            findings.push(finding.of::<Claim>(&claim.metadata));
        }
    }
    findings
}

/// What would hold up a pod that was made from the template.
pub fn of_template(evidence: &Evidence, owner: &Meta, spec: &PodSpec) -> Vec<Finding> {
    let claims = required_claims_of_template(owner, spec);
    claims.iter().flat_map(|it| or_unknown(fault(evidence, &it.claim, it.volume))).collect()
}

/// The fault of the claim that a pod's volume names.
fn fault(evidence: &Evidence, key: &ObjectKey, volume: &str) -> Result<Option<Finding>, ReadError> {
    Ok(match evidence.get::<Claim>(key)? {
        None => Some(references::missing(Claim::resource(), key, &format!("volume {volume}"))),
        Some(claim) if claim.metadata.is_deleting() => {
            Some(deletion::diagnose(evidence, Claim::resource(), &claim.metadata))
        }
        Some(claim) => match claim_state(evidence, claim) {
            ClaimState::Faulty(finding) => Some(finding.of::<Claim>(&claim.metadata)),
            ClaimState::Bound | ClaimState::AwaitsPod => None,
        },
    })
}

pub fn uses(pod: &PodView, claim: &ObjectKey) -> bool {
    pod.spec.volumes.iter().any(|volume| volume.claim(&pod.metadata).as_ref() == Some(claim))
}

fn waits_with(pod: &PodView, claim: &ObjectKey) -> bool {
    pod.status.phase == Phase::Pending && uses(pod, claim)
}

enum ClaimState {
    Bound,
    AwaitsPod,
    Faulty(Finding),
}

fn claim_state(evidence: &Evidence, claim: &Claim) -> ClaimState {
    let causes = match (claim.status.phase, claim.volume()) {
        (ClaimPhase::Bound, _) => return ClaimState::Bound,
        (_, Some(volume)) => or_unknown(named_volume(evidence, claim, &volume)),
        (_, None) => match class_of(evidence, claim) {
            Ok(Some(class))
                if class.volume_binding_mode == BindingMode::WaitForFirstConsumer
                    && claim.metadata.annotation(SELECTED_NODE).is_none() =>
            {
                return ClaimState::AwaitsPod;
            }
            Ok(Some(class)) if class.provisions() => or_unknown(unprovisioned(evidence, claim, class)),
            Ok(None) if !claim.class().is_empty() => {
                let key = ObjectKey::cluster_wide(claim.class());
                vec![references::missing(StorageClass::resource(), &key, "the claim")]
            }
            Ok(_) => or_unknown(no_match(evidence, claim)),
            // It may be waiting for its pod, which is no fault.
            Err(error) => {
                return ClaimState::Faulty(
                    Finding::state(true, "it has no volume yet").because([Finding::from(error)]),
                );
            }
        },
    };
    let summary = match claim.status.phase {
        ClaimPhase::Lost => "it has lost its volume".into(),
        _ => format!("it has no volume for its {}", claim.request()),
    };
    ClaimState::Faulty(Finding::state(false, summary).because(causes))
}

fn class_of<'a>(evidence: &'a Evidence, claim: &Claim) -> Result<Option<&'a StorageClass>, ReadError> {
    match claim.class() {
        "" => Ok(None),
        class => evidence.get(&ObjectKey::cluster_wide(class)),
    }
}

fn named_volume(evidence: &Evidence, claim: &Claim, key: &ObjectKey) -> Result<Option<Finding>, ReadError> {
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
            format!("it offers {}, and the claim asks {}", describe_volume(volume), describe_claim(claim)),
        )
        .fix("make the claim again, with the volume's size, class and modes"),
    };
    Ok(Some(finding.of::<PersistentVolume>(&volume.metadata)))
}

fn unprovisioned(
    evidence: &Evidence,
    claim: &Claim,
    class: &StorageClass,
) -> Result<Option<Finding>, ReadError> {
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

fn no_match(evidence: &Evidence, claim: &Claim) -> Result<Option<Finding>, ReadError> {
    let mut free = evidence.list::<PersistentVolume>("", |all| all)?;
    free.retain(|volume| volumes::is_free(volume));
    if free.iter().any(|volume| volumes::is_candidate(volume, claim)) {
        return Ok(daemons::no_controller_manager(evidence));
    }
    let offers = free.iter().map(|volume| format!("{} ({})", volume.metadata.name, describe_volume(volume)));
    let offers = if free.is_empty() { "none".into() } else { wording::short_list(offers) };
    let summary = format!(
        "nothing provisions its class, and no volume offers {}; free volumes: {offers}",
        describe_claim(claim)
    );
    let fix = "create a PersistentVolume that fits, or use a class that provisions";
    Ok(Some(Finding::fault("NoVolume", summary).fix(fix)))
}

fn describe_volume(volume: &PersistentVolume) -> String {
    let modes = volume.spec.access_modes.as_deref().unwrap_or_default().join("+");
    format!("{} {modes} of class {:?}", volume.capacity(), volume.class())
}

fn describe_claim(claim: &Claim) -> String {
    let modes = claim.spec.access_modes.as_deref().unwrap_or_default().join("+");
    format!("{} {modes} of class {:?}", claim.request(), claim.class())
}
