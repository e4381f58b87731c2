//! Keeps a VolumeAttachment for each node on which a pod needs a CSI volume. A driver's attacher does
//! the rest.
//!
//! A node mounts a volume only while its status lists it both as in use, which its agent writes, and as
//! attached, which is written here. A volume is removed from the attached list at a revision at which it is not
//! in use, and only then detached. So it is never detached while it is mounted, however stale a cache is.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use flyball_api::{
    Meta, ObjectKey, SmolStr,
    csi::VolumeId,
    kinds::{
        AttachedVolume, CsiDriver, Node, PersistentVolume as Volume, PersistentVolumeClaim as Claim, PodView,
        Taint, VolumeAttachment as Attachment,
    },
    volumes::is_reserved_for,
};
use flyball_control_loop::{
    Context, Controller, Index, Note, Outcome, Plan, Reason, Snapshot, Subject, Watches, Write,
};

use super::claims::USERS;

/// On the attachments that are made here: the volume's unique name, which outlasts its PersistentVolume.
const VOLUME: &str = "flyball/volume";

static VOLUMES: Index<Volume> = Index(|volume| Vec::from_iter(name_of(volume)));
static ATTACHMENTS: Index<Attachment> = Index(|attachment| Vec::from_iter(subject_of(attachment)));
static BY_NODE: Index<Attachment> = Index(|attachment| vec![attachment.spec.node_name.as_str().into()]);
static LISTING: Index<Node> = Index(|node| attached_to(node).collect());

#[derive(Clone)]
pub struct Attachments;

#[derive(Debug)]
enum Why {
    Attach,
    Attached(Option<Subject>),
    NotAttached,
    Detach,
    StillMounted,
    /// What keeps the volume from a pod.
    Hindered(Subject, String),
}

impl Reason for Why {
    fn note(&self, outcome: Outcome) -> Option<Note> {
        match (self, outcome) {
            (Self::Attached(Some(pod)), Outcome::Done(node)) => {
                let note =
                    Note::normal("SuccessfulAttachVolume", format_args!("Attached a volume to {node}"));
                Some(note.about(pod.clone()))
            }
            (Self::Hindered(pod, why), _) => {
                Some(Note::warning("FailedAttachVolume", why).about(pod.clone()))
            }
            _ => None,
        }
    }
}

impl Controller for Attachments {
    const NAME: &'static str = "attachdetach-controller";
    /// A volume's unique name.
    type Key = SmolStr;

    fn watches(watches: &mut Watches<Self>) {
        watches.on::<Volume>(|_, change, trigger| trigger.queue_all(name_of(change.latest())));
        watches.on::<Attachment>(|_, change, trigger| trigger.queue_all(subject_of(change.latest())));
        watches.on::<Claim>(|_, change, trigger| {
            trigger.queue_all(change.states().filter_map(|claim| behind(claim, trigger.cluster)));
        });
        watches.on::<PodView>(|_, change, trigger| {
            if change.affects(|pod| (pod.node(), pod.is_finished())) {
                trigger.queue_all(used_by(change.latest(), trigger.cluster));
            }
        });
        watches.on::<CsiDriver>(|_, change, trigger| {
            let (driver, volumes) =
                (&change.latest().metadata.name, trigger.cluster.all().filter_map(VolumeId::of));
            trigger.queue_all(volumes.filter(|id| id.driver == *driver).map(|id| id.unique_name()));
        });
        watches.on::<Node>(|_, change, trigger| {
            if change.affects(|node| (mounted_on(node), &node.status.volumes_attached)) {
                let (cluster, node) = (trigger.cluster, change.latest());
                let attachments = cluster.indexed(&BY_NODE, &node.metadata.name).into_iter();
                trigger.queue_all(attachments.filter_map(subject_of).chain(attached_to(node)));
                if change.old.is_none() {
                    let pods = cluster.pods_on(&node.metadata.name).into_iter();
                    trigger.queue_all(pods.flat_map(|pod| used_by(pod, cluster)));
                }
            }
        });
    }

