//! The fair queue: it bounds the requests in flight, and lets waiting flows take turns, daemons first.
//!
//! Cancelling a request that waits leaves nothing behind.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use flyball_api::{ApiError, SmolStr};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

use super::{Flow, QUEUE_TIMEOUT, too_many};
use crate::users;

/// A fifth of the largest cluster's nodes can renew their Leases at the same moment.
const LEASES_IN_FLIGHT: usize = 1000;

pub struct FairQueue {
    leases: Arc<Level>,
    others: Arc<Level>,
}

impl FairQueue {
    pub fn new(requests_in_flight: usize) -> Self {
        Self { leases: Level::new(LEASES_IN_FLIGHT), others: Level::new(requests_in_flight) }
    }

    pub async fn enter(&self, flow: &Flow) -> Result<Permit, ApiError> {
        let level = if flow.key.is_for_leases { &self.leases } else { &self.others };
        level.enter(&flow.key.user).await.ok_or_else(|| too_many("requests in flight"))
    }
}

/// A request's place among those in flight.
pub struct Permit {
    level: Arc<Level>,
    user: SmolStr,
}

/// What Kubernetes calls a priority level: some capacity, and the flows that share it.
pub struct Level {
    /// The most requests of one flow that may wait.
    max_waiting: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    free: usize,
    /// Whether one flow may take all of the capacity, and not only as much as it leaves.
    allows_all: bool,
    /// The flows that have requests in flight or waiting.
    flows: HashMap<SmolStr, FlowState>,
    /// The flows that have requests waiting, in the order of their turns: the daemons, and the others.
    turns: [VecDeque<SmolStr>; 2],
}

#[derive(Default)]
struct FlowState {
    in_flight: usize,
    waiting: VecDeque<oneshot::Sender<Permit>>,
}

impl FlowState {
    fn may_start(&self, free: usize, allows_all: bool) -> bool {
        free > if allows_all { 0 } else { self.in_flight }
    }
}

impl Level {
    fn new(capacity: usize) -> Arc<Self> {
        Arc::new(Self {
            max_waiting: capacity,
            state: Mutex::new(State { free: capacity, ..State::default() }),
        })
    }

    /// That of a PriorityLevelConfiguration.
    pub fn configured(capacity: usize, max_waiting: usize) -> Arc<Self> {
        let state = Mutex::new(State { free: capacity, allows_all: true, ..State::default() });
        Arc::new(Self { max_waiting: if capacity == 0 { 0 } else { max_waiting }, state })
    }

    pub async fn enter(self: &Arc<Self>, user: &SmolStr) -> Option<Permit> {
        let granted = {
            let State { free, allows_all, flows, turns } = &mut *self.state.lock();
            let flow = flows.entry(user.clone()).or_default();
            if flow.waiting.is_empty() {
                if flow.may_start(*free, *allows_all) {
                    flow.in_flight += 1;
                    *free -= 1;
                    return Some(Permit { level: self.clone(), user: user.clone() });
                }
                if self.max_waiting == 0 {
                    if flow.in_flight == 0 {
                        flows.remove(user);
                    }
                    return None;
                }
                turns[usize::from(!users::is_daemon(user))].push_back(user.clone());
            }
            while flow.waiting.pop_front_if(|first| first.is_closed()).is_some() {}
            if flow.waiting.len() >= self.max_waiting {
                return None;
            }
            let (grant, granted) = oneshot::channel();
            flow.waiting.push_back(grant);
            granted
        };
        timeout(QUEUE_TIMEOUT, granted).await.ok()?.ok()
    }
}

impl State {
    fn release(&mut self, user: &SmolStr) {
        self.free += 1;
        if let Some(flow) = self.flows.get_mut(user) {
            flow.in_flight -= 1;
        }
        self.forget_if_idle(user);
    }

