//! The calls to one driver's node plugin.

use std::{collections::BTreeMap, path::Path, time::Duration};

use anyhow::{anyhow, ensure};
use flyball_api::{SmolStr, Uid, csi::VolumeId, names};
use flyball_files::text;
use k8s_openapi::api::storage::v1::{CSINodeDriver, VolumeNodeResources};
use tonic::{
    Code, Request, Response, Status,
    transport::{Channel, Endpoint},
};

use self::api::{
    node_client::NodeClient,
    node_service_capability::rpc::Type as Capability,
    volume_capability::{AccessMode, AccessType, BlockVolume, MountVolume, access_mode::Mode},
};
use super::publications::Publication;

#[allow(clippy::all)]
mod api {
    tonic::include_proto!("csi.v1");
}

/// Long enough to format a large disk.
const CALL_TIMEOUT: Duration = Duration::from_secs(120);

/// What is needed to stage and publish one volume for one pod. It holds secrets, and so has no `Debug`.
pub struct PublishRequest {
    pub pod: Uid,
    /// The name of the PersistentVolume, or of the pod's volume if it is inline.
    pub name: SmolStr,
    pub volume: VolumeId,
    pub is_inline: bool,
    pub is_attached: bool,
    pub access: AccessKind,
    /// As Kubernetes spells it.
    pub access_mode: String,
    pub read_only: bool,
    pub stage: CallParameters,
    pub publish: CallParameters,
}

pub enum AccessKind {
    Block,
    Files { fs_type: String, options: Vec<String>, group: Option<u32> },
}

/// The parameters of `NodeStageVolume` or of `NodePublishVolume`.
pub struct CallParameters {
    pub attributes: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, String>,
}

pub struct Driver {
    pub name: SmolStr,
    pub node_id: String,
    /// Labels for the Node.
    pub topology: BTreeMap<String, String>,
    max_volumes: Option<i32>,
    capabilities: Vec<Capability>,
    client: NodeClient<Channel>,
}