    fn plan(&mut self, name: &SmolStr, Context { cluster, .. }: &Context) -> Plan {
        let needs = needs(name, cluster);
        let attachments = cluster.indexed(&ATTACHMENTS, name).into_iter();
        let attachments: BTreeMap<_, _> = attachments.map(|it| (it.spec.node_name.as_str(), it)).collect();
        let node = |name: &str| cluster.get::<Node>(&ObjectKey::cluster_wide(name));
        let is_mounted = |on: &str| node(on).is_some_and(|node| mounted_on(node).contains(name));
        let is_kept = |on: &str| needs.contains_key(on) || is_mounted(on);
        let is_usable = |on: &str| is_kept(on) && attachments.get(on).is_some_and(|it| it.is_attached());
        let mut plan = Plan::idle();

        for node in cluster.indexed(&LISTING, name).into_iter().filter(|it| !is_usable(&it.metadata.name)) {
            let strike = |node: &mut Node| node.status.volumes_attached.retain(|listed| listed.name != *name);
            plan.write(Write::update_status(node, strike), Why::NotAttached);
        }
        plan.then();
        for (&on, &attachment) in &attachments {
            let pod = needs.get(on).map(|need| Subject::of(need.pod));
            if !is_kept(on) && !attachment.metadata.is_deleting() {
                plan.write(Write::delete(attachment), Why::Detach);
            } else if let Some(node) = node(on).filter(|_| is_usable(on)) {
                if pod.is_none() {
                    plan.wait(Why::StillMounted);
                }
                plan.write(Write::update_status(node, |node| list(node, name)), Why::Attached(pod));
            } else if let Some((pod, error)) = pod.zip(attachment.status.attach_error.as_ref()) {
                let message = error.message.as_deref().unwrap_or_default();
                plan.wait(Why::Hindered(pod, format!("Cannot attach a volume: {message}")));
            }
        }
        let mut holder = attachments.keys().next().copied();
        for (&on, need) in needs.iter().filter(|(on, _)| !attachments.contains_key(*on)) {
            match holder.filter(|_| !need.volume.is_for_many_nodes()) {
                Some(holder) => plan.wait(need.held_by(holder)),
                None => plan.write(Write::create(&need.attachment(on)), Why::Attach),
            }
            holder.get_or_insert(on);
        }
        plan
    }
}

/// Why a node needs the volume.
struct Need<'a> {
    pod: &'a PodView,
    volume: &'a Volume,
    id: VolumeId,
}

/// By node.
fn needs<'a>(name: &str, cluster: &'a Snapshot) -> BTreeMap<&'a str, Need<'a>> {
    let mut needs = BTreeMap::new();
    for volume in cluster.indexed(&VOLUMES, name) {
        let claim = volume.claim().and_then(|claim| cluster.get::<Claim>(&claim));
        let claim =
            claim.filter(|it| is_reserved_for(volume, it) && it.volume() == Some(volume.metadata.key()));
        let Some((claim, id)) = claim.zip(VolumeId::of(volume)) else { continue };
        if !cluster.get(&ObjectKey::cluster_wide(id.driver.clone())).is_none_or(CsiDriver::attaches) {
            continue;
        }
        for pod in cluster.indexed(&USERS, &claim.metadata.key().to_string()) {
            let exists =
                |node: &&SmolStr| cluster.get::<Node>(&ObjectKey::cluster_wide(node.as_str())).is_some();
            if let Some(node) = pod.node().filter(exists).filter(|_| !pod.is_finished()) {
                needs.entry(node.as_str()).or_insert_with(|| Need { pod, volume, id: id.clone() });
            }
        }
    }
    needs
}

impl Need<'_> {
    fn attachment(&self, node: &str) -> Attachment {
        let mut attachment =
            Attachment { metadata: Meta::named(&self.id.attachment(node)), ..Attachment::default() };
        attachment.metadata.annotations.insert(VOLUME.into(), self.id.to_string());
        attachment.spec.attacher = self.id.driver.to_string();
        attachment.spec.node_name = node.into();
        attachment.spec.source.persistent_volume_name = Some(self.volume.metadata.name.to_string());
        attachment
    }

    fn held_by(&self, node: &str) -> Why {
        let volume = &self.volume.metadata.name;
        let why =
            format!("Multi-Attach error for volume {volume:?}: it serves one node, and {node} still has it");
        Why::Hindered(Subject::of(self.pod), why)
    }
}

fn list(node: &mut Node, name: &SmolStr) {
    if !attached_to(node).any(|listed| listed == *name) {
        node.status.volumes_attached.push(AttachedVolume { name: name.clone(), ..AttachedVolume::default() });
    }
}

fn attached_to(node: &Node) -> impl Iterator<Item = SmolStr> {
    node.status.volumes_attached.iter().map(|listed| listed.name.clone())
}

fn mounted_on(node: &Node) -> &[SmolStr] {
    let is_off = node.spec.taints.iter().any(|taint| taint.key == Taint::OUT_OF_SERVICE);
    if is_off { &[] } else { &node.status.volumes_in_use }
}

fn name_of(volume: &Volume) -> Option<SmolStr> {
    VolumeId::of(volume).map(|id| id.unique_name())
}

fn subject_of(attachment: &Attachment) -> Option<SmolStr> {
    attachment.metadata.annotation(VOLUME).map(SmolStr::from)
}

fn behind(claim: &Claim, cluster: &Snapshot) -> Option<SmolStr> {
    name_of(cluster.get(&claim.volume()?)?)
}

fn used_by(pod: &PodView, cluster: &Snapshot) -> impl Iterator<Item = SmolStr> {
    pod.claims().filter_map(|claim| behind(cluster.get(&claim)?, cluster))
}
