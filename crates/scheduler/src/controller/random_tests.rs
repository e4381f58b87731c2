//! Random histories, in which the scheduler's cache must agree with one that is built from scratch.

use fastrand::Rng;
use flyball_api::Kind;
use flyball_control_loop::Sandbox;
use serde_json::{Value, json};

use super::*;
use crate::{explain, testing::*};

#[test]
fn every_binding_fits_and_no_pod_that_fits_is_left_waiting() {
    for seed in 0..6 {
        let (mut rng, mut sandbox) = (Rng::with_seed(seed), Sandbox::new(Scheduler::default()));
        for _ in 0..50 {
            (0..rng.u8(1..4)).for_each(|_| disturb(&mut sandbox, &mut rng));
            let mut before = snapshot(&sandbox);
            while sandbox.step().is_some() {
                let after = snapshot(&sandbox);
                for pod in pending(&before) {
                    if let Some(node) = after.get(&pod.metadata.key()).and_then(PodView::node) {
                        assert_eq!(explain(&before, pod)[node], [], "seed {seed}: {}", pod.metadata.name);
                    }
                }
                before = after;
            }
            for pod in pending(&before) {
                let fits = explain(&before, pod).values().any(Vec::is_empty);
                assert!(!fits, "seed {seed}: {} is left waiting", pod.metadata.name);
            }
        }
    }
}

fn disturb(sandbox: &mut Sandbox, rng: &mut Rng) {
    let (node_name, pod_name) = (format!("n{}", rng.u8(..14)), format!("p{}", rng.u8(..24)));
    let exists = sandbox.find::<PodView>(&pod_name).is_some();
    match rng.u8(..10) {
        0..2 => {
            let node = node(&node_name, pick(rng, ["1", "2"])).label(ZONE, pick(rng, ["a", "b", "c"]));
            sandbox.put::<Node>(&node_name, node.spec(json!({"unschedulable": rng.u8(..5) == 0})));
        }
        2 if rng.u8(..4) == 0 => sandbox.remove::<Node>(&node_name),
        _ if !exists => _ = sandbox.put::<PodView>(&pod_name, random_pod(rng)),
        3 => _ = sandbox.put::<PodView>(&pod_name, json!({}).label("app", pick(rng, ["web", "db"]))),
        4 => sandbox.delete::<PodView>(&pod_name),
        _ => sandbox.remove::<PodView>(&pod_name),
    }
}

fn random_pod(rng: &mut Rng) -> Value {
    let terms = json!([term(pick(rng, ["web", "db"]), pick(rng, [HOST, ZONE]))]);
    let affinity = match rng.u8(..5) {
        0 => json!({}).affinity("podAffinity", REQUIRED, terms),
        1 => json!({}).affinity("podAntiAffinity", REQUIRED, terms),
        2 => spreading(json!({})),
        _ => json!({}),
    };
    affinity.with(pod(pick(rng, ["1", "2"]))).label("app", pick(rng, ["web", "db"])).priority(rng.i32(0..3))
}

fn pick<const N: usize>(rng: &mut Rng, options: [&'static str; N]) -> &'static str {
    options[rng.usize(..N)]
}

fn pending(cluster: &Snapshot) -> impl Iterator<Item = &PodView> {
    cluster.all().filter(|pod| cache::is_pending(pod))
}

fn snapshot(sandbox: &Sandbox) -> Snapshot {
    fn copy<K: Kind>(sandbox: &Sandbox, cluster: &mut Snapshot) {
        sandbox.list::<K>().into_iter().for_each(|object| cluster.insert(object));
    }
    let mut cluster = Snapshot::default();
    copy::<Node>(sandbox, &mut cluster);
    copy::<PodView>(sandbox, &mut cluster);
    cluster
}
