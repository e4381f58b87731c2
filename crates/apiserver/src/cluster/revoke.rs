//! Revoking at an administrator's request, and saying what that does and does not end.

use flyball_api::{
    ApiError, ErrorReason, ObjectKey,
    proto::{self, revoke_request},
};
use flyball_credentials::join_token::Role;
use itertools::Itertools;
use tracing::info;

use super::{
    ClusterService,
    issued::{Credential, Issued},
    join::key_of,
};
use crate::{
    User, access,
    registry::NODES,
    revocation::{Revocation, Revocations, Subject},
    users::{self, ADMINISTRATOR, MASTERS},
};

const NEW_DAEMON_CREDENTIALS: &str =
    "`flyball down` and `flyball up`, or `flyball init` or `flyball join` with --force, issue new ones";
const END_TOKENS: &str = "to end a ServiceAccount's tokens, delete it and create it again";
const KEYS_STAY: &str = "the cluster's keys, which cannot be revoked";

impl ClusterService {
    pub async fn revoke_for(
        &self,
        by: &User,
        request: &proto::RevokeRequest,
    ) -> Result<proto::RevokeResponse, ApiError> {
        let subject = self.subject_of(request)?;
        let (before, revocation) = loop {
            let previous = self.api.cache().hidden(&subject.revocation_key());
            let before = Revocations::stored(self.api.cache())?;
            if !(request.force || before.get(&subject).is_some()) {
                self.require_known(&subject, request)?;
            }
            let mut revocation = before.next(subject.clone(), &by.name, self.api.now(), request.keep_issued);
            revocation.keys = revocation.keys.into_iter().chain(self.keys_of(&subject)).unique().collect();
            let outcome = self.api.committer().commit(revocation.write(previous.as_ref())).await?;
            if outcome.failed_condition.is_none() {
                break (before, revocation);
            }
        };
        info!(by = ?by.name, subject = ?subject.to_string(), "credentials revoked");

        let mut valid = Issued::all(self.api.cache());
        valid.retain(|issued| issued.is_valid(self.api.now(), &before));
        let mut notes = self.notes(request, &revocation, &valid);
        if let Err(error) = self.certificates.write_files(self.api.cache()) {
            notes.push(format!("the API server will try again to update its own files: {error:#}"));
        }
        let also =
            valid.iter().filter(|issued| issued.subject != subject && revocation.ends(&issued.lineage));
        let also_revoked = also.map(Issued::to_message).collect();
        Ok(proto::RevokeResponse { revocation: Some(to_message(&revocation)), also_revoked, notes })
    }

    pub fn credentials(&self) -> Result<proto::ListCredentialsResponse, ApiError> {
        let (revocations, issued) = (Revocations::stored(self.api.cache())?, Issued::all(self.api.cache()));
        let valid = issued.iter().filter(|issued| issued.is_valid(self.api.now(), &revocations));
        Ok(proto::ListCredentialsResponse {
            valid: valid.map(Issued::to_message).collect(),
            revocations: revocations.iter().sorted_by_key(|it| it.sequence).map(to_message).collect(),
        })
    }

    fn subject_of(&self, request: &proto::RevokeRequest) -> Result<Subject, ApiError> {
        use revoke_request::Subject as Named;
        match request.subject.as_ref() {
            Some(Named::User(name)) if !name.is_empty() => Ok(Subject::User(name.into())),
            _ if request.keep_issued => Err(ApiError::bad_request("keep_issued applies only to a user")),
            Some(Named::Node(name)) if !name.is_empty() => Ok(Subject::node(name)),
            Some(Named::Token(id)) if id.chars().all(|c| c.is_ascii_hexdigit()) => {
                Ok(Subject::Token(id.into()))
            }
            Some(Named::Token(text)) => {
                self.pki.verify_token(text).map(|token| token.subject).ok_or_else(|| {
                    ApiError::new(
                        ErrorReason::NotFound,
                        "that is neither a join token of this cluster nor the id of one",
                    )
                })
            }
            Some(Named::AllTokens(true)) => Ok(Subject::Tokens),
            _ => Err(ApiError::bad_request("name a user, a node or a join token")),
        }
    }

