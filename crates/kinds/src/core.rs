//! The kinds of the core group.

mod pod;

use flyball_api::{Resource, Scope::Namespaced};

use crate::Definition;

pub fn definitions() -> Vec<Definition> {
    vec![
        Definition::new(Resource::new("v1", "Pod", "pods", Namespaced), pod::Pod)
            .short_name("po")
            .category("all")
            .with_status()
            .action("attach", &["create", "get"], ("v1", "PodAttachOptions"))
            .action("binding", &["create"], ("v1", "Binding"))
            .subresource("ephemeralcontainers", &["get", "patch", "update"])
            .action("eviction", &["create"], ("policy/v1", "Eviction"))
            .action("exec", &["create", "get"], ("v1", "PodExecOptions"))
            .subresource("log", &["get"])
            .action("portforward", &["create", "get"], ("v1", "PodPortForwardOptions"))
            .subresource("resize", &["get", "patch", "update"]),
    ]
}
