use flyball_api::{Kind, Quantity};
use flyball_node::pod::Pod;
use serde_json::{Value, json};

use super::*;

fn pod(uid: &str, containers: &[Value]) -> Pod {
    let containers = containers.iter().map(|resources| json!({"resources": resources})).collect_vec();
    let pod = json!({"metadata": {"uid": uid}, "spec": {"containers": containers}, "status": {"qosClass": "Burstable"}});
    Pod::decode(&pod.to_string()).unwrap()
}

fn cgroups(root: &Path, driver: CgroupDriver) -> Cgroups {
    let capacity =
        Resources::from_iter([("cpu", Quantity::from_units(4)), ("memory", Quantity::from_bytes(1 << 30))]);
    Cgroups::under(root.into(), "/kubepods", driver, &capacity).unwrap()
}

fn small() -> Value {
    json!({"requests": {"cpu": "250m", "memory": "256Mi"}, "limits": {"cpu": "505m", "memory": "512Mi"}})
}

#[test]
fn a_pod_is_limited_only_if_each_container_is() {
    let limits = CgroupLimits::new(
        &pod("a", &[small(), json!({"limits": {"memory": "512Mi"}})]).sandbox_spec("").resources,
    );
    assert_eq!(limits, CgroupLimits { cpu_request: 250, cpu_limit: None, memory_limit: Some(1 << 30) });
}

#[test]
fn version_2_gets_weights_and_kills_a_container_whole() {
    let root = tempfile::tempdir().unwrap();
    fs::write(root.path().join("cgroup.controllers"), "cpu memory").unwrap();
    let cgroups = cgroups(root.path(), CgroupDriver::Cgroupfs);
    let pods = [pod("a", &[small()]), pod("b", &[small(), small()])];
    let sandboxes = pods.each_ref().map(|pod| pod.sandbox_spec(""));
    for pod in &sandboxes {
        fs::create_dir_all(root.path().join(&cgroups.of_pod(pod)[1..])).unwrap();
        cgroups.limit(pod).unwrap();
    }
    let read = |file| fs::read_to_string(root.path().join("kubepods/burstable").join(file)).unwrap();
    assert_eq!(
        ["cpu.weight", "poda/cpu.weight", "podb/cpu.max", "podb/memory.max"].map(read),
        ["30", "10", "101000", "1073741824"]
    );

    let container = cgroups.of_container(&sandboxes[0], &pods[0].container_spec(0, 0).resources);
    assert_eq!((container.cpu_shares, container.cpu_quota, container.oom_score_adj), (256, 50_500, 750));
    assert_eq!(container.unified["memory.oom.group"], "1");

    let write = |file: &str, text: &str| {
        fs::write(root.path().join("kubepods/burstable/poda").join(file), text).unwrap()
    };
    write("memory.current", "600000000\n");
    for (cache, fits) in [(0, false), (100_000_000, true)] {
        write("memory.stat", &format!("anon 1\ninactive_file {cache}\n"));
        ["cpu.weight", "memory.max"].into_iter().for_each(|file| write(file, "1"));
        assert_eq!(cgroups.resize(&sandboxes[0]).is_ok(), fits);
        assert_eq!((read("poda/cpu.weight").as_str(), read("poda/memory.max") != "1"), ("10", fits));
    }
}

#[test]
fn systemd_gets_slices_and_properties() {
    let (cgroups, pod) =
        (cgroups(Path::new("/absent"), CgroupDriver::Systemd), pod("a-b", &[small()]).sandbox_spec(""));
    assert_eq!(
        cgroups.of_pod(&pod),
        "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-poda_b.slice"
    );
    assert_eq!(
        CgroupLimits::new(&pod.resources).properties(true),
        ["CPUWeight=10", "CPUQuota=51%", "MemoryMax=536870912"]
    );
}

#[test]
fn the_parent_lies_below_the_root() {
    for parent in ["", "/", "/a/../..", "/a b"] {
        assert!(Cgroups::new(parent, CgroupDriver::Cgroupfs, &Resources::new()).is_err(), "{parent}");
    }
}
