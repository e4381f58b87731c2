//! The limits that fit the memory which this process may use.

use std::{fs, path::Path};

use rustix::process::{Resource, getrlimit};

use crate::SizeLimit;

/// Set aside first, since sled's buffers and the allocator's slack hardly shrink with the store.
const FIXED_BYTES: usize = 64 << 20;
/// Enough for a small cluster, and for each of two callers to send a body of the largest size.
const MIN_BYTES: usize = 16 << 20;

/// Three quarters are left for requests and answers, for sled, and for the other daemons, which hold copies of
/// many objects and often share the machine.
pub fn default_size_limit() -> SizeLimit {
    SizeLimit((usable_memory().saturating_sub(FIXED_BYTES) / 4).max(MIN_BYTES))
}

/// For all the request bodies that are held at one time. A write holds about four copies of its body.
pub fn max_body_bytes() -> usize {
    (usable_memory() / 16).max(MIN_BYTES)
}

/// The machine's memory, or as much of it as the cgroup and the resource limits allow.
fn usable_memory() -> usize {
    let system = rustix::system::sysinfo();
    let installed = (system.totalram as u64).saturating_mul(system.mem_unit.into());
    let membership = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup = cgroup_limit(Path::new("/sys/fs/cgroup"), &membership);
    let rlimits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    let memory = rlimits.into_iter().chain([cgroup]).flatten().fold(installed, u64::min);
    usize::try_from(memory).unwrap_or(usize::MAX)
}

/// The lowest limit on the cgroups in `membership` and on their ancestors, in either version of the interface.
///
/// In a container, the mount may show only the container's own cgroup, as its root. That is the last ancestor.
fn cgroup_limit(mount: &Path, membership: &str) -> Option<u64> {
    let mut files = Vec::new();
    for line in membership.lines() {
        let Some((controllers, cgroup)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(":/"))
        else {
            continue;
        };
        let names: &[&str] = match controllers {
            "" => &["memory.max", "memory.high"],
            _ if controllers.split(',').any(|controller| controller == "memory") => {
                &["memory.limit_in_bytes"]
            }
            _ => continue,
        };
        for ancestor in Path::new(cgroup).ancestors() {
            files.extend(names.iter().map(|name| mount.join(controllers).join(ancestor).join(name)));
        }
    }
    // Version 2 says `max` where there is no limit.
    files.into_iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_a_cgroup_and_its_ancestors_counts() {
        for (membership, files, limit) in [
            ("0::/a/b", &[("a/b/memory.max", "max\n"), ("a/memory.max", "700\n")][..], Some(700)),
            ("0::/a", &[("a/memory.max", "700\n"), ("a/memory.high", "600\n")], Some(600)),
            ("0::/", &[("memory.max", "500\n")], Some(500)),
            ("0::/a", &[("a/memory.max", "max\n"), ("b/memory.max", "1\n")], None),
            ("5:cpu:/b\n4:memory:/a\n0::/", &[("memory/a/memory.limit_in_bytes", "400\n")], Some(400)),
            ("4:memory:/docker/a", &[("memory/memory.limit_in_bytes", "300\n")], Some(300)),
        ] {
            let mount = tempfile::tempdir().unwrap();
            for (file, text) in files {
                fs::create_dir_all(mount.path().join(file).parent().unwrap()).unwrap();
                fs::write(mount.path().join(file), text).unwrap();
            }
            assert_eq!(cgroup_limit(mount.path(), membership), limit, "{membership}");
        }
    }
}
