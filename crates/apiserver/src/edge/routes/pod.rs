//! The pod that a log, a session or a proxied request leads to.

use flyball_api::{ApiError, ObjectKey};
use serde_json::Value;

use crate::{
    Cache, Detail,
    json::{items, text},
    registry::PODS,
};

pub struct Pod {
    pub key: ObjectKey,
    pub uid: String,
    pub spec: Value,
}

impl Pod {
    pub fn find(cache: &Cache, key: &ObjectKey) -> Result<Self, ApiError> {
        let pod = cache.get(&PODS, key).ok_or_else(|| ApiError::not_found(&PODS, &key.name))?;
        let spec = pod.to_value(Detail::WithoutManagedFields)["spec"].take();
        Ok(Self { key: key.clone(), uid: pod.uid().to_string(), spec })
    }

    pub fn node(&self) -> Result<&str, ApiError> {
        match text(&self.spec["nodeName"]) {
            "" => Err(ApiError::bad_request(format_args!(
                "pod {} does not have a host assigned",
                self.key.name
            ))),
            node => Ok(node),
        }
    }

    /// The container that was asked for, or else the only one.
    pub fn container(&self, asked: &str) -> Result<&str, ApiError> {
        let names = |list: &str| items(&self.spec[list]).iter().map(|container| text(&container["name"]));
        let all: Vec<&str> =
            ["initContainers", "containers", "ephemeralContainers"].into_iter().flat_map(names).collect();
        let pod = &self.key.name;
        if !asked.is_empty() {
            let unknown =
                || ApiError::bad_request(format_args!("container {asked} is not valid for pod {pod}"));
            return all.into_iter().find(|&name| name == asked).ok_or_else(unknown);
        }
        match names("containers").collect::<Vec<_>>()[..] {
            [only] => Ok(only),
            _ => Err(ApiError::bad_request(format_args!(
                "a container name must be specified for pod {pod}, choose one of: [{}]",
                all.join(" ")
            ))),
        }
    }
}
