//! The layer that gives every request a [`User`], or refuses it.

use std::{ops::Range, sync::Arc};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::Response,
};
use flyball_api::{ApiError, ErrorReason};
use http::{HeaderMap, header::AUTHORIZATION};
use jiff::Timestamp;
use percent_encoding::percent_decode_str;

use super::{Edge, Protocol};
use crate::{Lineage, User, access::AUTHENTICATED, pki::Holder, revocation::Subject};

/// Whom a connection's client certificate names.
#[derive(Clone, Debug)]
pub struct ClientCertificate {
    pub(crate) user: Arc<User>,
    /// Checked for each request, since a connection may outlive its certificate, or a wrong clock.
    validity: Range<Timestamp>,
}

impl ClientCertificate {
    pub fn new<'a>(name: &str, groups: impl IntoIterator<Item = &'a str>, expiry: Timestamp) -> Self {
        Self::with(name, groups, Timestamp::MIN..expiry, Lineage::assumed(Subject::User(name.into())))
    }

    pub(crate) fn of(holder: &Holder) -> Self {
        let groups = holder.groups.iter().map(String::as_str);
        Self::with(&holder.user, groups, holder.not_before..holder.expiry, holder.lineage.clone())
    }

    pub(crate) fn is_valid_at(&self, time: Timestamp) -> bool {
        self.validity.contains(&time)
    }

    fn with<'a>(
        name: &str,
        groups: impl IntoIterator<Item = &'a str>,
        validity: Range<Timestamp>,
        lineage: Lineage,
    ) -> Self {
        let groups = groups.into_iter().chain([AUTHENTICATED]).map(Into::into).collect();
        // A daemon's streams outlast the certificate that it has renewed meanwhile.
        let expiry = Some(validity.end).filter(|&end| end < Timestamp::MAX && !User::is_daemon_name(name));
        Self {
            user: Arc::new(User { name: name.into(), groups, lineage, expiry, ..User::default() }),
            validity,
        }
    }
}

pub async fn authenticate(State(edge): State<Arc<Edge>>, mut request: Request, next: Next) -> Response {
    // Tokens, roles and served kinds are read from the cache too, so this comes before everything.
    let fresh = if request.uri().path() == "/metrics" { Ok(()) } else { edge.api.refresh().await };
    match fresh.and_then(|()| identify(&edge, &request)) {
        Ok(user) => {
            request.extensions_mut().insert(user);
            next.run(request).await
        }
        Err(error) => Protocol::of(request.headers()).refuse(error),
    }
}

fn identify(edge: &Edge, request: &Request) -> Result<Arc<User>, ApiError> {
    let api = &edge.api;
    let certified =
        request.extensions().get::<ClientCertificate>().filter(|certified| certified.is_valid_at(api.now()));
    let user = certified
        .map(|certified| certified.user.clone())
        .or_else(|| edge.access.authenticate(api, bearer(request.headers())?).map(Arc::new))
        .ok_or_else(|| ApiError::new(ErrorReason::Unauthorized, "Unauthorized"))?;
    user.lineage.check(api.cache())?;
    match disguise(request.headers())? {
        Some(disguise) => edge.access.impersonate(api.cache(), &user, disguise).map(Arc::new),
        None => Ok(user),
    }
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// Whom the `Impersonate-*` headers ask to act as.
fn disguise(headers: &HeaderMap) -> Result<Option<User>, ApiError> {
    let mut disguise: Option<User> = None;
    for (name, value) in headers {
        let Some(part) = name.as_str().strip_prefix("impersonate-") else { continue };
        let not_text = |_| ApiError::bad_request(format_args!("the header {name} is not valid UTF-8"));
        let (user, text) =
            (disguise.get_or_insert_default(), str::from_utf8(value.as_bytes()).map_err(not_text)?);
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
    if disguise.as_ref().is_some_and(|user| user.name.is_empty()) {
        return Err(ApiError::bad_request("impersonation needs the header Impersonate-User"));
    }
    Ok(disguise)
}
