//! `flyball.v1.Cluster`: the calls that involve the cluster's keys.
//!
//! They stand outside the roles and tokens of `access`. Only the connection's certificate counts, or for
//! a machine that is joining, its join token.

mod issued;
mod join;
mod revoke;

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
    StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use rcgen::SubjectPublicKeyInfo;
use tonic::{Extensions, Request, Response, Status};
use tracing::info;

use self::issued::{Issued, Terms};
pub use self::join::Replication;
use crate::{
    Api, ClientCertificate, Lineage, User,
    access::MASTERS,
    backup::Backup,
    edge::StreamGuard,
    pki::{self, Holder, Keys, OwnCertificates, Pki},
    revocation::{Revocations, Subject},
};

/// Strangers may call, so requests are small and arrive promptly.
const REQUEST_BYTES: usize = 16 << 10;
const REQUEST_TIME: Duration = Duration::from_secs(30);

const NODES_GROUP: &str = "system:nodes";

pub struct ClusterService {
    pub api: Api,
    /// Below the encryption.
    pub store: Arc<dyn Store>,
    pub pki: Arc<Pki>,
    pub certificates: Arc<OwnCertificates>,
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
        lineage: &Lineage,
    ) -> Result<String, ApiError> {
        let key = SubjectPublicKeyInfo::from_der(public_key)
            .map_err(|error| ApiError::bad_request(format_args!("cannot use the public key: {error}")))?;
        Ok(pki::to_pem(&self.pki.certify(user, groups, &key, lifetime, lineage).map_err(ApiError::internal)?))
    }

    /// The caller, unless its certificate has been revoked or is not one that `is_current`.
    async fn caller(
        &self,
        extensions: &Extensions,
        is_current: impl FnOnce(&ClientCertificate) -> bool,
    ) -> Result<Arc<User>, ApiError> {
        let certified = extensions.get::<ClientCertificate>().filter(|certified| is_current(certified));
        let user = &certified.ok_or_else(uncertified)?.user;
        self.api.refresh().await?;
        user.lineage.check(self.api.cache()).map(|()| user.clone())
    }

    async fn administrator(&self, extensions: &Extensions, deed: &str) -> Result<Arc<User>, ApiError> {
        let user = self.caller(extensions, |certified| certified.is_valid_at(self.api.now())).await?;
        if user.is_in(MASTERS) {
            return Ok(user);
        }
        Err(forbidden(&format!("{:?} is not in the group {MASTERS}, and so cannot {deed}", user.name)))
    }
}

#[tonic::async_trait]
impl Cluster for ClusterService {
    type BackupStream = BoxStream<'static, Result<proto::BackupPiece, Status>>;

    async fn backup(
        &self,
        request: Request<proto::BackupRequest>,
    ) -> Result<Response<Self::BackupStream>, Status> {
        let user = self.administrator(request.extensions(), "take a backup").await?;
        let by = user.name.clone();
        let (mut keys, service_range) = (self.keys.clone(), self.api.0.config.service_range);
        keys.encryption.take_if(|_| request.get_ref().without_encryption_keys);
        // The answer begins at once, since reading a large store may outlast a client's patience for that.
        let snapshot = self.store.subscribe();
        let pieces = snapshot.map_ok(move |(snapshot, _)| {
            info!(?by, revision = snapshot.revision, "taking a backup");
            let pieces = Backup::new(snapshot, service_range, keys).into_pieces();
            stream::iter(pieces.map(|data| Ok(proto::BackupPiece { data })))
        });
        let unavailable = |error| ApiError::new(ErrorReason::ServiceUnavailable, error);
        let pieces = pieces.map_err(unavailable).try_flatten_stream();
        let guard = StreamGuard::new(&self.api, user, |_, _| Ok(()));
        Ok(Response::new(guard.wrap(pieces).map_err(Status::from).boxed()))
    }