    /// So that a mistyped name does not pass for a revocation.
    fn require_known(&self, subject: &Subject, request: &proto::RevokeRequest) -> Result<(), ApiError> {
        let cache = self.api.cache();
        let (is_known, advice) = match (subject, subject.kind_and_name()) {
            (Subject::Tokens, _) => return Ok(()),
            (Subject::Token(_), _) => {
                (self.role_of_token(request).is_some(), "--all revokes those that it lacks")
            }
            (_, ("node", name)) => (
                cache.get(&NODES, &ObjectKey::cluster_wide(name)).is_some(),
                "--force revokes the name anyway",
            ),
            (Subject::User(name), _) if users::service_account(name).is_some() => (false, END_TOKENS),
            (Subject::User(name), _) => (
                name == ADMINISTRATOR
                    || users::is_daemon(name)
                    || access::is_bound(cache, name)
                    || self.api.has_changes_by(name),
                "--force revokes the name anyway",
            ),
        };
        if is_known || !Issued::to(self.api.cache(), subject).is_empty() {
            return Ok(());
        }
        let message = format_args!(
            "nothing was revoked: the cluster knows no {subject}; see `flyball revoke list`; {advice}"
        );
        Err(ApiError::new(ErrorReason::NotFound, message))
    }

    /// If the request holds the token itself.
    fn role_of_token(&self, request: &proto::RevokeRequest) -> Option<Role> {
        let Some(revoke_request::Subject::Token(text)) = &request.subject else { return None };
        Some(self.pki.verify_token(text)?.role)
    }

    fn keys_of(&self, subject: &Subject) -> Vec<String> {
        let ("node", name) = subject.kind_and_name() else { return Vec::new() };
        let node = self.api.cache().get(&NODES, &ObjectKey::cluster_wide(name));
        let joined =
            Issued::to(self.api.cache(), subject).into_iter().filter_map(|issued| match issued.credential {
                Credential::Node { key, .. } => Some(key),
                _ => None,
            });
        joined.chain(node.as_ref().and_then(key_of)).collect()
    }

    /// `valid` is what was so before the revocation.
    fn notes(
        &self,
        request: &proto::RevokeRequest,
        revocation: &Revocation,
        valid: &[Issued],
    ) -> Vec<String> {
        let subject = &revocation.subject;
        let own = || valid.iter().filter(|issued| issued.subject == *subject);
        let mut notes = Vec::new();
        match subject.kind_and_name() {
            ("node", name) => {
                notes.push(format!(
                    "its Node stays until `flyball delete node {name}`; change the Secrets that its pods used"
                ));
                let tokens = own().filter_map(|node| node.issuer.as_ref()).unique();
                let open = tokens.filter(|&token| valid.iter().any(|issued| issued.subject == *token));
                notes.extend(
                    open.map(|token| format!("`flyball revoke {token}` ends the token that it joined with")),
                );
            }
            ("user", ADMINISTRATOR) => notes.push(match &self.certificates.kubeconfig {
                Some(file) => format!("the API server has written new credentials to {}", file.display()),
                None => "each API server writes new credentials where it keeps the administrator's".into(),
            }),
            ("user", name) if users::is_daemon(name) => {
                notes.push(format!(
                    "that daemon does nothing until it has credentials; {NEW_DAEMON_CREDENTIALS}"
                ));
            }
            ("user", name) if users::service_account(name).is_some() => {
                notes.push(format!("only certificates of that name have ended; {END_TOKENS}"));
            }
            _ => {}
        }

        if *subject == Subject::administrator() && !request.keep_issued {
            notes.push(
                "people's certificates and join tokens from a Flyball without `revoke` have ended too".into(),
            );
        }

        let is_administrator = |issued: &Issued| matches!(&issued.credential, Credential::Certificate { groups, .. } if groups.iter().any(|it| it == MASTERS));
        if *subject == Subject::administrator() || own().any(is_administrator) {
            notes
                .push(format!("a backup taken with them holds {KEYS_STAY}; the API servers log each backup"));
        }
        let ended =
            valid.iter().filter(|issued| issued.subject == *subject || revocation.ends(&issued.lineage));
        if ended
            .clone()
            .any(|issued| matches!(issued.credential, Credential::Token { control_plane: true, .. }))
            || self.role_of_token(request) == Some(Role::ControlPlane)
        {
            notes.push(format!("whoever has used a token for the control plane holds {KEYS_STAY}"));
        }
        let joined = valid.iter().filter(|issued| match &issued.credential {
            Credential::Node { token, .. } => {
                issued.issuer.as_ref() == Some(subject) || revocation.ends(token)
            }
            _ => false,
        });
        let joined = joined.map(|node| node.subject.kind_and_name().1).unique().join(", ");
        if !joined.is_empty() {
            notes.push(format!("nodes that have joined keep their own credentials: {joined}"));
        }
        notes
    }
}

fn to_message(revocation: &Revocation) -> proto::Revocation {
    let (kind, name) = revocation.subject.kind_and_name();
    proto::Revocation {
        kind: kind.into(),
        name: name.into(),
        unix_seconds: revocation.time.as_second(),
        by: revocation.by.to_string(),
    }
}
