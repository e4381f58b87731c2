//! PersistentVolumes, and the attachments, classes and drivers behind them.

use flyball_api::{
    Kind,
    kinds::{
        CsiDriver, CsiNode, PersistentVolume, PersistentVolumeClaim, StorageClass, VolumeAttachment,
        VolumePhase,
    },
    volumes::{EMPTY_FOLDER, FOLDER_MISSING, LOCAL_NODE, LOCAL_PROVISIONER, MAKE_FOLDER},
};

use crate::{Evidence, Finding, ReadError, claim, daemons, finding::or_unknown, node, references, wording};

pub fn diagnose(evidence: &Evidence, volume: &PersistentVolume) -> Finding {
    let claim = volume.claim().map(|key| key.to_string()).unwrap_or_default();
    let finding = match volume.status.phase {
        VolumePhase::Available => Finding::state(true, "it is free for a claim"),
        VolumePhase::Bound => Finding::state(true, format!("it is bound to the claim {claim}"))
            .because(or_unknown(use_of(evidence, volume))),
        VolumePhase::Released if volume.is_disposable() => {
            Finding::fault("Released", format!("its claim {claim} is gone, and it has yet to be deleted"))
                .fix("wait, or check that its provisioner runs")
        }
        VolumePhase::Released => {
            Finding::fault("Released", format!("its claim {claim} is gone, and no other can have it"))
                .fix("remove spec.claimRef to offer it again with its data, or delete it")
        }
        VolumePhase::Failed => Finding::fault("Phase", "it could not be reclaimed")
            .quoting(&volume.status.message)
            .fix("clean up its storage, and delete it"),
        VolumePhase::Pending => {
            Finding::state(false, "it is not on offer yet").because([daemons::unobserved(evidence)])
        }
    };
    finding.because(missing_folder(volume)).because(or_unknown(lost_node(evidence, volume)))
}

/// The node agent annotates a local volume for as long as it cannot find the volume's folder.
pub fn missing_folder(volume: &PersistentVolume) -> Option<Finding> {
    let message = volume.metadata.annotation(FOLDER_MISSING)?;
    let annotation = format!("{MAKE_FOLDER}={EMPTY_FOLDER}");
    let start_empty = wording::kubectl(
        "annotate",
        PersistentVolume::resource(),
        &volume.metadata,
        &[&annotation, "--overwrite"],
    );
    let finding = Finding::fault("FolderMissing", "its folder is missing from its node").quoting(message);
    Some(finding.fix(format!("put the folder back, or go on with an empty one: {start_empty}")))
}

/// The fault of the node that holds a local volume's folder.
pub fn lost_node(evidence: &Evidence, volume: &PersistentVolume) -> Result<Option<Finding>, ReadError> {
    volume.metadata.label(LOCAL_NODE).map_or(Ok(None), |name| node::lost(evidence, name))
}

fn use_of(evidence: &Evidence, volume: &PersistentVolume) -> Result<Vec<Finding>, ReadError> {
    let Some(key) = volume.claim() else { return Ok(Vec::new()) };
    match evidence.get::<PersistentVolumeClaim>(&key)? {
        Some(_) => claim::failed_mounts(evidence, &key),
        None => Ok(vec![references::missing(PersistentVolumeClaim::resource(), &key, "spec.claimRef")]),
    }
}

pub fn attachment(evidence: &Evidence, attachment: &VolumeAttachment) -> Finding {
    let (spec, status) = (&attachment.spec, &attachment.status);
    let (node, attacher) = (&spec.node_name, &spec.attacher);
    let finding = match status.attach_error.as_ref().or(status.detach_error.as_ref()) {
        Some(error) => Finding::fault("AttachFailed", format!("{attacher} reports an error on {node}"))
            .quoting(error.message.as_deref().unwrap_or_default())
            .fix("mend what the message names"),
        None if status.attached => Finding::state(true, format!("it is attached to {node}")),
        None => Finding::fault("NotAttached", format!("{attacher} has not attached it to {node}"))
            .fix(format!("wait, or check that the attacher of {attacher} runs")),
    };
    finding.because(or_unknown(node::lost(evidence, node)))
}

pub fn class(evidence: &Evidence, class: &StorageClass) -> Finding {
    match class.provisioner.as_str() {
        _ if !class.provisions() => Finding::state(true, "it names volumes that are made by hand"),
        LOCAL_PROVISIONER => Finding::state(true, "the controller manager provisions it")
            .because(daemons::no_controller_manager(evidence)),
        other => {
            Finding::unproven(format!("nothing reports whether {other} runs; ask about a claim of the class"))
        }
    }
}

pub fn driver(evidence: &Evidence, driver: &CsiDriver) -> Finding {
    let has_it = |node: &&CsiNode| node.spec.drivers.iter().any(|it| it.name == driver.metadata.name);
    match evidence.list::<CsiNode>("", |all| all).map(|nodes| nodes.into_iter().filter(has_it).count()) {
        Ok(0) => {
            Finding::fault("NotRegistered", "it is registered on no node").fix("run the driver's node plugin")
        }
        Ok(count) => Finding::state(true, format!("it is registered on {}", wording::count(count, "node"))),
        Err(error) => error.into(),
    }
}
