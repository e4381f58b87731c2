//! Ways to find objects other than by their key.

use flyball_api::{Kind, Object, SmolStr, kinds::PodView};

use super::downcast;

/// Maps each `K` to some index terms. An index is built when it is first used, and maintained from then on.
///
/// ```
/// # use flyball_api::kinds::PodView;
/// # use flyball_control_loop::{Index, Snapshot};
/// static BY_SUBDOMAIN: Index<PodView> = Index(|pod| vec![pod.spec.subdomain.clone()]);
/// assert!(Snapshot::default().indexed(&BY_SUBDOMAIN, "db").is_empty());
/// ```
pub struct Index<K: ?Sized>(pub fn(&K) -> Vec<SmolStr>);

/// An index with its kind erased. Its address is its identity.
pub(super) trait AnyIndex: Sync {
    fn of(&self, object: &dyn Object) -> Vec<SmolStr>;
}

impl<K: Kind> AnyIndex for Index<K> {
    fn of(&self, object: &dyn Object) -> Vec<SmolStr> {
        downcast(object).map(self.0).unwrap_or_default()
    }
}

impl AnyIndex for Index<dyn Object> {
    fn of(&self, object: &dyn Object) -> Vec<SmolStr> {
        self.0(object)
    }
}

/// The term in [`OWNERS`] of the objects that nothing controls. No uid is empty.
pub(super) const NO_CONTROLLER: &str = "";

pub(super) static OWNERS: Index<dyn Object> = Index(|object| {
    let uids = object.meta().owner_references.iter().map(|owner| owner.uid.as_str());
    uids.chain(object.meta().controller().is_none().then_some(NO_CONTROLLER)).map(SmolStr::from).collect()
});

pub(super) static LABELS: Index<dyn Object> =
    Index(|object| object.meta().labels.iter().map(|(key, value)| label_term(key, value)).collect());

pub(super) static LABELS_OF_ORPHANS: Index<dyn Object> =
    Index(|object| if object.meta().controller().is_none() { LABELS.0(object) } else { Vec::new() });

pub(super) static NODES: Index<PodView> = Index(|pod| pod.node().cloned().into_iter().collect());

pub(super) fn label_term(key: &str, value: &str) -> SmolStr {
    [key, "=", value].into_iter().collect()
}
