//! Gives each node that has no pod range a block of the cluster's, which overlaps no other node's.

use std::collections::BTreeSet;

use flyball_api::{ObjectKey, SmolStr, kinds::Node};
use flyball_control_loop::{
    Context, Controller, Index, Note, Outcome, Plan, Reason, Trigger, Watches, Write,
};
use ipnet::Ipv4Net;

use crate::address_pool::AddressPool;

const BLOCK_PREFIX: u8 = 24;

/// A range that is smaller than a block is indexed under the block that contains it.
static BY_RANGE: Index<Node> = Index(|node| {
    let ranges = node.spec.pod_cidrs.iter().filter_map(|range| range.parse::<Ipv4Net>().ok());
    ranges.filter_map(|range| enclosing(range).next()).collect()
});

#[derive(Clone)]
pub struct PodRanges {
    pool: AddressPool,
    waiting: BTreeSet<ObjectKey>,
}

#[derive(Debug)]
enum Why {
    HasNoRange,
    Exhausted(Ipv4Net),
}

impl Reason for Why {
    fn note(&self, _: Outcome) -> Option<Note> {
        let Self::Exhausted(range) = self else { return None };
        Some(Note::warning(
            "CIDRNotAvailable",
            format_args!("Every block of --cluster-range {range} is in use"),
        ))
    }
}

impl PodRanges {
    pub fn new(cluster_range: Ipv4Net) -> Self {
        Self { pool: AddressPool::new(cluster_range, BLOCK_PREFIX), waiting: BTreeSet::new() }
    }
}

impl Controller for PodRanges {
    const NAME: &'static str = "node-ipam-controller";
    type Key = ObjectKey;

    fn watches(watches: &mut Watches<Self>) {
        watches.on::<Node>(|this, change, trigger| match change.new {
            Some(node) => trigger.queue_all(node.spec.pod_cidrs.is_empty().then(|| node.metadata.key())),
            None => trigger.queue_all(std::mem::take(&mut this.waiting)),
        });
    }

    fn plan(&mut self, key: &ObjectKey, Context { cluster, .. }: &Context) -> Plan {
        let Some(node) = cluster.get::<Node>(key).filter(|node| node.spec.pod_cidrs.is_empty()) else {
            return Plan::idle();
        };
        let mut plan = Plan::about(node);
        let is_free = |block| enclosing(block).all(|range| cluster.indexed(&BY_RANGE, &range).is_empty());
        match self.pool.reserve_any(key, is_free) {
            Some(block) => {
                let assign = |node: &mut Node| {
                    (node.spec.pod_cidr, node.spec.pod_cidrs) = (block.to_string(), vec![block.to_string()])
                };
                // The API server refuses to change a range that is set, so the node's other changes are no matter.
                plan.write(Write::update(node, assign).map(Write::at_any_revision), Why::HasNoRange);
            }
            None => {
                self.waiting.insert(key.clone());
                plan.wait(Why::Exhausted(self.pool.range()));
            }
        }
        plan
    }

    fn settled(&mut self, key: &ObjectKey, _: &mut Trigger<ObjectKey>) {
        self.pool.release(key);
    }
}

/// The ranges of a block's size or more that hold `range`, smallest first.
fn enclosing(range: Ipv4Net) -> impl Iterator<Item = SmolStr> {
    let prefixes = (0..=range.prefix_len().min(BLOCK_PREFIX)).rev();
    prefixes
        .filter_map(move |prefix| Some(Ipv4Net::new(range.addr(), prefix).ok()?.trunc().to_string().into()))
}
