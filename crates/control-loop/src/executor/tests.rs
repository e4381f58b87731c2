use std::{cell::RefCell, time::Duration};

use flyball_api::{Meta, ObjectKey, kinds::ConfigMap};
use tokio::time::{Instant, sleep};

use super::*;
use crate::Reason;

#[derive(Debug)]
struct Wanted;

impl Reason for Wanted {}

fn object(name: impl ToString) -> ConfigMap {
    ConfigMap { metadata: Meta::named(&ObjectKey::cluster_wide(name.to_string())), ..ConfigMap::default() }
}

/// Performs the plan on a server that takes a second for each write. Returns when each was sent.
async fn run(plan: Plan, refusal_for: fn(&str) -> Option<ErrorReason>) -> (Vec<u64>, PlanResult) {
    let (start, sent) = (Instant::now(), RefCell::new(Vec::new()));
    let send = |write: Write| {
        sent.borrow_mut().push(start.elapsed().as_secs());
        let revision = Revision(sent.borrow().len() as u64);
        async move {
            sleep(Duration::from_secs(1)).await;
            let refusal = refusal_for(&write.key.name).map(|reason| ApiError::new(reason, "no").at(revision));
            refusal.map_or(Ok(Written { revision, name: String::new() }), Err)
        }
    };
    let result = perform(plan, send, Effect::run, |_, _| {}).await;
    (sent.into_inner(), result)
}

fn creates(count: usize) -> Plan {
    (0..count).fold(Plan::idle(), |plan, n| plan.with(Write::create(&object(n)), Wanted))
}

#[tokio::test(start_paused = true)]
async fn creates_start_slowly_and_other_writes_at_once() {
    let plan = creates(7).with(Write::delete(&object("x")), Wanted).with(Write::delete(&object("y")), Wanted);
    let (sent, result) = run(plan, |_| None).await;
    assert_eq!((sent, result.revision), (vec![0, 0, 0, 1, 1, 2, 2, 2, 2], Revision(9)));
}

#[tokio::test(start_paused = true)]
async fn a_failure_ends_the_plan() {
    let mut plan = creates(100);
    plan.then();
    plan.write(Write::delete(&object("x")), Wanted);
    let (sent, result) = run(plan, |_| Some(ErrorReason::Forbidden)).await;
    assert_eq!((sent, result.revision), (vec![0], Revision(1)));
}

#[tokio::test(start_paused = true)]
async fn an_unknown_outcome_is_not_hidden_by_a_conflict() {
    let plan = ["a", "b", "c"]
        .into_iter()
        .fold(Plan::idle(), |plan, name| plan.with(Write::delete(&object(name)), Wanted));
    let refusal_for =
        |name: &str| Some(if name == "b" { ErrorReason::Unreachable } else { ErrorReason::Conflict });
    assert!(ends_term(&run(plan, refusal_for).await.1.failure.unwrap().error));
}

#[tokio::test(start_paused = true)]
async fn an_effect_holds_up_the_next_stage_and_may_end_with_a_write() {
    let mut plan = Plan::idle();
    let call = async {
        sleep(Duration::from_secs(5)).await;
        Ok(Some(Write::delete(&object("x"))))
    };
    plan.effect("call", call, Wanted);
    plan.then();
    let (sent, result) = run(plan.with(Write::delete(&object("y")), Wanted), |_| None).await;
    assert_eq!((sent, result.revision), (vec![5, 6], Revision(2)));
}

#[tokio::test(start_paused = true)]
async fn an_effect_that_fails_hangs_or_panics_ends_its_plan_and_not_the_term() {
    let unreachable = ApiError::new(ErrorReason::Unreachable, "no route");
    for (call, message) in [
        (async { Err(unreachable.into()) }.boxed(), "cannot call: no route"),
        (std::future::pending().boxed(), "cannot call: no answer in 300 s"),
        (async { panic!("on purpose") }.boxed(), "cannot call: it panicked"),
    ] {
        let mut plan = Plan::idle();
        plan.effect("call", call, Wanted);
        plan.then();
        let (sent, result) = run(plan.with(Write::delete(&object("x")), Wanted), |_| None).await;
        let error = result.failure.unwrap().error;
        assert_eq!((sent.len(), error.message.as_str(), ends_term(&error)), (0, message, false));
    }
}
