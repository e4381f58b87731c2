//! Turns the runtime's counters into rates. It samples only when asked, and each answer's window
//! reaches back to the previous one.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    time::Duration,
};

use flyball_api::proto::{
    Usage,
    usage::{self, Measure},
};
use flyball_runtime::{Counters, RunId, Sample};
use jiff::Timestamp;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use crate::context::Context;

/// The kernel counts in hundredths of a second, so a shorter window would be mostly noise.
const MIN_WINDOW: Duration = Duration::from_secs(1);
/// A longer one would hide the present from an autoscaler.
const MAX_WINDOW: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct UsageSampler(Mutex<Option<Reading>>);

struct Reading {
    taken: Instant,
    sample: Sample,
    usage: Usage,
}

impl UsageSampler {
    pub async fn measure(&self, context: &Context) -> io::Result<Usage> {
        if !context.runtime.machine().runs_programs() {
            let window_millis = millis(MIN_WINDOW);
            return Ok(Usage { node: Some(Measure::default()), window_millis, pods: Vec::new() });
        }
        let mut last = self.0.lock().await;
        if let Some(fresh) = last.as_ref().filter(|last| last.taken.elapsed() < MIN_WINDOW) {
            return Ok(fresh.usage.clone());
        }
        let (since, before) = match last.take().filter(|last| last.taken.elapsed() < MAX_WINDOW) {
            Some(last) => (last.taken, last.sample),
            None => {
                let opening = (context.runtime.sample().await?, Instant::now());
                sleep(MIN_WINDOW).await;
                (opening.1, opening.0)
            }
        };
        let (sample, taken) = (context.runtime.sample().await?, Instant::now());
        let mut usage = usage(&before, &sample, taken - since, context.clock.now());
        usage.pods.retain_mut(|measured| {
            let Some(pod) = context.pod(&measured.uid.as_str().into()) else { return false };
            (measured.namespace, measured.name) =
                (pod.metadata.namespace.to_string(), pod.metadata.name.to_string());
            true
        });
        Ok(last.insert(Reading { taken, sample, usage }).usage.clone())
    }
}

/// A run that began within the window is measured from its start. A pod with a run that is too young
/// is left out whole, as its sum would be too low.
fn usage(before: &Sample, after: &Sample, window: Duration, now: Timestamp) -> Usage {
    let earlier: HashMap<&RunId, Counters> =
        before.runs.iter().map(|(run, counters)| (&run.id, *counters)).collect();
    let mut pods = BTreeMap::new();
    for (run, counters) in &after.runs {
        let age = now.duration_since(run.started_at).try_into().unwrap_or_default();
        let (start, window) =
            earlier.get(&run.id).map_or((Counters::default(), age), |start| (*start, window));
        let pod = pods.entry(&run.id.pod).or_insert_with(|| usage::Pod {
            uid: run.id.pod.to_string(),
            window_millis: u64::MAX,
            ..usage::Pod::default()
        });
        pod.window_millis = pod.window_millis.min(millis(window));
        pod.containers.insert(run.id.container.to_string(), measure(start, *counters, window));
    }
    Usage {
        node: Some(measure(before.machine, after.machine, window)),
        window_millis: millis(window),
        pods: pods.into_values().filter(|pod| pod.window_millis >= millis(MIN_WINDOW)).collect(),
    }
}

fn measure(start: Counters, end: Counters, window: Duration) -> Measure {
    let cores = end.cpu.saturating_sub(start.cpu).div_duration_f64(window);
    Measure { cpu_nanocores: (cores * 1e9) as u64, memory_bytes: end.memory_bytes }
}

fn millis(span: Duration) -> u64 {
    span.as_millis().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use flyball_runtime::Run;

    use super::*;

    #[test]
    fn each_run_is_measured_over_the_part_of_the_window_that_it_lived() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let run = |pod: &str, started, cpu_seconds| {
            let id = RunId { pod: pod.into(), container: "main".into(), attempt: 0 };
            let run = Run::new(id, "".into(), at(started));
            (run, Counters { cpu: Duration::from_secs(cpu_seconds), memory_bytes: 7 })
        };
        let before = Sample { runs: vec![run("old", 0, 50)], ..Sample::default() };
        let after = Sample {
            runs: vec![run("old", 0, 55), run("new", 106, 1), run("newborn", 110, 0)],
            ..Sample::default()
        };
        let pods = usage(&before, &after, Duration::from_secs(10), at(110)).pods;
        let rates: Vec<_> = pods
            .iter()
            .map(|pod| (&*pod.uid, pod.window_millis, pod.containers["main"].cpu_nanocores))
            .collect();
        assert_eq!(rates, [("new", 4000, 250_000_000), ("old", 10_000, 500_000_000)]);
    }
}
