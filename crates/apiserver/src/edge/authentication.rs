//! The stage that gives a request its [`User`], or refuses it.

use std::{ops::Range, sync::Arc};

use flyball_api::{ApiError, ErrorReason};
use http::{HeaderMap, header::AUTHORIZATION, request::Parts};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;

use super::{ClusterSlot, routes::Credentials};
use crate::{
    Cache, Lineage, User,
    access::Access,
    clock::Clock,
    pki::CertificateIdentity,
    revocation::Subject,
    users::{self, AUTHENTICATED},
};

/// Whom a connection's client certificate names.
#[derive(Clone, Debug)]
pub struct ClientCertificate {
    user: Arc<User>,
    /// Checked for each request, since a connection may outlive its certificate, or a wrong clock.
    validity: Range<Timestamp>,
}

impl ClientCertificate {
    pub fn new<'a>(name: &str, groups: impl IntoIterator<Item = &'a str>, expiry: Timestamp) -> Self {
        Self::with(name, groups, Timestamp::MIN..expiry, Lineage::assumed(Subject::User(name.into())))
    }

    pub(crate) fn of(holder: &CertificateIdentity) -> Self {
        let groups = holder.groups.iter().map(String::as_str);
        Self::with(&holder.user, groups, holder.not_before..holder.expiry, holder.lineage.clone())
    }

    fn with<'a>(
        name: &str,
        groups: impl IntoIterator<Item = &'a str>,
        validity: Range<Timestamp>,
        lineage: Lineage,
    ) -> Self {
        let groups = groups.into_iter().chain([AUTHENTICATED]).map(Into::into).collect();
        // A daemon's streams outlast the certificate that it has renewed meanwhile.
        let expiry = Some(validity.end).filter(|&end| end < Timestamp::MAX && !users::is_daemon(name));
        Self {
            user: Arc::new(User { name: name.into(), groups, lineage, expiry, ..User::default() }),
            validity,
        }
    }
}

pub struct Authentication {
    cache: Cache,
    clock: Clock,
    access: Arc<Access>,
    cluster: ClusterSlot,
    pub anonymous: Arc<User>,
}

impl Authentication {
    pub fn new(cache: &Cache, clock: &Clock, access: &Arc<Access>, cluster: &ClusterSlot) -> Self {
        let (name, groups) = ("system:anonymous".into(), vec!["system:unauthenticated".into()]);
        let anonymous = Arc::new(User { name, groups, ..User::default() });
        Self {
            cache: cache.clone(),
            clock: clock.clone(),
            access: access.clone(),
            cluster: cluster.clone(),
            anonymous,
        }
    }

    /// Whose credentials the request shows.
    pub async fn identify(&self, head: &Parts, wanted: Credentials) -> Result<Arc<User>, ApiError> {
        let certified_at = |time: Timestamp| {
            let certificate = head.extensions.get::<ClientCertificate>()?;
            certificate.validity.contains(&time).then(|| certificate.user.clone())
        };
        let user = match wanted {
            Credentials::None => return Ok(self.anonymous.clone()),
            Credentials::Any => match (certified_at(self.clock.now()), bearer(&head.headers)) {
                (None, Some(token)) => {
                    self.access.authenticate(&self.cache, &self.clock, token).await?.map(Arc::new)
                }
                (certified, _) => certified,
            },
            Credentials::Certificate => certified_at(self.clock.now()),
            Credentials::RenewableCertificate => certified_at(self.clock.now())
                .or_else(|| certified_at(self.cluster.get()?.pki.earliest_now())),
        };
        let user = user.ok_or_else(|| {
            let message = match wanted {
                Credentials::Any => "Unauthorized",
                _ => "this call needs an unexpired certificate of this cluster",
            };
            ApiError::new(ErrorReason::Unauthorized, message)
        })?;
        user.lineage.check(&self.cache).map(|()| user)
    }

    pub fn impersonate(&self, caller: &User, wanted: User) -> Result<Arc<User>, ApiError> {
        self.access.impersonate(&self.cache, caller, wanted).map(Arc::new)
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Whom the `Impersonate-*` headers ask to act as.
pub fn impersonation(headers: &HeaderMap) -> Result<Option<User>, ApiError> {
    let mut wanted: Option<User> = None;
    for (name, value) in headers {
        let Some(part) = name.as_str().strip_prefix("impersonate-") else { continue };
        let not_text = |_| ApiError::bad_request(format_args!("the header {name} is not valid UTF-8"));
        let (user, text) =
            (wanted.get_or_insert_default(), str::from_utf8(value.as_bytes()).map_err(not_text)?);
        match (part, part.strip_prefix("extra-")) {
            ("user", _) => user.name = text.into(),
            ("uid", _) => user.uid = text.into(),
            ("group", _) => user.groups.push(text.into()),
            (_, Some(key)) => {
                let key = percent_decode_str(key).decode_utf8().map_err(not_text)?.into_owned();
                user.extra.entry(key).or_default().push(text.into());
            }
            _ => return Err(ApiError::bad_request(format_args!("unknown header {name}"))),
        }
    }
    if wanted.as_ref().is_some_and(|user| user.name.is_empty()) {
        return Err(ApiError::bad_request("impersonation needs the header Impersonate-User"));
    }
    Ok(wanted)
}
