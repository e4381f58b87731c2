//! An owner's templates as numbered ControllerRevisions, which `kubectl rollout history|undo` reads.
//!
//! Each template is recorded once. Going back to an earlier one gives its revision the next number.

mod owner;

use std::collections::BTreeSet;

use flyball_api::{
    Meta, ObjectKey,
    kinds::{ControllerRevision, PodView, decode_pod_template},
    names::LABEL_MAX,
    well_known::{annotations, labels},
};
use flyball_control_loop::{Note, Outcome, Plan, Reason, Snapshot, Write};
use k8s_openapi::api::core::v1::PodTemplateSpec;
use serde_json::{Value, json};

pub use self::owner::HistoryOwner;
use super::{
    claim::claim,
    template::{self, HASH_LENGTH},
};

pub struct History<'a> {
    /// The revision of the present template.
    pub latest: &'a ControllerRevision,
    /// Oldest first.
    earlier: Vec<&'a ControllerRevision>,
}

#[derive(Debug)]
enum Why {
    NewTemplate,
    EarlierTemplate,
    NameTaken,
    BeyondHistoryLimit,
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        let (Self::NewTemplate, Outcome::Refused(error)) = (self, outcome) else { return None };
        Some(Note::warning("FailedCreate", format_args!("Error recording the template: {error}")))
    }
}

impl<'a> History<'a> {
    /// The history of `owner`, or else the plan that must come first to put its template at the end of it.
    pub fn of<Owner: HistoryOwner>(owner: &Owner, cluster: &'a Snapshot) -> Result<Self, Box<Plan>> {
        let mut earlier = claim::<ControllerRevision>(owner, cluster)?;
        earlier.sort_by_key(|revision| (revision.revision, revision.metadata.creation_timestamp));
        let data = restoring_patch(owner.pod_template());
        let hash = || template::hash(owner.pod_template(), owner.collisions());
        // Admission may have altered the data of the revision that was made for the template, but not its hash.
        let position = earlier.iter().rposition(|revision| revision.data == data).or_else(|| {
            let hash = hash();
            earlier.iter().position(|revision| revision.metadata.label(Owner::HASH_LABEL) == Some(&hash))
        });
        let latest = position.map(|position| earlier.remove(position));
        let number = earlier.last().map_or(0, |revision| revision.revision).saturating_add(1);

        let plan = Plan::about(owner);
        Err(Box::new(match latest {
            Some(latest) if latest.revision >= number => return Ok(Self { latest, earlier }),
            _ if owner.meta().is_deleting() => plan,
            Some(latest) => {
                plan.with(Write::update(latest, |latest| latest.revision = number), Why::EarlierTemplate)
            }
            None => {
                let revision =
                    ControllerRevision { metadata: metadata(owner, &hash()), data, revision: number };
                if cluster.get::<ControllerRevision>(&revision.metadata.key()).is_none() {
                    plan.with(Write::create_for(owner, revision), Why::NewTemplate)
                } else {
                    let collisions = owner.collisions().unwrap_or_default().saturating_add(1);
                    plan.with(
                        Write::update_status(owner, |owner| owner.set_collisions(collisions)),
                        Why::NameTaken,
                    )
                }
            }
        }))
    }

    pub fn named(&self, name: &str) -> Option<&'a ControllerRevision> {
        self.earlier.iter().copied().chain([self.latest]).find(|revision| revision.metadata.name == name)
    }

    /// Deletes the oldest revisions beyond the owner's limit. Those whose pod label is `in_use` stay, and do
    /// not count.
    pub fn trim<'m, Owner: HistoryOwner>(
        &self,
        owner: &Owner,
        in_use: impl Iterator<Item = &'m str>,
        plan: &mut Plan,
    ) {
        let limit = owner.history_limit().and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX);
        if self.earlier.len() <= limit {
            return;
        }
        let in_use: BTreeSet<_> = in_use.collect();
        let is_idle = |revision: &&ControllerRevision| {
            !in_use.contains(Owner::pod_label(revision)) && !revision.metadata.is_deleting()
        };
        let beyond = self.earlier.iter().copied().rev().filter(is_idle).skip(limit);
        for revision in beyond.filter(|revision| !owner.is_last_available(revision)) {
            plan.write(Write::delete_if_unchanged(revision), Why::BeyondHistoryLimit);
        }
    }
}

pub fn revision_label_of(pod: &PodView) -> &str {
    pod.metadata.label(labels::CONTROLLER_REVISION_HASH).unwrap_or_default()
}

/// `None` for a revision that somebody else wrote in another shape.
pub fn template_of(revision: &ControllerRevision) -> Option<PodTemplateSpec> {
    decode_pod_template(&revision.data["spec"]["template"]).ok()
}

/// The strategic merge patch that gives an owner this template. `kubectl rollout undo` sends it as it is.
fn restoring_patch(template: &PodTemplateSpec) -> Value {
    let mut patch = json!({"spec": {"template": template}});
    patch["spec"]["template"]["$patch"] = "replace".into();
    patch
}

/// The name is short enough for a label to hold. The annotations carry the cause of the change.
fn metadata<Owner: HistoryOwner>(owner: &Owner, hash: &str) -> Meta {
    let Meta { name, namespace, annotations, .. } = owner.meta();
    let prefix = name[..name.floor_char_boundary(LABEL_MAX - HASH_LENGTH - 1)].trim_end_matches('.');
    let mut metadata = Meta {
        labels: template::metadata(owner.pod_template().metadata.as_ref()).labels,
        annotations: annotations.clone(),
        ..Meta::named(&ObjectKey::new(namespace.clone(), format!("{prefix}-{hash}")))
    };
    metadata.labels.insert(Owner::HASH_LABEL, hash);
    metadata.annotations.remove(annotations::LAST_APPLIED);
    metadata
}
