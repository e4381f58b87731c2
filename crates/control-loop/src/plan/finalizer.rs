//! Orders a controller's work around its finalizer, so that a crash at any point leaks nothing.

use flyball_api::Kind;

use crate::{Plan, Reason, Write};

#[derive(Debug)]
enum Finalizer {
    Hold,
    Release,
}

impl Reason for Finalizer {}

impl Plan {
    /// The plan for an object that must be cleaned up after, since what it stands for is out of the
    /// garbage collector's reach.
    ///
    /// `maintain` is called only once `finalizer` is stored on the object, and `clean_up` once the
    /// object is being deleted, even if `maintain` never was. The finalizer is removed when all that
    /// `clean_up` planned has succeeded, unless it [waits](Self::wait). A finalizer's name has a domain, as
    /// in `example.com/files`.
    ///
    /// ```
    /// # use flyball_control_loop::{kinds::ConfigMap, *};
    /// fn plan(map: &ConfigMap) -> Plan {
    ///     Plan::with_finalizer(
    ///         map,
    ///         "example.com/backup",
    ///         |plan| plan.effect("upload", async { Ok(None) }, "wanted"),
    ///         |plan| plan.effect("erase", async { Ok(None) }, "deleted"),
    ///     )
    /// }
    ///
    /// let mut map = ConfigMap::default();
    /// map.metadata.name = "keys".into();
    /// assert_eq!(plan(&map).to_string(), "patch ConfigMap keys: Hold");
    /// map.metadata.finalizers.push("example.com/backup".into());
    /// assert_eq!(plan(&map).to_string(), r#"upload: "wanted""#);
    /// map.metadata.deletion_timestamp = Some(Timestamp::UNIX_EPOCH);
    /// assert_eq!(plan(&map).to_string(), "erase: \"deleted\"\nthen patch ConfigMap keys: Release");
    /// ```
    pub fn with_finalizer<K: Kind + PartialEq>(
        object: &K,
        finalizer: &str,
        maintain: impl FnOnce(&mut Self),
        clean_up: impl FnOnce(&mut Self),
    ) -> Self {
        let mut plan = Self::about(object);
        match (object.meta().is_deleting(), object.meta().has_finalizer(finalizer)) {
            (false, false) => {
                let hold = Write::update(object, |held| held.meta_mut().finalizers.push(finalizer.into()));
                plan.write(hold, Finalizer::Hold);
            }
            (false, true) => maintain(&mut plan),
            (true, true) => {
                clean_up(&mut plan);
                if plan.waits.is_empty() && plan.query.is_none() {
                    let release = |held: &mut K| held.meta_mut().finalizers.retain(|one| one != finalizer);
                    plan.then();
                    plan.write(Write::update(object, release), Finalizer::Release);
                }
            }
            (true, false) => {}
        }
        plan
    }
}