impl Driver {
    pub async fn connect(name: SmolStr, socket: &Path) -> anyhow::Result<Self> {
        let mut client = NodeClient::new(dial(socket)?);
        let info =
            response("NodeGetInfo", client.node_get_info(with_timeout(api::NodeGetInfoRequest {})).await)?;
        let offer = client.node_get_capabilities(with_timeout(api::NodeGetCapabilitiesRequest {})).await;
        let offer = response("NodeGetCapabilities", offer)?.capabilities;
        ensure!((1..=256).contains(&info.node_id.len()), "its node ID must be 1 to 256 bytes long");
        let topology = BTreeMap::from_iter(info.accessible_topology.unwrap_or_default().segments);
        for (key, value) in &topology {
            let verdict = names::qualified_name(key).and(names::label_value(value));
            verdict.map_err(|problem| anyhow!("its topology {key:?}={value:?} is no label: {problem}"))?;
        }
        Ok(Self {
            name,
            node_id: info.node_id,
            topology,
            max_volumes: i32::try_from(info.max_volumes_per_node).ok().filter(|count| *count > 0),
            capabilities: offer.iter().filter_map(|it| Some(it.rpc?.r#type())).collect(),
            client,
        })
    }

    pub fn stages(&self) -> bool {
        self.capabilities.contains(&Capability::StageUnstageVolume)
    }

    pub fn applies_groups(&self) -> bool {
        self.capabilities.contains(&Capability::VolumeMountGroup)
    }

    /// The driver's entry in the CSINode.
    pub fn entry(&self) -> CSINodeDriver {
        CSINodeDriver {
            name: self.name.to_string(),
            node_id: self.node_id.clone(),
            topology_keys: (!self.topology.is_empty()).then(|| self.topology.keys().cloned().collect()),
            allocatable: self.max_volumes.map(|count| VolumeNodeResources { count: Some(count) }),
        }
    }

    /// Stages the volume first, if the publication has a staging path.
    pub async fn publish(
        &self,
        request: &PublishRequest,
        at: &Publication,
        attachment: BTreeMap<String, String>,
    ) -> anyhow::Result<()> {
        let mut client = self.client.clone();
        let stage = api::NodeStageVolumeRequest {
            volume_id: request.volume.handle.to_string(),
            publish_context: attachment.into_iter().collect(),
            staging_target_path: at.staging.as_deref().map(text).unwrap_or_default(),
            volume_capability: Some(self.capability(request)),
            secrets: request.stage.secrets.clone().into_iter().collect(),
            volume_context: request.stage.attributes.clone().into_iter().collect(),
        };
        if at.staging.is_some() {
            response("NodeStageVolume", client.node_stage_volume(with_timeout(stage.clone())).await)?;
        }
        let publish = api::NodePublishVolumeRequest {
            volume_id: stage.volume_id,
            publish_context: stage.publish_context,
            staging_target_path: stage.staging_target_path,
            target_path: text(&at.target),
            volume_capability: stage.volume_capability,
            readonly: request.read_only,
            secrets: request.publish.secrets.clone().into_iter().collect(),
            volume_context: request.publish.attributes.clone().into_iter().collect(),
        };
        response("NodePublishVolume", client.node_publish_volume(with_timeout(publish)).await).map(drop)
    }

    pub async fn unpublish(&self, volume: &VolumeId, target: &Path) -> anyhow::Result<()> {
        let request = api::NodeUnpublishVolumeRequest {
            volume_id: volume.handle.to_string(),
            target_path: text(target),
        };
        ignore_not_found(
            "NodeUnpublishVolume",
            self.client.clone().node_unpublish_volume(with_timeout(request)).await,
        )
    }

    pub async fn unstage(&self, volume: &VolumeId, staging: &Path) -> anyhow::Result<()> {
        let request = api::NodeUnstageVolumeRequest {
            volume_id: volume.handle.to_string(),
            staging_target_path: text(staging),
        };
        ignore_not_found(
            "NodeUnstageVolume",
            self.client.clone().node_unstage_volume(with_timeout(request)).await,
        )
    }

    fn capability(&self, request: &PublishRequest) -> api::VolumeCapability {
        let counts_writers = self.capabilities.contains(&Capability::SingleNodeMultiWriter);
        let mode = match request.access_mode.as_str() {
            "ReadOnlyMany" => Mode::MultiNodeReaderOnly,
            "ReadWriteMany" => Mode::MultiNodeMultiWriter,
            _ if !counts_writers => Mode::SingleNodeWriter,
            "ReadWriteOncePod" => Mode::SingleNodeSingleWriter,
            _ => Mode::SingleNodeMultiWriter,
        };
        let access_type = match &request.access {
            AccessKind::Block => AccessType::Block(BlockVolume {}),
            AccessKind::Files { fs_type, options, group } => AccessType::Mount(MountVolume {
                fs_type: fs_type.clone(),
                mount_flags: options.clone(),
                volume_mount_group: group
                    .filter(|_| self.applies_groups())
                    .map(|it| it.to_string())
                    .unwrap_or_default(),
            }),
        };
        api::VolumeCapability {
            access_type: Some(access_type),
            access_mode: Some(AccessMode { mode: mode.into() }),
        }
    }
}

/// Connects when it is first used, and again after the other end has restarted.
pub fn dial(socket: &Path) -> anyhow::Result<Channel> {
    Ok(Endpoint::from_shared(format!("unix://{}", socket.display()))?.timeout(CALL_TIMEOUT).connect_lazy())
}

pub fn response<T>(call: &str, result: Result<Response<T>, Status>) -> anyhow::Result<T> {
    result
        .map(Response::into_inner)
        .map_err(|status| anyhow!("{call} failed with {:?}: {}", status.code(), status.message()))
}

/// A driver need not know a volume that it never managed to mount.
fn ignore_not_found<T>(call: &str, result: Result<Response<T>, Status>) -> anyhow::Result<()> {
    match result {
        Err(status) if status.code() == Code::NotFound => Ok(()),
        result => response(call, result).map(drop),
    }
}

/// Tells the driver when the agent will give up.
fn with_timeout<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.set_timeout(CALL_TIMEOUT);
    request
}
