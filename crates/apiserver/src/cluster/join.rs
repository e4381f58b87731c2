//! Admits a machine that shows a join token.
//!
//! A node's name is taken by creating its Node, so of two machines that want one name only one gets a
//! certificate. The Node records the machine's key, and the holder of that key may join again.
//! Once the node has been revoked, its name goes to a new key that comes with a token made since.
//! A pod range that a machine asks for overlaps neither the Services' nor another node's.

use std::{collections::HashMap, path::PathBuf};

use flyball_api::{ApiError, ErrorReason, ObjectKey, names, proto};
use flyball_credentials::{
    files,
    join_token::{Role, fingerprint},
};
use ipnet::IpNet;
use jiff::Timestamp;
use serde_json::{Value, json};
use tracing::info;

use super::{
    ClusterService, forbidden,
    issued::{Credential, Issued},
};
use crate::{
    Deletion, Detail, Lineage, Object, PatchType, Selection, Target,
    admission::service::ranges::open_ranges,
    json::{items, text},
    pki::VerifiedToken,
    registry::NODES,
    revocation::{Revocation, Revocations, Subject},
    users::{NODE_PREFIX, NODES_GROUP},
    write::Intent,
};

const KEY_ANNOTATION: &str = "flyball/node-key";

/// How another API server reaches this one's store, by the names of its variables.
pub struct Replication {
    pub settings: Vec<(&'static str, String)>,
    pub files: Vec<(&'static str, PathBuf)>,
}

impl ClusterService {
    pub async fn admit(&self, request: &proto::JoinRequest) -> Result<proto::JoinResponse, ApiError> {
        let token = self.pki.verify_token(&request.token);
        let token = token.ok_or_else(|| refuse_token("is not one that this cluster made"))?;
        self.api.refresh().await?;
        let revocations = Revocations::stored(self.api.cache())?;
        if token.is_revoked(&revocations) {
            return Err(refuse_token("has been revoked"));
        } else if token.expiry <= Timestamp::now() {
            return Err(refuse_token(&format!("expired at {}", token.expiry)));
        }
        if request.control_plane && token.role != Role::ControlPlane {
            return Err(forbidden(
                "this token admits only nodes; make one with `flyball token --control-plane`",
            ));
        }
        let control_plane = request.control_plane.then(|| self.control_plane(&revocations)).transpose()?;
        // One that `init` printed is not on the list yet.
        Issued::token(&token, None).save(self.api.committer(), self.api.now()).await?;
        let node_certificate = if request.node_name.is_empty() {
            String::new()
        } else {
            self.admit_node(request, token, &revocations).await?
        };
        info!(node = ?request.node_name, control_plane = request.control_plane, "machine admitted");
        Ok(proto::JoinResponse { node_certificate, control_plane })
    }

    pub(super) fn replication(&self) -> Result<&Replication, ApiError> {
        self.replication.as_ref().ok_or_else(|| {
            ApiError::bad_request(
                "this cluster is on sled, which allows one control plane; move it to etcd first",
            )
        })
    }

    async fn admit_node(
        &self,
        request: &proto::JoinRequest,
        token: VerifiedToken,
        revocations: &Revocations,
    ) -> Result<String, ApiError> {
        let proto::JoinRequest { node_name: name, node_public_key: key, node_pod_range: range, .. } = request;
        // The name is also the value of the label `kubernetes.io/hostname`.
        names::dns_subdomain(name)
            .and(names::label_value(name))
            .map_err(|why| ApiError::bad_request(format_args!("{name:?} cannot be a node's name: {why}")))?;
        let (subject, key_id) = (Subject::node(name), fingerprint(key));
        let revocation = revocations.get(&subject);
        if revocation.is_some_and(|revocation| token.sequence < revocation.sequence) {
            return Err(refuse_token(&format!("was made before the node {name:?} was revoked")));
        }
        if revocations.iter().any(|revocation| revocation.keys.contains(&key_id)) {
            return Err(ApiError::new(ErrorReason::Expired, "this machine's key has been revoked"));
        }
        // A node outlives its token, and the credentials of whoever made that.
        let lineage = revocations.lineage_for(subject.clone(), &Lineage::default());
        // First, so that an unusable key takes no name.
        let user = format!("{}{name}", NODE_PREFIX);
        let certificate = self.certify(&user, &[NODES_GROUP.into()], key, None, &lineage)?;
        self.take_name(name, &key_id, pod_range(range)?, revocation).await?;
        let credential = Credential::Node { key: key_id, token: token.lineage };
        Issued { subject, issuer: Some(token.subject), requester: None, lineage, credential }
            .save(self.api.committer(), self.api.now())
            .await?;
        Ok(certificate)
    }

    /// `key` is a fingerprint, and `revocation` the last of a node of this name.
    async fn take_name(
        &self,
        name: &str,
        key: &str,
        range: Option<IpNet>,
        revocation: Option<&Revocation>,
    ) -> Result<(), ApiError> {
        self.check_pod_range(name, range)?;
        let mut node = json!({"metadata": {"name": name, "annotations": {KEY_ANNOTATION: key}}});
        if let Some(range) = range {
            node["spec"] = json!({"podCIDR": range, "podCIDRs": [range]});
        }
        let (writer, target) = (self.api.writer(), Target::new(NODES, ObjectKey::cluster_wide(name)));
        match writer.write_as_server(target.clone(), Intent::Create(node.into())).await {
            Err(error) if error.reason == ErrorReason::AlreadyExists => {}
            Err(error) => return Err(error),
            Ok(_) => {
                // Of two machines that join at once, both may have passed the first check, but not this one.
                let checked = self.check_pod_range(name, range);
                if checked.is_err() {
                    writer.write_as_server(target, Intent::Delete(Deletion::default())).await?;
                }
                return checked;
            }
        }
        let existing =
            self.api.cache().get(&NODES, &target.key).ok_or_else(|| ApiError::not_found(&NODES, name))?;
        let is_revoked = |held: &String| revocation.is_some_and(|revocation| revocation.keys.contains(held));
        let held =
            key_of(&existing).filter(|held| held == key || is_revoked(held)).ok_or_else(|| taken(name))?;
        check_same_range(name, &existing, range)?;
        if held != key {
            let path = format!("/metadata/annotations/{}", KEY_ANNOTATION.replace('/', "~1"));
            let swap = json!([
                {"op": "test", "path": path, "value": held},
                {"op": "replace", "path": path, "value": key},
            ]);
            writer.write_as_server(target, Intent::patch(PatchType::Json, swap.into())).await?;
        }
        Ok(())
    }

    fn check_pod_range(&self, name: &str, range: Option<IpNet>) -> Result<(), ApiError> {
        let Some(range) = range else { return Ok(()) };
        let check_disjoint = |other: IpNet, owner: &str| {
            if other.contains(&range) || range.contains(&other) {
                return Err(ApiError::bad_request(format_args!(
                    "the pod range {range} overlaps {other}, which belongs to {owner}; choose another --pod-range"
                )));
            }
            Ok(())
        };
        for services in open_ranges(self.api.cache(), self.service_range) {
            check_disjoint(services, "the Services")?;
        }
        let nodes = self.api.cache().select(&Selection::all(NODES));
        for node in nodes.iter().filter(|node| node.key().name != name) {
            let owner = format!("the node {:?}", node.key().name);
            for other in pod_ranges(&node.to_value(Detail::WithoutManagedFields)) {
                check_disjoint(other, &owner)?;
            }
        }
        Ok(())
    }

    fn control_plane(&self, revocations: &Revocations) -> Result<proto::ControlPlane, ApiError> {
        let Replication { settings, files } = self.replication()?;
        let range = ("FLYBALL_SERVICE_RANGE", self.service_range.to_string());
        let contents =
            files.iter().map(|(name, file)| files::read(file).map(|text| (name.to_string(), text)));
        Ok(proto::ControlPlane {
            keys: self.keys.by_name().into_iter().chain(self.pki.copy_of(revocations)).collect(),
            settings: settings
                .iter()
                .cloned()
                .chain([range])
                .map(|(name, value)| (name.into(), value))
                .collect(),
            setting_files: contents.collect::<Result<HashMap<_, _>, _>>().map_err(ApiError::internal)?,
        })
    }
}

/// The fingerprint of the key with which a node joined.
pub fn key_of(node: &Object) -> Option<String> {
    Some(node.stored().field("metadata.annotations")?[KEY_ANNOTATION].as_str()?.into())
}

fn refuse_token(why: &str) -> ApiError {
    let message = format_args!("the join token {why}; `flyball token` makes a new one");
    ApiError::new(ErrorReason::Unauthorized, message)
}

fn taken(name: &str) -> ApiError {
    let message = format_args!(
        "another machine is already the node {name:?}; choose another --node-name, or delete that node if it is gone"
    );
    ApiError::new(ErrorReason::AlreadyExists, message)
}

fn check_same_range(name: &str, node: &Object, range: Option<IpNet>) -> Result<(), ApiError> {
    let node = &node.to_value(Detail::WithoutManagedFields);
    match range {
        Some(range) if !pod_ranges(node).contains(&range) => Err(ApiError::bad_request(format_args!(
            "the node {name:?} keeps the pod range of its first join; to give it {range}, drain and delete it first"
        ))),
        _ => Ok(()),
    }
}

/// Nothing, if the cluster is to choose.
fn pod_range(asked: &str) -> Result<Option<IpNet>, ApiError> {
    let range = (!asked.is_empty()).then(|| asked.parse::<IpNet>().map(|range| range.trunc())).transpose();
    range.map_err(|_| ApiError::bad_request(format_args!("{asked:?} is not a range of addresses")))
}

fn pod_ranges(node: &Value) -> Vec<IpNet> {
    items(&node["spec"]["podCIDRs"]).iter().filter_map(|range| text(range).parse().ok()).collect()
}
