//! How fast the nodes of each zone may be given up. When many are down together, the fault is more
//! likely the network's or the control plane's, and evicting their pods would only make it worse.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use flyball_api::{ObjectKey, SmolStr, kinds::Node};
use flyball_control_loop::Change;

use super::is_down;

const USUAL_PACE: Duration = Duration::from_secs(10);
const TROUBLED_PACE: Duration = Duration::from_secs(100);
/// A zone is troubled when more than two of its nodes, and at least this share of them, are down.
const TROUBLED_PERCENT: usize = 55;
/// A troubled zone of at most this many nodes gives up none.
const SMALL_ZONE: usize = 50;

#[derive(Clone, Default)]
pub struct Zones(BTreeMap<Place, Zone>);

/// A region and a zone, either of which may be unnamed.
type Place = [Option<SmolStr>; 2];

#[derive(Clone, Default)]
struct Zone {
    size: usize,
    down: BTreeSet<ObjectKey>,
    /// The node that was last given up, and the uptime at which.
    last: Option<(ObjectKey, Duration)>,
}

pub enum Turn {
    Now,
    After(Duration),
    Halted,
}

impl Zones {
    /// Takes account of a change, and returns the nodes whose turn it may have moved.
    pub fn follow(&mut self, change: &Change<Node>) -> Vec<ObjectKey> {
        if !change.affects(|node| (place(node), is_down(node))) {
            return Vec::new();
        }
        let regime = |zones: &Self| {
            (
                zones.is_all_down(),
                Vec::from_iter(change.states().map(|node| zones.0.get(&place(node)).map(Zone::pace))),
            )
        };
        let before = regime(self);
        if let Some((old, zone)) = change.old.and_then(|old| Some((old, self.0.get_mut(&place(old))?))) {
            zone.size -= 1;
            zone.down.remove(&old.metadata.key());
        }
        if let Some(new) = change.new {
            let zone = self.0.entry(place(new)).or_default();
            zone.size += 1;
            zone.down.extend(is_down(new).then(|| new.metadata.key()));
        }
        self.0.retain(|_, zone| zone.size > 0);
        if regime(self) == before {
            Vec::new()
        } else {
            self.0.values().flat_map(|zone| zone.down.iter().cloned()).collect()
        }
    }

    /// When a node that is down may have its pods evicted. One that has had its turn keeps it,
    /// unless every node of the cluster is down.
    pub fn turn(&mut self, node: &Node, has_had_turn: bool, uptime: Duration) -> Turn {
        let (key, is_all_down) = (node.metadata.key(), self.is_all_down());
        let Some(zone) = self.0.get_mut(&place(node)).filter(|_| !is_all_down) else { return Turn::Halted };
        match (zone.pace(), &zone.last) {
            _ if has_had_turn => Turn::Now,
            (None, _) => Turn::Halted,
            (Some(pace), Some((other, given_up))) if *other != key && uptime < *given_up + pace => {
                Turn::After(*given_up + pace - uptime)
            }
            _ => {
                zone.last = Some((key, uptime));
                Turn::Now
            }
        }
    }

    fn is_all_down(&self) -> bool {
        self.0.values().all(|zone| zone.down.len() == zone.size)
    }
}

impl Zone {
    /// The pause between two nodes. A zone that is wholly down is taken to be really gone.
    fn pace(&self) -> Option<Duration> {
        let down = self.down.len();
        let is_troubled = down > 2 && down < self.size && down * 100 >= self.size * TROUBLED_PERCENT;
        if is_troubled { (self.size > SMALL_ZONE).then_some(TROUBLED_PACE) } else { Some(USUAL_PACE) }
    }
}

fn place(node: &Node) -> Place {
    ["topology.kubernetes.io/region", "topology.kubernetes.io/zone"]
        .map(|label| node.metadata.labels.get(label).cloned())
}
