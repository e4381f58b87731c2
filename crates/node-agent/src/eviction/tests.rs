use flyball_api::Kind;
use flyball_files::DiskUsage;
use serde_json::{Value, json};

use super::{signal::ResourcePressure, *};

const MEBIBYTE: u64 = 1 << 20;

fn using(name: &str, spec: Value, mebibytes: u64) -> PodUsage {
    let pod = Pod::decode(&json!({"metadata": {"name": name}, "spec": spec}).to_string()).unwrap();
    PodUsage {
        pod: pod.into(),
        containers: [("main".into(), mebibytes * MEBIBYTE)].into(),
        volumes: BTreeMap::new(),
    }
}

#[test]
fn pods_go_by_excess_then_priority_then_use_and_critical_ones_stay() {
    let pod = |name, priority: i32, request: &str, used| {
        let container = json!({"name": "main", "resources": {"requests": {"memory": request}}});
        using(name, json!({"priority": priority, "containers": [container]}), used)
    };
    let mut usages = vec![
        pod("critical", 2_000_000_000, "0", 900),
        pod("modest", -5, "100Mi", 90),
        pod("important", 10, "0", 500),
        pod("large", 0, "300Mi", 310),
        pod("greedy", 0, "10Mi", 100),
    ];
    let (shortage, mut order) =
        (ResourcePressure { signal: Signal::Memory, free: 0, threshold: 1 }, Vec::new());
    while let Some((pod, _)) = victim::choose(&shortage, &usages) {
        order.push(pod.metadata.name.clone());
        usages.retain(|used| !order.contains(&used.pod.metadata.name));
    }
    assert_eq!(order, ["greedy", "large", "important", "modest"]);
}

#[test]
fn a_volume_a_container_and_a_pod_each_have_their_limit() {
    let container = |name| json!({"name": name, "resources": {"limits": {"ephemeral-storage": "10Mi"}}});
    let volumes = json!([{"name": "v", "emptyDir": {"sizeLimit": "15Mi"}}]);
    let spec = json!({"containers": [container("main"), container("other")], "volumes": volumes});
    for (in_container, in_volume, expected) in [
        (10, 10, ""),
        (0, 16, "Usage of EmptyDir volume \"v\" exceeds the limit \"15Mi\"."),
        (10, 11, "Pod ephemeral local storage usage exceeds the total limit of containers 20Mi."),
        (11, 0, "Container main exceeded its local ephemeral storage limit \"10Mi\"."),
    ] {
        let mut used = using("p", spec.clone(), in_container);
        used.volumes.insert("v".into(), DiskUsage { bytes: in_volume * MEBIBYTE, files: 1 });
        assert_eq!(used.exceeded_limit().unwrap_or_default(), expected);
    }
    let in_memory = json!({"volumes": [{"name": "v", "emptyDir": {"medium": "Memory", "sizeLimit": "1"}}]});
    let pods = [spec, in_memory].map(|spec| using("p", spec, 0).pod);
    for (has_tmpfs, expected) in [(true, [true, false]), (false, [true, true])] {
        assert_eq!(pods.each_ref().map(|pod| victim::has_limits(pod, has_tmpfs)), expected);
    }
}

#[test]
fn a_memory_volume_counts_only_against_its_own_limit() {
    let container = json!({"name": "main", "resources": {"limits": {"ephemeral-storage": "10Mi"}}});
    let volume = json!({"name": "v", "emptyDir": {"medium": "Memory", "sizeLimit": "50Mi"}});
    let mut used = using("p", json!({"containers": [container], "volumes": [volume]}), 1);
    for (in_volume, is_evicted) in [(50, false), (51, true)] {
        used.volumes.insert("v".into(), DiskUsage { bytes: in_volume * MEBIBYTE, files: 1 });
        assert_eq!(used.exceeded_limit().is_some(), is_evicted, "{in_volume}");
    }
}

#[test]
fn a_threshold_is_an_amount_or_a_share() {
    let level = |_| Ok(Some(Level { free: 120 * MEBIBYTE, total: 1000 * MEBIBYTE }));
    let short = |list: &str| {
        let shortages = list.parse::<Thresholds>().unwrap().shortages(level).unwrap();
        shortages.iter().map(|shortage| shortage.signal).collect::<Vec<_>>()
    };
    assert_eq!(short(DEFAULT_THRESHOLDS), [Signal::ImageBytes]);
    assert_eq!(short("nodefs.available<12.5%, memory.available<1Gi"), [Signal::Memory, Signal::NodeBytes]);
    assert_eq!(short(""), []);
    for list in
        ["memory.available", "cpu<1", "memory.available<-1", "nodefs.available<100%", "nodefs.available<NaN%"]
    {
        assert!(list.parse::<Thresholds>().is_err(), "{list}");
    }
}

#[test]
fn a_pressure_is_reported_until_the_transition_period_has_passed_without_it() {
    let (mut tracker, start) = (PressureTracker::new(Duration::from_secs(10)), Instant::now());
    for (second, short, expected) in [
        (0, None, [false, false]),
        (1, Some(Signal::NodeFiles), [false, true]),
        (10, Some(Signal::Memory), [true, true]),
        (11, None, [true, false]),
        (20, None, [false, false]),
    ] {
        let conditions = tracker.conditions(short.into_iter(), start + Duration::from_secs(second));
        assert_eq!(conditions.map(|condition| condition.is_true()), expected, "{second}");
    }
}
