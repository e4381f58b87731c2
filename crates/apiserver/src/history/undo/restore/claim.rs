//! Gives a restored PersistentVolumeClaim its volume back, or says why its data is not there.

use flyball_api::{
    ApiError, ErrorReason, ObjectKey,
    volumes::{BIND_COMPLETED, BOUND_BY_CONTROLLER, PROVISIONED_BY},
};
use flyball_kinds::Edit;
use serde_json::{Value, json};

use crate::history::{record::Record, undo::Undo};
use crate::json::{remove_entries, text};
use crate::registry::{VOLUME_CLAIMS, VOLUMES};
use crate::write::Intent;
use crate::{Cache, Detail, Target, Written};

/// The controller changes a volume's phase once or twice after its claim has gone.
const MAX_ATTEMPTS: usize = 8;

/// What has become of a deleted claim's volume.
enum Volume {
    Gone,
    /// Also one whose provisioner has yet to begin, since nothing can be sure to stop it.
    Deleting {
        keeps_data: bool,
    },
    /// It still names the claim that was deleted.
    Retained(Value),
    /// The controller can bind it to any claim of that name.
    Available,
    Taken,
}

impl Volume {
    fn of(cache: &Cache, name: &str, claim: &ObjectKey, deleted_uid: &str) -> Self {
        let Some(live) = cache.get(&VOLUMES, &ObjectKey::cluster_wide(name)) else { return Self::Gone };
        let volume = live.to_value(Detail::Full);
        let claim_ref = &volume["spec"]["claimRef"];
        let keeps_data = volume["spec"]["persistentVolumeReclaimPolicy"] != "Delete"
            || volume["metadata"]["annotations"][PROVISIONED_BY].is_null();
        let is_named = ObjectKey::new(text(&claim_ref["namespace"]), text(&claim_ref["name"])) == *claim;
        match text(&claim_ref["uid"]) {
            _ if live.is_deleting() => Self::Deleting { keeps_data },
            "" if claim_ref.is_null() || is_named => Self::Available,
            uid if !is_named || uid != deleted_uid => Self::Taken,
            _ if keeps_data => Self::Retained(volume),
            _ => Self::Deleting { keeps_data },
        }
    }

    fn describe(&self) -> &'static str {
        match self {
            Self::Gone => "is gone",
            Self::Deleting { keeps_data: false } => "is being deleted, and its data with it",
            Self::Deleting { keeps_data: true } => "is being deleted, though the storage keeps its data",
            Self::Retained(_) | Self::Available => "was retained, and its data is there",
            Self::Taken => "belongs to another claim",
        }
    }
}

/// A claim whose volume stays goes on naming it, so that no pod starts on an empty one by mistake. Any other keeps
/// its selected node, and so gets a new volume without waiting for a pod.
pub fn prepare(cache: &Cache, key: &ObjectKey, claim: &mut Value) -> Option<String> {
    remove_entries(claim, "metadata.annotations", &[BIND_COMPLETED, BOUND_BY_CONTROLLER]);
    let name = volume_name(claim)?.to_owned();
    let volume = Volume::of(cache, &name, key, text(&claim["metadata"]["uid"]));
    matches!(volume, Volume::Gone | Volume::Deleting { .. }).then(|| {
        claim.unset("spec.volumeName");
        format!(
            "its volume {name} {}; it comes back without its data, and needs a new volume",
            volume.describe()
        )
    })
}

fn volume_name(claim: &Value) -> Option<&str> {
    claim["spec"]["volumeName"].as_str().filter(|name| !name.is_empty())
}

/// If `created` is a claim that names a volume, points that at it, and says how that went. The volume goes from
/// the old uid straight to the new one, so at no moment can another claim take it.
pub(super) async fn rebind(undo: &Undo, record: &Record, created: &Written) -> Option<String> {
    let claim = (record.target.resource == VOLUME_CLAIMS).then(|| created.answer.to_value(Detail::Full))?;
    let (name, uid, deleted) = (volume_name(&claim)?, &claim["metadata"]["uid"], record.before()?);
    let mut attempts = 1..MAX_ATTEMPTS;
    loop {
        let volume = Volume::of(undo.cache(), name, &record.target.key, deleted.uid.as_str());
        let outcome = match &volume {
            Volume::Retained(retained) => match set_claim_uid(undo, retained, uid, record).await {
                Ok(_) => "it is bound to it again".into(),
                Err(error) if error.reason == ErrorReason::Conflict && attempts.next().is_some() => {
                    continue;
                }
                Err(error) => format!(
                    "it waits until somebody runs `kubectl patch pv {name} -p '{}'`, which undo could not do: {}",
                    json!({"spec": {"claimRef": {"uid": uid}}}),
                    error.message
                ),
            },
            Volume::Available => "it is bound to it again".into(),
            _ => {
                "it stays Pending; to go on without that data, create it again with no spec.volumeName".into()
            }
        };
        return Some(format!("its volume {name} {}; {outcome}", volume.describe()));
    }
}

async fn set_claim_uid(
    undo: &Undo,
    volume: &Value,
    uid: &Value,
    record: &Record,
) -> Result<Written, ApiError> {
    let target = Target::new(VOLUMES, ObjectKey::cluster_wide(text(&volume["metadata"]["name"])));
    let may = |verb: &str| undo.reader.authorize(verb, &target);
    may("update").or_else(|_| may("patch"))?;
    let mut volume = volume.clone();
    volume["spec"]["claimRef"]["uid"] = uid.clone();
    volume.unset("spec.claimRef.resourceVersion");
    undo.write(target, Intent::Replace(volume.into()), record.id).await
}
