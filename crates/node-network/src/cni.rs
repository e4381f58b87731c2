//! The configuration of the standard CNI plugins, and the kernel settings that pods' traffic needs.

use std::{fs, io::ErrorKind, path::Path};

use anyhow::Context;
use flyball_files as files;
use ipnet::Ipv4Net;
use serde_json::{Value, json};

pub const BRIDGE: &str = "flyball0";
/// The runtime takes the first file by name.
const FILE: &str = "10-flyball.conflist";
const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
/// Exists while br_netfilter is loaded.
const BRIDGE_FILTERING: &str = "/proc/sys/net/bridge/bridge-nf-call-iptables";

pub struct Plugin<'a> {
    pub pods: Ipv4Net,
    pub mtu: u32,
    pub state: &'a Path,
}

impl Plugin<'_> {
    /// Leaves a file that is already right alone, since the runtime reloads on every change.
    pub fn install(&self, folder: &Path) -> anyhow::Result<()> {
        let (file, configuration) = (folder.join(FILE), self.configuration());
        if files::read_json::<Value>(&file).is_ok_and(|found| found == configuration) {
            return Ok(());
        }
        let written = fs::create_dir_all(folder).and_then(|()| files::write_json(&file, &configuration));
        written.with_context(|| format!("cannot write {}", file.display()))
    }

    /// The plugins do not masquerade: the agent's rules do, since they know the other nodes' ranges.
    fn configuration(&self) -> Value {
        let addresses = json!({
            "type": "host-local",
            "dataDir": self.state.join("addresses").to_string_lossy(),
            "ranges": [[{"subnet": self.pods}]],
        });
        let bridge = json!({
            "type": "bridge",
            "bridge": BRIDGE,
            "isDefaultGateway": true,
            "forceAddress": true,
            "hairpinMode": true,
            "mtu": self.mtu,
            "ipam": addresses,
        });
        let host_ports = json!({"type": "portmap", "capabilities": {"portMappings": true}});
        json!({"cniVersion": "1.0.0", "name": "flyball", "plugins": [bridge, host_ports]})
    }
}

pub fn uninstall(folder: &Path) -> anyhow::Result<()> {
    let file = folder.join(FILE);
    files::ignore_error(ErrorKind::NotFound, fs::remove_file(&file))
        .with_context(|| format!("cannot remove {}", file.display()))
}

/// Returns whether the rules see the traffic between pods on one bridge.
pub fn prepare_kernel() -> anyhow::Result<bool> {
    enable(FORWARDING)?;
    let filters_bridges = Path::new(BRIDGE_FILTERING).exists();
    if filters_bridges {
        enable(BRIDGE_FILTERING)?;
    }
    Ok(filters_bridges)
}

/// Where `/proc/sys` is read-only, a setting that is already on will do.
fn enable(setting: &str) -> anyhow::Result<()> {
    if fs::read_to_string(setting).is_ok_and(|value| value.trim() == "1") {
        return Ok(());
    }
    fs::write(setting, "1").with_context(|| format!("cannot turn on {setting}"))
}
