//! What the runtime and the kernel can do. A runtime ignores a field that it does not know, so a setting is passed
//! only to one that says it supports it.

use std::{fs, io};

use flyball_runtime::host;
use serde_json::Value;

use crate::{
    Options,
    api::{CgroupDriver, Connection, Empty, to_io_error},
};

#[derive(Default)]
pub struct Features {
    pub name: String,
    pub version: String,
    pub cgroup_driver: CgroupDriver,
    pub sandbox_image: Option<String>,
    pub app_armor: bool,
    pub se_linux: bool,
    pub strict_groups: bool,
    /// The handlers that have recursive read-only mounts. The default one has no name.
    pub recursive_read_only: Vec<String>,
    pub unsafe_sysctls: Vec<String>,
}

impl Features {
    pub async fn query(connection: &Connection, options: &Options) -> io::Result<Self> {
        let version = connection.containers().version(Empty {}).await.map_err(to_io_error)?.into_inner();
        let status = connection.status(true).await?;
        // Only containerd shows its configuration.
        let config: Value = serde_json::from_str(status.info.get("config").map_or("null", String::as_str))?;
        let cgroup_driver = match connection.containers().runtime_config(Empty {}).await.map_err(to_io_error)
        {
            Ok(answer) => answer.into_inner().linux.unwrap_or_default().cgroup_driver(),
            Err(error) if error.kind() == io::ErrorKind::Unsupported => configured_driver(&config),
            Err(error) => return Err(error),
        };
        let has_app_armor = fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|it| it == b"Y\n");
        let handlers = status.runtime_handlers.into_iter();
        let recursive =
            handlers.filter(|handler| handler.features.is_some_and(|it| it.recursive_read_only_mounts));
        Ok(Self {
            name: version.runtime_name,
            version: version.runtime_version.trim_start_matches('v').into(),
            cgroup_driver,
            sandbox_image: config["sandboxImage"].as_str().map(String::from),
            app_armor: has_app_armor && config["disableApparmor"] != true,
            se_linux: host::has_se_linux() && config["enableSelinux"] != false,
            strict_groups: status.features.is_some_and(|it| it.supplemental_groups_policy),
            recursive_read_only: recursive.map(|handler| handler.name).collect(),
            unsafe_sysctls: options.allowed_unsafe_sysctls.clone(),
        })
    }
}

/// containerd has no call for this before version 2.
fn configured_driver(config: &Value) -> CgroupDriver {
    let default = config["containerd"]["defaultRuntimeName"].as_str().unwrap_or_default();
    if config["containerd"]["runtimes"][default]["options"]["SystemdCgroup"] == true {
        CgroupDriver::Systemd
    } else {
        CgroupDriver::Cgroupfs
    }
}