    async fn issue(
        &self,
        request: Request<proto::IssueRequest>,
    ) -> Result<Response<proto::IssueResponse>, Status> {
        let by = self.administrator(request.extensions(), "issue credentials").await?;
        let proto::IssueRequest { user, groups, public_key, seconds } = request.get_ref();
        if user.is_empty() || groups.iter().any(String::is_empty) {
            return Err(ApiError::bad_request("a user or a group needs a name").into());
        }
        let lifetime = (*seconds > 0).then(|| Duration::from_secs((*seconds).into()));
        let subject = Subject::User(user.into());
        let lineage = Revocations::stored(self.api.cache())?.lineage_for(subject.clone(), &by.lineage);
        let certificate = self.certify(user, groups, public_key, lifetime, &lineage)?;
        let expiry = lifetime.map_or_else(|| self.pki.next_expiry(), |lifetime| self.api.now() + lifetime);
        let terms = Terms::Certificate { groups: groups.clone(), expiry };
        Issued { subject, issuer: Some(Subject::User(by.name.clone())), lineage, terms }
            .save(&self.api)
            .await?;
        info!(by = ?by.name, ?user, ?groups, "certificate issued");
        Ok(Response::new(proto::IssueResponse { certificate }))
    }

    async fn invite(
        &self,
        request: Request<proto::InviteRequest>,
    ) -> Result<Response<proto::InviteResponse>, Status> {
        let by = self.administrator(request.extensions(), "make a join token").await?;
        let proto::InviteRequest { control_plane, seconds } = *request.get_ref();
        let role = if control_plane { self.replication().map(|_| Role::ControlPlane)? } else { Role::Node };
        let token =
            self.pki.invite(role, seconds, &Revocations::stored(self.api.cache())?, &by.lineage).reveal();
        let verified =
            self.pki.verify_token(&token).ok_or_else(|| ApiError::internal("the token is unusable"))?;
        Issued::token(&verified, Some(Subject::User(by.name.clone()))).save(&self.api).await?;
        info!(by = ?by.name, ?role, seconds, subject = %verified.subject, "join token made");
        Ok(Response::new(proto::InviteResponse { token }))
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
        // A certificate that only the setting of the clock has made expire is renewed too.
        let times = [self.api.now(), self.pki.earliest_now()];
        self.caller(request.extensions(), |certified| times.iter().any(|&time| certified.is_valid_at(time)))
            .await?;
        let holder = request.extensions().get::<Arc<Holder>>().ok_or_else(uncertified)?;
        let Holder { user, groups, public_key, expiry, lineage, .. } = &**holder;
        let is_node = user.starts_with(User::NODE_PREFIX) && groups.iter().any(|group| group == NODES_GROUP);
        if !is_node && !User::DAEMONS.contains(&user.as_str()) {
            return Err(forbidden("only the certificates of daemons and nodes are renewed").into());
        }
        let (certificate, expiry) = if self.pki.due_in(*expiry).is_zero() {
            info!(?user, "renewing a certificate");
            (self.certify(user, groups, public_key, None, lineage)?, self.pki.next_expiry())
        } else {
            (String::new(), *expiry)
        };
        // Rounded up, so that the caller does not come back a moment too soon.
        let due_in_milliseconds = self.pki.due_in(expiry).as_millis() as u64 + 1;
        Ok(Response::new(proto::RenewResponse { certificate, due_in_milliseconds }))
    }

    async fn revoke(
        &self,
        request: Request<proto::RevokeRequest>,
    ) -> Result<Response<proto::RevokeResponse>, Status> {
        let by = self.administrator(request.extensions(), "revoke credentials").await?;
        Ok(Response::new(self.revoke_for(&by, request.get_ref()).await?))
    }

    async fn list_credentials(
        &self,
        request: Request<proto::ListCredentialsRequest>,
    ) -> Result<Response<proto::ListCredentialsResponse>, Status> {
        self.administrator(request.extensions(), "list credentials").await?;
        Ok(Response::new(self.credentials()?))
    }
}

fn uncertified() -> ApiError {
    ApiError::new(ErrorReason::Unauthorized, "this call needs an unexpired certificate of this cluster")
}

fn forbidden(why: &str) -> ApiError {
    ApiError::new(ErrorReason::Forbidden, format_args!("forbidden: {why}"))
}
