use std::{
    future::poll_fn,
    sync::mpsc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use super::{stopwatch::thread_cpu_nanos, *};

async fn run_once<T>(share: Arc<CpuShare>, mut work: impl FnMut() -> T) -> T {
    let mut meter = CpuMeter::new(share);
    poll_fn(|context| meter.poll(context, &mut |_| Poll::Ready(work()))).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn after_a_long_poll_the_next_leaves_the_only_async_thread_free() {
    let share = CpuPool::new().share();
    let compute = || {
        let end = thread_cpu_nanos() + 2 * LONG_POLL_NANOS;
        while thread_cpu_nanos() < end {}
    };
    run_once(share.clone(), compute).await;
    let blocked = tokio::spawn(run_once(share, || {
        let (sender, receiver) = mpsc::channel();
        tokio::spawn(async move { sender.send(()) });
        receiver.recv_timeout(Duration::from_secs(60))
    }));
    assert_eq!(blocked.await.unwrap(), Ok(()));
}

#[tokio::test]
async fn a_caller_that_has_used_its_slice_goes_after_the_others() {
    let (pool, (order, polled)) = (CpuPool::new(), mpsc::channel());
    let (busy, quiet) = (pool.share(), pool.share());
    busy.charge_for_sending(SLICE_NANOS as usize);
    let tasks = [("busy", &busy), ("busy", &busy), ("quiet", &quiet)].map(|(name, share)| {
        let (order, mut meter) = (order.clone(), CpuMeter::new(share.clone()));
        tokio::spawn(async move {
            poll_fn(|context| meter.poll_turn(context)).await;
            order.send(name).unwrap();
        })
    });
    futures::future::try_join_all(tasks).await.unwrap();
    assert_eq!(Vec::from_iter(polled.try_iter()), ["quiet", "busy", "busy"]);
}

#[tokio::test]
async fn time_off_the_cpu_is_no_debt() {
    let share = CpuPool::new().share();
    run_once(share.clone(), || std::thread::sleep(Duration::from_nanos(2 * LONG_POLL_NANOS))).await;
    assert_eq!(share.debt.load(Relaxed), 0);
}

#[tokio::test]
async fn work_is_polled_again_only_once_it_is_woken() {
    let share = CpuPool::new().trusted_share();
    let (mut meter, mut wakers) = (CpuMeter::new(share.clone()), Vec::new());
    let mut poll = |wakers: &mut Vec<Waker>| {
        let outcome = meter.poll(&mut Context::from_waker(Waker::noop()), &mut |context| {
            wakers.push(context.waker().clone());
            Poll::<()>::Pending
        });
        assert!(outcome.is_pending());
        share.spent.store(0, Relaxed);
        wakers.len()
    };
    assert_eq!([poll(&mut wakers), poll(&mut wakers)], [1, 1]);
    wakers[0].wake_by_ref();
    assert_eq!([poll(&mut wakers), poll(&mut wakers)], [2, 2]);
}

#[tokio::test]
async fn short_polls_pay_off_a_debt() {
    let share = CpuPool::new().share();
    share.record(10 * LONG_POLL_NANOS, false);
    for _ in 0..10 * LONG_POLL_NANOS / REPAYMENT_NANOS {
        assert_ne!(share.debt.load(Relaxed), 0);
        share.record(1, true);
    }
    assert_eq!(share.debt.load(Relaxed), 0);
}