    /// Counts the next waiting request as in flight, if one may start.
    fn start_next(&mut self) -> Option<(SmolStr, oneshot::Sender<Permit>)> {
        loop {
            let may_start = |user: &SmolStr| self.flows[user].may_start(self.free, self.allows_all);
            let (priority, position) = (0..self.turns.len())
                .filter(|_| self.free > 0)
                .find_map(|priority| Some((priority, self.turns[priority].iter().position(may_start)?)))?;
            let user = self.turns[priority].remove(position)?;
            let flow = self.flows.get_mut(&user)?;
            let next = std::iter::from_fn(|| flow.waiting.pop_front()).find(|grant| !grant.is_closed());
            if !flow.waiting.is_empty() {
                self.turns[priority].push_back(user.clone());
            }
            if let Some(grant) = next {
                flow.in_flight += 1;
                self.free -= 1;
                return Some((user, grant));
            }
            self.forget_if_idle(&user);
        }
    }

    fn forget_if_idle(&mut self, user: &SmolStr) {
        if self.flows.get(user).is_some_and(|flow| flow.in_flight == 0 && flow.waiting.is_empty()) {
            self.flows.remove(user);
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let started: Vec<_> = {
            let mut state = self.level.state.lock();
            state.release(&self.user);
            std::iter::from_fn(|| state.start_next()).collect()
        };
        // Outside the lock, because a permit whose request has just gone away is dropped right here.
        for (user, grant) in started {
            drop(grant.send(Permit { level: self.level.clone(), user }));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures::{FutureExt, future::BoxFuture};
    use tokio::time::Instant;

    use super::*;

    fn enter(level: &Arc<Level>, user: &str) -> BoxFuture<'static, Option<Permit>> {
        let (level, user) = (level.clone(), SmolStr::from(user));
        async move { level.enter(&user).await }.boxed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_flow_takes_no_more_than_it_leaves() {
        let level = Level::new(8);
        let take_all = |user| std::iter::from_fn(|| enter(&level, user).now_or_never()?).collect::<Vec<_>>();
        let held = ["a", "b", "c", "d", "e"].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [4, 2, 1, 1, 0]);
        drop(held);
        let state = level.state.lock();
        assert_eq!((state.free, state.flows.len(), state.turns[1].len()), (8, 0, 0));
    }

    #[tokio::test(start_paused = true)]
    async fn one_flow_may_fill_a_configured_level_and_then_waits_or_is_refused() {
        for (max_waiting, further) in [(0, Some(false)), (1, None)] {
            let level = Level::configured(4, max_waiting);
            let held = [(); 4].map(|()| enter(&level, "a").now_or_never().unwrap().unwrap());
            assert_eq!(enter(&level, "a").now_or_never().map(|permit| permit.is_some()), further);
            drop(held);
            let state = level.state.lock();
            assert_eq!((state.free, state.flows.len()), (4, 0));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn waiting_flows_take_turns_after_the_daemons() {
        let level = Level::new(3);
        let mut held = Vec::new();
        for user in ["x", "y", "z"] {
            held.push(enter(&level, user).await);
        }
        let users = ["flood", "flood", "flood", "ada", "system:node:a"];
        let mut waiting = Vec::from(users.map(|user| enter(&level, user)));
        assert!(waiting.iter_mut().all(|request| request.now_or_never().is_none()));
        held.pop();
        let mut order = Vec::new();
        while !waiting.is_empty() {
            let (permit, _, others) = futures::future::select_all(waiting).await;
            order.push(permit.unwrap().user.clone());
            waiting = others;
        }
        assert_eq!(order, ["system:node:a", "flood", "ada", "flood", "flood"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_queue_refuses_at_once_and_a_wait_ends_at_the_timeout() {
        let (level, start) = (Level::new(1), Instant::now());
        let _held = enter(&level, "a").await;
        let mut waiting = enter(&level, "a");
        assert!((&mut waiting).now_or_never().is_none());
        assert!(enter(&level, "a").await.is_none() && start.elapsed().is_zero());
        assert!(waiting.await.is_none() && start.elapsed() == QUEUE_TIMEOUT);
    }
}
