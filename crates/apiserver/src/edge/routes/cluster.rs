//! `flyball.v1.Cluster`: the calls that involve the cluster's keys.

use std::sync::Arc;

use flyball_api::{ApiError, ErrorReason};
use futures::{StreamExt, TryStreamExt};
use prost::Message;

use super::Handle;
use crate::{
    User,
    edge::{
        ClusterSlot,
        reply::Reply,
        request::{ClusterCall, Operation, no_such_method},
    },
};

pub struct Cluster(pub ClusterSlot);

#[tonic::async_trait]
impl Handle for Cluster {
    async fn handle(&self, user: Arc<User>, operation: Operation) -> Result<Reply, ApiError> {
        let (Some(cluster), Operation::Cluster(call)) = (self.0.get(), operation) else {
            return Err(no_such_method());
        };
        Ok(Reply::Message(match call {
            ClusterCall::Backup(request) => {
                let pieces = cluster.backup(&user, request).map_ok(|piece| piece.encode_to_vec());
                return Ok(Reply::Messages(pieces.boxed()));
            }
            ClusterCall::Issue(request) => cluster.issue(&user, &request).await?.encode_to_vec(),
            ClusterCall::Invite(request) => cluster.invite(&user, request).await?.encode_to_vec(),
            ClusterCall::Join(request) => cluster.admit(&request).await?.encode_to_vec(),
            ClusterCall::Renew(holder) => {
                let missing =
                    || ApiError::new(ErrorReason::Unauthorized, "the connection has no certificate");
                cluster.renew(&*holder.ok_or_else(missing)?)?.encode_to_vec()
            }
            ClusterCall::Revoke(request) => cluster.revoke_for(&user, &request).await?.encode_to_vec(),
            ClusterCall::ListCredentials => cluster.credentials()?.encode_to_vec(),
        }))
    }
}
