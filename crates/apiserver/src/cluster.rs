//! `flyball.v1.Cluster`: the calls that involve the cluster's keys.
//!
//! They stand outside the roles and tokens of `access`. Only the connection's certificate counts, or for
//! a machine that is joining, its join token.

mod join;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    middleware::{Next, from_fn},
};
use flyball_api::{
    ApiError, ErrorReason,
    proto::{
        self,
        cluster_server::{self, Cluster, ClusterServer},
    },
};
use flyball_credentials::join_token::Role;
use flyball_store::Store;
use futures::{
    StreamExt, TryFutureExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use rcgen::SubjectPublicKeyInfo;
use tonic::{Request, Response, Status};
use tracing::info;

pub use self::join::Replication;
use crate::{
    Api, User,
    access::MASTERS,
    backup::Backup,
    pki::{self, Holder, Keys, Pki},
};

/// Strangers may call, so requests are small and arrive promptly.
const REQUEST_BYTES: usize = 16 << 10;
const REQUEST_TIME: Duration = Duration::from_secs(30);

const NODE_PREFIX: &str = "system:node:";
const NODES_GROUP: &str = "system:nodes";

pub struct ClusterService {
    pub api: Api,
    /// Below the encryption.
    pub store: Arc<dyn Store>,
    pub pki: Arc<Pki>,
    /// As they were at start-up, whatever has become of their files.
    pub keys: Keys,
    /// Nothing, for a store that only one server can use.
    pub replication: Option<Replication>,
}

impl ClusterService {
    pub fn add_to(self, router: Router) -> Router {
        let service = ClusterServer::new(self).max_decoding_message_size(REQUEST_BYTES);
        let promptly = from_fn(async |request: axum::extract::Request, next: Next| {
            let late = ApiError::new(ErrorReason::Timeout, "the request took too long");
            tokio::time::timeout(REQUEST_TIME, next.run(request))
                .await
                .unwrap_or_else(|_| Status::from(late).into_http())
        });
        let path = format!("/{}/{{call}}", cluster_server::SERVICE_NAME);
        router.route(&path, axum::routing::post_service(service).layer(promptly))
    }

    fn certify(
        &self,
        user: &str,
        groups: &[String],
        public_key: &[u8],
        lifetime: Option<Duration>,
    ) -> Result<String, ApiError> {
        let key = SubjectPublicKeyInfo::from_der(public_key)
            .map_err(|error| ApiError::bad_request(format_args!("cannot use the public key: {error}")))?;
        Ok(pki::to_pem(&self.pki.certify(user, groups, &key, lifetime).map_err(ApiError::internal)?))
    }
}

#[tonic::async_trait]
impl Cluster for ClusterService {
    type BackupStream = BoxStream<'static, Result<proto::BackupPiece, Status>>;

    async fn backup(
        &self,
        request: Request<proto::BackupRequest>,
    ) -> Result<Response<Self::BackupStream>, Status> {
        let by = administrator(&request, "take a backup")?.user.clone();
        let (mut keys, service_range) = (self.keys.clone(), self.api.0.config.service_range);
        keys.encryption.take_if(|_| request.get_ref().without_encryption_keys);
        // The answer begins at once, since reading a large store may outlast a client's patience for that.
        let snapshot = self.store.subscribe();
        let pieces = snapshot.map_ok(move |(snapshot, _)| {
            info!(?by, revision = snapshot.revision, "taking a backup");
            let pieces = Backup::new(snapshot, service_range, keys).into_pieces();
            stream::iter(pieces.map(|data| Ok(proto::BackupPiece { data })))
        });
        let unavailable = |error| Status::from(ApiError::new(ErrorReason::ServiceUnavailable, error));
        Ok(Response::new(pieces.map_err(unavailable).try_flatten_stream().boxed()))
    }

    async fn issue(
        &self,
        request: Request<proto::IssueRequest>,
    ) -> Result<Response<proto::IssueResponse>, Status> {
        let by = &administrator(&request, "issue credentials")?.user;
        let proto::IssueRequest { user, groups, public_key, seconds } = request.get_ref();
        if user.is_empty() || groups.iter().any(String::is_empty) {
            return Err(ApiError::bad_request("a user or a group needs a name").into());
        }
        let lifetime = (*seconds > 0).then(|| Duration::from_secs((*seconds).into()));
        let certificate = self.certify(user, groups, public_key, lifetime)?;
        info!(?by, ?user, ?groups, "certificate issued");
        Ok(Response::new(proto::IssueResponse { certificate }))
    }

    async fn invite(
        &self,
        request: Request<proto::InviteRequest>,
    ) -> Result<Response<proto::InviteResponse>, Status> {
        let by = &administrator(&request, "make a join token")?.user;
        let proto::InviteRequest { control_plane, seconds } = *request.get_ref();
        let role = if control_plane { self.replication().map(|_| Role::ControlPlane)? } else { Role::Node };
        info!(?by, ?role, seconds, "join token made");
        Ok(Response::new(proto::InviteResponse { token: self.pki.invite(role, seconds).reveal() }))
    }

    async fn join(
        &self,
        request: Request<proto::JoinRequest>,
    ) -> Result<Response<proto::JoinResponse>, Status> {
        Ok(Response::new(self.admit(request.get_ref()).await?))
    }

    async fn renew(
        &self,
        request: Request<proto::RenewRequest>,
    ) -> Result<Response<proto::RenewResponse>, Status> {
        let Holder { user, groups, public_key, expiry } = holder(&request)?;
        let is_node = user.starts_with(NODE_PREFIX) && groups.iter().any(|group| group == NODES_GROUP);
        if !is_node && !User::DAEMONS.contains(&user.as_str()) {
            return Err(forbidden("only the certificates of daemons and nodes are renewed").into());
        }
        let (certificate, expiry) = if self.pki.due_in(*expiry).is_zero() {
            info!(?user, "renewing a certificate");
            (self.certify(user, groups, public_key, None)?, self.pki.next_expiry())
        } else {
            (String::new(), *expiry)
        };
        // Rounded up, so that the caller does not come back a moment too soon.
        let due_in_milliseconds = self.pki.due_in(expiry).as_millis() as u64 + 1;
        Ok(Response::new(proto::RenewResponse { certificate, due_in_milliseconds }))
    }
}

fn holder<T>(request: &Request<T>) -> Result<&Holder, ApiError> {
    let holder = request.extensions().get::<Arc<Holder>>().filter(|holder| Timestamp::now() < holder.expiry);
    holder.map(Arc::as_ref).ok_or_else(|| {
        ApiError::new(ErrorReason::Unauthorized, "this call needs an unexpired certificate of this cluster")
    })
}

fn administrator<'a, T>(request: &'a Request<T>, deed: &str) -> Result<&'a Holder, ApiError> {
    let holder = holder(request)?;
    if holder.groups.iter().any(|group| group == MASTERS) {
        return Ok(holder);
    }
    Err(forbidden(&format!("{:?} is not in the group {MASTERS}, and so cannot {deed}", holder.user)))
}

fn forbidden(why: &str) -> ApiError {
    ApiError::new(ErrorReason::Forbidden, format_args!("forbidden: {why}"))
}
