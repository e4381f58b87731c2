//! Rate limits evictions in each zone. When many nodes are down together, the fault is more likely in the
//! network or the control plane, and evicting their pods would only make it worse.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use flyball_api::{
    ObjectKey, SmolStr,
    kinds::Node,
    placement::{REGION_LABEL, ZONE_LABEL},
};
use flyball_control_loop::Change;

use super::is_down;

const EVICTION_INTERVAL: Duration = Duration::from_secs(10);
const UNHEALTHY_ZONE_INTERVAL: Duration = Duration::from_secs(100);
/// A zone is unhealthy when more than two of its nodes, and at least this share of them, are down.
const UNHEALTHY_ZONE_PERCENT: usize = 55;
/// An unhealthy zone of at most this many nodes has no evictions.
const SMALL_ZONE: usize = 50;

#[derive(Clone, Default)]
pub struct Zones(BTreeMap<ZoneKey, Zone>);

/// A region and a zone, either of which may be unnamed.
type ZoneKey = [Option<SmolStr>; 2];

#[derive(Clone, Default)]
struct Zone {
    size: usize,
    down: BTreeSet<ObjectKey>,
    /// The node whose eviction began last, and the uptime at which it did.
    last: Option<(ObjectKey, Duration)>,
}

pub enum EvictionPermit {
    Now,
    After(Duration),
    Halted,
}

impl Zones {
    /// Records a change, and returns the nodes whose eviction it may have allowed or halted.
    pub fn follow(&mut self, change: &Change<Node>) -> Vec<ObjectKey> {
        if !change.affects(|node| (zone_key(node), is_down(node))) {
            return Vec::new();
        }
        let limits = |zones: &Self| {
            (
                zones.is_all_down(),
                Vec::from_iter(change.states().map(|node| zones.0.get(&zone_key(node)).map(Zone::interval))),
            )
        };
        let before = limits(self);
        if let Some((old, zone)) = change.old.and_then(|old| Some((old, self.0.get_mut(&zone_key(old))?))) {
            zone.size -= 1;
            zone.down.remove(&old.metadata.key());
        }
        if let Some(new) = change.new {
            let zone = self.0.entry(zone_key(new)).or_default();
            zone.size += 1;
            zone.down.extend(is_down(new).then(|| new.metadata.key()));
        }
        self.0.retain(|_, zone| zone.size > 0);
        if limits(self) == before {
            Vec::new()
        } else {
            self.0.values().flat_map(|zone| zone.down.iter().cloned()).collect()
        }
    }

    /// When a node that is down may have its pods evicted. An eviction that has begun goes on, unless every
    /// node of the cluster is down.
    pub fn permit(&mut self, node: &Node, is_evicting: bool, uptime: Duration) -> EvictionPermit {
        let (key, is_all_down) = (node.metadata.key(), self.is_all_down());
        let Some(zone) = self.0.get_mut(&zone_key(node)).filter(|_| !is_all_down) else {
            return EvictionPermit::Halted;
        };
        match (zone.interval(), &zone.last) {
            _ if is_evicting => EvictionPermit::Now,
            (None, _) => EvictionPermit::Halted,
            (Some(interval), Some((other, evicted_at)))
                if *other != key && uptime < *evicted_at + interval =>
            {
                EvictionPermit::After(*evicted_at + interval - uptime)
            }
            _ => {
                zone.last = Some((key, uptime));
                EvictionPermit::Now
            }
        }
    }

    fn is_all_down(&self) -> bool {
        self.0.values().all(|zone| zone.down.len() == zone.size)
    }
}

impl Zone {
    /// The time between the evictions of two nodes, or `None` if they are halted. A zone that is wholly down is
    /// assumed to be really gone.
    fn interval(&self) -> Option<Duration> {
        let down = self.down.len();
        let is_unhealthy = down > 2 && down < self.size && down * 100 >= self.size * UNHEALTHY_ZONE_PERCENT;
        if is_unhealthy {
            (self.size > SMALL_ZONE).then_some(UNHEALTHY_ZONE_INTERVAL)
        } else {
            Some(EVICTION_INTERVAL)
        }
    }
}

fn zone_key(node: &Node) -> ZoneKey {
    [REGION_LABEL, ZONE_LABEL].map(|label| node.metadata.labels.get(label).cloned())
}
