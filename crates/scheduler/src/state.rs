//! What a scheduling decision reads.

use std::collections::BTreeMap;

use flyball_api::{ObjectKey, SmolStr};
use flyball_control_loop::Snapshot;

use crate::cache::NodeCache;

/// The cache has seen every change that the snapshot holds.
#[derive(Clone, Copy)]
pub struct State<'a> {
    pub cluster: &'a Snapshot,
    pub cache: &'a NodeCache,
    pub assumed_claims: &'a AssumedClaims,
}

/// By claim, the choices that the scheduler has made and that the snapshot does not show yet.
pub type AssumedClaims = BTreeMap<ObjectKey, AssumedClaim>;

#[derive(Clone)]
pub struct AssumedClaim {
    pub pod: ObjectKey,
    pub node: SmolStr,
    /// `None` if a volume is to be provisioned.
    pub volume: Option<ObjectKey>,
}
