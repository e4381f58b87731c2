//! Who is asking, what they ask for, and the trait that decides whether they may.

use std::collections::BTreeMap;

use flyball_api::{ApiError, ResourceId};
use jiff::Timestamp;
use smol_str::SmolStr;

use crate::{Cache, Lineage, Selection, Target, users};

/// An authenticated caller.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    pub name: SmolStr,
    pub uid: SmolStr,
    pub groups: Vec<SmolStr>,
    pub extra: BTreeMap<String, Vec<String>>,
    /// The name of whoever is acting as this user.
    pub impersonator: Option<SmolStr>,
    /// The lineage of the caller's own credentials, also while it impersonates.
    pub lineage: Lineage,
    /// When the caller's credentials expire, which ends its streams. Only people's certificates and ID tokens have one.
    pub expiry: Option<Timestamp>,
}

impl User {
    /// The API server itself.
    pub fn system() -> Self {
        Self { name: users::API_SERVER.into(), groups: vec![users::MASTERS.into()], ..Self::default() }
    }

    pub fn is_in(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }
}

/// What a request would do, in the terms of Kubernetes' access rules.
#[derive(Clone, Copy, Debug)]
pub struct Attributes<'a> {
    pub verb: &'a str,
    pub resource: &'a ResourceId,
    pub subresource: &'a str,
    pub namespace: &'a str,
    /// For a request about a collection, the name that its field selector requires, if any.
    pub name: &'a str,
    pub selection: Option<&'a Selection>,
}

impl<'a> Attributes<'a> {
    pub fn of(verb: &'a str, target: &'a Target) -> Self {
        let Target { resource, subresource, key, .. } = target;
        // A Namespace counts as being inside itself, so that a Role there can grant access to it.
        let namespace = if *resource == crate::registry::NAMESPACES { &key.name } else { &key.namespace };
        Self { verb, resource, subresource, namespace, name: &key.name, selection: None }
    }

    pub fn selecting(verb: &'a str, selection: &'a Selection) -> Self {
        Self {
            verb,
            resource: &selection.resource,
            subresource: "",
            namespace: &selection.namespace,
            name: selection.fields.required("metadata.name").map_or("", SmolStr::as_str),
            selection: Some(selection),
        }
    }
}

pub trait Authorizer: Send + Sync {
    /// Refuses with the reason Forbidden.
    fn authorize(&self, cache: &Cache, user: &User, attributes: &Attributes) -> Result<(), ApiError>;

    /// For a path that names no resource.
    fn allows_path(&self, _cache: &Cache, _user: &User, _verb: &str, _path: &str) -> bool {
        false
    }
}

/// Lets every caller do everything, for a cluster that exists only in memory.
pub struct AllowAll;

impl Authorizer for AllowAll {
    fn authorize(&self, _: &Cache, _: &User, _: &Attributes) -> Result<(), ApiError> {
        Ok(())
    }

    fn allows_path(&self, _: &Cache, _: &User, _: &str, _: &str) -> bool {
        true
    }
}
