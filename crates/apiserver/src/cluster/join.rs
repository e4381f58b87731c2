//! Admits a machine that shows a join token.
//!
//! A node's name is taken by creating its Node, so of two machines that want one name only one gets a
//! certificate. The Node records the machine's key, and the holder of that key may join again.
//! A pod range that a machine asks for overlaps neither the Services' nor another node's.

use std::{collections::HashMap, path::PathBuf};

use flyball_api::{ApiError, ErrorReason, ObjectKey, Revision, names, proto};
use flyball_credentials::{
    files,
    join_token::{JoinToken, Role, fingerprint},
};
use ipnet::IpNet;
use jiff::Timestamp;
use serde_json::{Value, json};
use tracing::info;

use super::{ClusterService, NODE_PREFIX, NODES_GROUP, forbidden};
use crate::{
    Deletion, Detail, ListOptions, Selection, Target, User, WriteOptions,
    json::{items, text},
    registry::NODES,
};

const KEY_ANNOTATION: &str = "flyball/node-key";

/// How another API server reaches this one's store, by the names of its variables.
pub struct Replication {
    pub settings: Vec<(&'static str, String)>,
    pub files: Vec<(&'static str, PathBuf)>,
}

impl ClusterService {
    pub(super) async fn admit(&self, request: &proto::JoinRequest) -> Result<proto::JoinResponse, ApiError> {
        let role = self.check_token(&request.token)?;
        if request.control_plane && role != Role::ControlPlane {
            return Err(forbidden(
                "this token admits only nodes; make one with `flyball token --control-plane`",
            ));
        }
        let control_plane = request.control_plane.then(|| self.control_plane()).transpose()?;
        let node_certificate =
            if request.node_name.is_empty() { String::new() } else { self.admit_node(request).await? };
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

    fn check_token(&self, text: &str) -> Result<Role, ApiError> {
        let refusal = |why: &str| {
            ApiError::new(
                ErrorReason::Unauthorized,
                format_args!("the join token {why}; `flyball token` makes a new one"),
            )
        };
        let token = text.parse::<JoinToken>().ok().filter(|token| self.pki.has_invited(token));
        let token = token.ok_or_else(|| refusal("is not one that this cluster made"))?;
        match Timestamp::from_second(token.expiry) {
            Ok(expiry) if expiry <= Timestamp::now() => Err(refusal(&format!("expired at {expiry}"))),
            _ => Ok(token.role),
        }
    }

    async fn admit_node(&self, request: &proto::JoinRequest) -> Result<String, ApiError> {
        let proto::JoinRequest { node_name: name, node_public_key: key, node_pod_range: range, .. } = request;
        // The name is also the value of the label `kubernetes.io/hostname`.
        names::dns_subdomain(name)
            .and(names::label_value(name))
            .map_err(|why| ApiError::bad_request(format_args!("{name:?} cannot be a node's name: {why}")))?;
        // First, so that an unusable key takes no name.
        let certificate = self.certify(&format!("{NODE_PREFIX}{name}"), &[NODES_GROUP.into()], key, None)?;
        let range = pod_range(range)?;
        self.check_pod_range(name, range).await?;

        let mut node = json!({"metadata": {"name": name, "annotations": {KEY_ANNOTATION: fingerprint(key)}}});
        if let Some(range) = range {
            node["spec"] = json!({"podCIDR": range, "podCIDRs": [range]});
        }
        let (server, target) = (User::system(), Target::new(NODES, ObjectKey::cluster_wide(name)));
        match self.api.create(&server, target.clone(), node.into(), WriteOptions::own()).await {
            Err(error) if error.reason == ErrorReason::AlreadyExists => {}
            Err(error) => return Err(error),
            Ok(_) => {
                // Of two machines that join at once, both may have passed the first check, but not this one.
                let verdict = self.check_pod_range(name, range).await;
                if verdict.is_err() {
                    self.api.delete(&server, target, Deletion::default(), WriteOptions::own()).await?;
                }
                return verdict.map(|()| certificate);
            }
        }
        let existing =
            self.api.get(&server, &target, Revision::ZERO).await?.to_value(Detail::WithoutManagedFields);
        check_return(name, &existing, key, range).map(|()| certificate)
    }

    async fn check_pod_range(&self, name: &str, range: Option<IpNet>) -> Result<(), ApiError> {
        let Some(range) = range else { return Ok(()) };
        let keep_clear = |other: IpNet, owner: &str| {
            if other.contains(&range) || range.contains(&other) {
                return Err(ApiError::bad_request(format_args!(
                    "the pod range {range} overlaps {other}, which belongs to {owner}; choose another --pod-range"
                )));
            }
            Ok(())
        };
        keep_clear(self.api.0.config.service_range, "the Services")?;
        let nodes = self.api.list(&User::system(), &Selection::all(NODES), &ListOptions::default()).await?;
        for node in nodes.objects.iter().filter(|node| node.key().name != name) {
            let owner = format!("the node {:?}", node.key().name);
            for other in pod_ranges(&node.to_value(Detail::WithoutManagedFields)) {
                keep_clear(other, &owner)?;
            }
        }
        Ok(())
    }

    fn control_plane(&self) -> Result<proto::ControlPlane, ApiError> {
        let Replication { settings, files } = self.replication()?;
        let range = ("FLYBALL_SERVICE_RANGE", self.api.0.config.service_range.to_string());
        let contents =
            files.iter().map(|(name, file)| files::read(file).map(|text| (name.to_string(), text)));
        Ok(proto::ControlPlane {
            keys: self.keys.by_name(),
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

/// Whether the machine that holds `key` may be the existing `node` again.
fn check_return(name: &str, node: &Value, key: &[u8], range: Option<IpNet>) -> Result<(), ApiError> {
    if node["metadata"]["annotations"][KEY_ANNOTATION] != fingerprint(key) {
        let message = format_args!(
            "another machine is already the node {name:?}; choose another --node-name, or delete that node if it is gone"
        );
        return Err(ApiError::new(ErrorReason::AlreadyExists, message));
    }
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
