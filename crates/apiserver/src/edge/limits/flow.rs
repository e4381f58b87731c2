//! Flows: the requests that share the server as one caller, and what each flow holds.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use flyball_api::{ApiError, SmolStr};
use parking_lot::Mutex;

use super::{Limits, too_many, unread::UnreadAnswers};
use crate::{cpu::CpuPool, task::Share, users};

/// Idle flows are dropped once there are this many flows, or twice as many as were left the last time.
const MIN_FLOWS_TO_SWEEP: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub user: SmolStr,
    /// A user's requests for Leases are a flow of their own, so that its other work cannot cost it a Lease.
    pub is_for_leases: bool,
}

pub struct Flow {
    pub key: FlowKey,
    pub share: Share,
    pub answers: Arc<UnreadAnswers>,
    held: Amounts,
    /// Shared by all flows.
    free: Arc<Amounts>,
}

#[derive(Clone, Copy)]
pub enum Quota {
    Connections,
    Requests,
    Streams,
    ProxiedRequests,
    BodyBytes,
}

/// One for each [`Quota`].
type Amounts = [AtomicUsize; 5];

/// Part of a quota, which is given back when this is dropped.
pub struct Charge {
    flow: Arc<Flow>,
    quota: Quota,
    amount: usize,
}

pub struct Flows {
    free: Arc<Amounts>,
    cpu: Option<CpuPool>,
    table: Mutex<FlowTable>,
}

struct FlowTable {
    flows: HashMap<FlowKey, Arc<Flow>>,
    sweep_at: usize,
}

impl Flows {
    pub fn new(limits: &Limits) -> Self {
        // The rest is kept for unauthenticated connections, since every connection begins as one.
        let connections = limits.connections - limits.connections / 8;
        let free = [
            connections,
            limits.open_requests,
            limits.open_streams,
            limits.proxied_requests,
            limits.large_body_bytes,
        ];
        Self {
            free: Arc::new(free.map(AtomicUsize::new)),
            cpu: limits.shares_cpu.then(CpuPool::new),
            table: Mutex::new(FlowTable { flows: HashMap::new(), sweep_at: MIN_FLOWS_TO_SWEEP }),
        }
    }

    pub fn get(&self, key: FlowKey) -> Arc<Flow> {
        let mut table = self.table.lock();
        if table.flows.len() >= table.sweep_at {
            table.flows.retain(|_, flow| Arc::strong_count(flow) > 1);
            table.sweep_at = MIN_FLOWS_TO_SWEEP.max(2 * table.flows.len());
        }
        let new = |key: &FlowKey| {
            let is_trusted = users::DAEMONS.contains(&key.user.as_str());
            let cpu = self.cpu.as_ref().map(if is_trusted { CpuPool::trusted_share } else { CpuPool::share });
            Arc::new(Flow {
                key: key.clone(),
                share: Share::new(cpu),
                answers: Arc::default(),
                held: Amounts::default(),
                free: self.free.clone(),
            })
        };
        table.flows.entry(key).or_insert_with_key(new).clone()
    }
}

impl Flow {
    pub fn take(self: &Arc<Self>, quota: Quota, amount: usize) -> Result<Charge, ApiError> {
        let mut charge = Charge { flow: self.clone(), quota, amount: 0 };
        charge.grow(amount).map(|()| charge)
    }
}

impl Charge {
    pub fn grow(&mut self, amount: usize) -> Result<(), ApiError> {
        let (held, free) = self.counters();
        let wanted = held.load(Relaxed) + amount;
        if free.try_update(Relaxed, Relaxed, |free| (wanted <= free).then(|| free - amount)).is_err() {
            return Err(too_many(match self.quota {
                Quota::Connections => "connections",
                Quota::Requests => "open requests",
                Quota::Streams => "watches and open streams",
                Quota::ProxiedRequests => "proxied requests",
                Quota::BodyBytes => "large request bodies",
            }));
        }
        held.fetch_add(amount, Relaxed);
        self.amount += amount;
        Ok(())
    }

    fn counters(&self) -> (&AtomicUsize, &AtomicUsize) {
        (&self.flow.held[self.quota as usize], &self.flow.free[self.quota as usize])
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let (held, free) = self.counters();
        held.fetch_sub(self.amount, Relaxed);
        free.fetch_add(self.amount, Relaxed);
    }
}
