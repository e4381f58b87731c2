//! `flyball.v1.Cluster`: the calls that involve the cluster's keys.
//!
//! They stand outside the roles and tokens of `access`. Only the connection's certificate counts, or for
//! a machine that is joining, its join token.

mod issued;
mod join;
mod revoke;
mod signer;

use std::{sync::Arc, time::Duration};

use flyball_api::{ApiError, ErrorReason, proto};
use flyball_credentials::join_token::Role;
use flyball_store::Store;
use futures::{Stream, TryFutureExt, stream};
use ipnet::IpNet;
use rcgen::SubjectPublicKeyInfo;
use tracing::info;

use self::issued::{Credential, Issued};
pub use self::{join::Replication, signer::Signer};
use crate::{
    Api, Lineage, User,
    backup::Backup,
    own_certificates::OwnCertificates,
    pki::{self, CertificateIdentity, Keys, Pki},
    revocation::{Revocations, Subject},
};

pub struct ClusterService {
    pub api: Api,
    /// Below the encryption.
    pub store: Arc<dyn Store>,
    pub pki: Arc<Pki>,
    pub certificates: Arc<OwnCertificates>,
    /// As they were at start-up, whatever has become of their files.
    pub keys: Keys,
    pub service_range: IpNet,
    /// Nothing, for a store that only one server can use.
    pub replication: Option<Replication>,
}

impl ClusterService {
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

    pub fn backup(
        &self,
        user: &User,
        request: proto::BackupRequest,
    ) -> impl Stream<Item = Result<proto::BackupPiece, ApiError>> + use<> {
        let by = user.name.clone();
        let (mut keys, service_range) = (self.keys.clone(), self.service_range);
        keys.encryption.take_if(|_| request.without_encryption_keys);
        // The answer begins at once, since reading a large store may outlast a client's timeout for that.
        let snapshot = self.store.subscribe();
        let pieces = snapshot.map_ok(move |(snapshot, _)| {
            info!(?by, revision = snapshot.revision, "taking a backup");
            let pieces = Backup::new(snapshot, service_range, keys).into_pieces();
            stream::iter(pieces.map(|data| Ok(proto::BackupPiece { data })))
        });
        let unavailable = |error| ApiError::new(ErrorReason::ServiceUnavailable, error);
        pieces.map_err(unavailable).try_flatten_stream()
    }

    pub async fn issue(
        &self,
        by: &User,
        request: &proto::IssueRequest,
    ) -> Result<proto::IssueResponse, ApiError> {
        let proto::IssueRequest { user, groups, public_key, seconds } = request;
        if user.is_empty() || groups.iter().any(String::is_empty) {
            return Err(ApiError::bad_request("a user or a group needs a name"));
        }
        let lifetime = (*seconds > 0).then(|| Duration::from_secs((*seconds).into()));
        let subject = Subject::User(user.into());
        let lineage = Revocations::stored(self.api.cache())?.lineage_for(subject.clone(), &by.lineage);
        let certificate = self.certify(user, groups, public_key, lifetime, &lineage)?;
        let expiry = lifetime.map_or_else(|| self.pki.next_expiry(), |lifetime| self.api.now() + lifetime);
        let credential = Credential::Certificate { groups: groups.clone(), expiry };
        Issued {
            subject,
            issuer: Some(Subject::User(by.name.clone())),
            requester: None,
            lineage,
            credential,
        }
        .save(self.api.committer(), self.api.now())
        .await?;
        info!(by = ?by.name, ?user, ?groups, "certificate issued");
        Ok(proto::IssueResponse { certificate })
    }

    pub async fn invite(
        &self,
        by: &User,
        request: proto::InviteRequest,
    ) -> Result<proto::InviteResponse, ApiError> {
        let proto::InviteRequest { control_plane, seconds } = request;
        let role = if control_plane { self.replication().map(|_| Role::ControlPlane)? } else { Role::Node };
        let token =
            self.pki.invite(role, seconds, &Revocations::stored(self.api.cache())?, &by.lineage).reveal();
        let verified =
            self.pki.verify_token(&token).ok_or_else(|| ApiError::internal("the token is unusable"))?;
        Issued::token(&verified, Some(Subject::User(by.name.clone())))
            .save(self.api.committer(), self.api.now())
            .await?;
        info!(by = ?by.name, ?role, seconds, subject = %verified.subject, "join token made");
        Ok(proto::InviteResponse { token })
    }

    /// For a daemon or a node.
    pub fn renew(&self, holder: &CertificateIdentity) -> Result<proto::RenewResponse, ApiError> {
        let CertificateIdentity { user, groups, public_key, expiry, lineage, .. } = holder;
        let (certificate, expiry) = if self.pki.due_in(*expiry).is_zero() {
            info!(?user, "renewing a certificate");
            (self.certify(user, groups, public_key, None, lineage)?, self.pki.next_expiry())
        } else {
            (String::new(), *expiry)
        };
        // Rounded up, so that the caller does not come back a moment too soon.
        let due_in_milliseconds = self.pki.due_in(expiry).as_millis() as u64 + 1;
        Ok(proto::RenewResponse { certificate, due_in_milliseconds })
    }
}

fn forbidden(why: &str) -> ApiError {
    ApiError::new(ErrorReason::Forbidden, format_args!("forbidden: {why}"))
}
