//! Whole Jobs, under leaders that die after any number of writes.

use std::{cell::Cell, rc::Rc};

use flyball_api::ApiError;

use super::*;

/// Runs a Job whose pods exit in turn with these codes, and are deleted at once. A leader dies when it
/// has made as many writes as `lives` says. Returns the outcome, and how many pods there were.
fn run(spec: &Value, codes: &[i32], mut lives: impl Iterator<Item = usize>) -> (String, usize) {
    let mut sandbox = unplanned(spec.clone());
    let (writes_left, created) = (Rc::new(Cell::new(0_usize)), Rc::new(Cell::new(0)));
    let (left, counter) = (writes_left.clone(), created.clone());
    sandbox.admit(move |write| {
        left.set(left.get().checked_sub(1).ok_or_else(|| ApiError::bad_request("the leader is dead"))?);
        counter.set(counter.get() + usize::from(write.key.name.is_empty()));
        Ok(())
    });

    let mut codes = codes.iter();
    for _ in 0..500 {
        if writes_left.get() == 0 {
            writes_left.set(lives.next().unwrap_or(usize::MAX));
            sandbox.restart();
        }
        sandbox.step();
        sandbox.advance(60);
        if sandbox.get::<Job>("work").is_finished() {
            writes_left.set(usize::MAX);
            return (summary(&mut sandbox), created.get());
        }
        // Each pod ends while the controller is still busy with the one before.
        if let Some(pod) = active(&sandbox).first()
            && let Some(&code) = codes.next()
        {
            exit(&mut sandbox, pod, code);
            sandbox.delete::<PodView>(pod);
        }
    }
    panic!("the Job never finished: {:?}", status(&sandbox));
}

#[test]
fn each_pod_is_counted_once_and_no_extra_pod_runs() {
    let complete = "SuccessCriteriaMet: CompletionsReached, Complete: CompletionsReached";
    let indexed = |spec| merged(json!({"completionMode": "Indexed", "completions": 2}), spec);
    let fatal = json!({"rules": [on_exit("Ignore", "In", 75), on_exit("FailJob", "In", 42)]});
    for (spec, codes, outcome) in [
        (
            json!({"completions": 3, "parallelism": 2}),
            &[0, 1, 0, 0][..],
            format!("3 succeeded, 1 failed, {complete}"),
        ),
        (indexed(json!({"parallelism": 2})), &[1, 0, 0], format!("2 succeeded, 1 failed, {complete}")),
        (
            indexed(json!({"backoffLimitPerIndex": 1})),
            &[0, 1, 1],
            "1 succeeded, 2 failed, FailureTarget: FailedIndexes, Failed: FailedIndexes".into(),
        ),
        (
            json!({"podFailurePolicy": fatal}),
            &[75, 1, 42],
            "2 failed, FailureTarget: PodFailurePolicy, Failed: PodFailurePolicy".into(),
        ),
    ] {
        let expected = (outcome, codes.len());
        assert_eq!(run(&spec, codes, std::iter::repeat(1)), expected, "{spec}, one write each");
        for writes in 1..25 {
            assert_eq!(run(&spec, codes, std::iter::once(writes)), expected, "{spec}, after {writes} writes");
        }
    }
}

#[test]
fn a_pod_whose_deletion_was_interrupted_is_counted_after_all() {
    let mut sandbox = sandbox(json!({"completions": 1}));
    sandbox.forbid(|write| matches!(write.verb, flyball_control_loop::Verb::Delete(_)));
    sandbox.put::<Job>("work", json!({"spec": {"suspend": true}}));
    sandbox.settle();
    assert!(!tracking::is_tracked(&sandbox.get("work-2")));

    assert_eq!(edit(&mut sandbox, json!({"suspend": false})), ["work-2"]);
    exit_first(&mut sandbox, 0);
    assert_eq!((status(&sandbox).succeeded, sandbox.list::<PodView>().len()), (1, 1));
}

#[test]
fn many_results_are_recorded_in_batches() {
    let mut sandbox = unplanned(json!({"completions": 600, "parallelism": 600}));
    sandbox.settle();
    active(&sandbox).iter().for_each(|pod| report(&mut sandbox, pod, Phase::Succeeded, false));
    sandbox.step();
    assert_eq!(status(&sandbox).uncounted_terminated_pods.unwrap().succeeded.len(), MAX_PODS_PER_PLAN);
    assert!(summary(&mut sandbox).starts_with("600 succeeded, SuccessCriteriaMet"));
    assert_eq!(sandbox.list::<PodView>().len(), 600);
}
