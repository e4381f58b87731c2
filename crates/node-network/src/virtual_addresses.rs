//! Has one node answer for each load balancer's virtual address.
//!
//! Nodes coordinate only by ARP, so a take-over needs no control plane. The nodes of the first few ranks keep
//! asking who has the address, and one takes it after a silence whose length grows with its rank. A holder that
//! hears another machine use the address gives it up, so an address in use is never taken. The kernel does the
//! answering, and goes on for [`LIFETIME`] without the agent.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    net::Ipv4Addr,
    time::Duration,
};

use anyhow::Context;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use crate::{
    arp::Arp,
    links::{Links, Uplink},
    ranking::Ranking,
};

const TICK: Duration = Duration::from_millis(500);
const LIFETIME: Duration = Duration::from_secs(30);
const TICKS_PER_TURN: usize = 2;
const TICKS_PER_RENEWAL: usize = 10;
const FIRST_ANNOUNCEMENTS: usize = 3;
/// The other candidates stay silent, and move up as nodes are marked as not ready.
const MAX_WATCHERS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
enum AddressState {
    Watching { unanswered: usize },
    Holding { ticks: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Action {
    Probe,
    /// Take or renew the address, and announce it.
    Assert,
}

impl AddressState {
    const INITIAL: Self = Self::Watching { unanswered: 0 };

    /// `is_taken` says that another machine has used the address since the last tick.
    fn next(self, rank: usize, is_taken: bool) -> (Self, Option<Action>) {
        match if is_taken { Self::INITIAL } else { self } {
            Self::Watching { .. } if rank >= MAX_WATCHERS => (Self::INITIAL, None),
            Self::Watching { unanswered } if unanswered < (rank + 1) * TICKS_PER_TURN => {
                (Self::Watching { unanswered: unanswered + 1 }, Some(Action::Probe))
            }
            Self::Watching { .. } => (Self::Holding { ticks: 1 }, Some(Action::Assert)),
            Self::Holding { ticks } => {
                let action = match ticks % TICKS_PER_RENEWAL {
                    phase if phase == 0 || ticks < FIRST_ANNOUNCEMENTS => Some(Action::Assert),
                    phase => (phase == TICKS_PER_RENEWAL - 1).then_some(Action::Probe),
                };
                (Self::Holding { ticks: ticks + 1 }, action)
            }
        }
    }
}

pub struct Announcer<'a> {
    links: &'a Links,
    uplink: &'a Uplink,
    arp: Option<Arp>,
    states: BTreeMap<Ipv4Addr, AddressState>,
    held: watch::Sender<BTreeSet<Ipv4Addr>>,
}

impl<'a> Announcer<'a> {
    /// Also returns the addresses that the node holds at any time.
    pub fn new(
        links: &'a Links,
        uplink: &'a Uplink,
    ) -> anyhow::Result<(Self, watch::Receiver<BTreeSet<Ipv4Addr>>)> {
        let arp =
            uplink.mac.map(|mac| Arp::open(uplink.index, mac)).transpose().context("cannot listen to ARP")?;
        let (held, holdings) = watch::channel(BTreeSet::new());
        Ok((Self { links, uplink, arp, states: BTreeMap::new(), held }, holdings))
    }

    pub async fn run(mut self, mut ranking: watch::Receiver<Ranking>) -> Infallible {
        let ranks = ranking.borrow().ranks();
        self.release_all_but(|address| ranks.contains_key(&address)).await;
        self.states =
            self.held.borrow().iter().map(|&address| (address, AddressState::Holding { ticks: 0 })).collect();
        loop {
            if self.states.is_empty() {
                // The sender outlives this task.
                let _ = ranking.wait_for(|ranking| !ranking.ranks().is_empty()).await;
            }
            let taken = self.listen().await;
            let ranks = ranking.borrow().ranks();
            self.tick(ranks, &taken).await;
        }
    }

    /// Waits for one tick, and returns the addresses that others have used meanwhile.
    async fn listen(&self) -> BTreeSet<Ipv4Addr> {
        let mut taken = BTreeSet::new();
        let gather = async {
            while let Some(arp) = &self.arp {
                taken.extend(
                    Some(arp.next_foreign_address().await)
                        .filter(|address| self.states.contains_key(address)),
                );
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = gather => {}
            () = sleep(TICK) => {}
        }
        taken
    }

    async fn tick(&mut self, ranks: BTreeMap<Ipv4Addr, usize>, taken: &BTreeSet<Ipv4Addr>) {
        let earlier = std::mem::take(&mut self.states);
        for (address, rank) in ranks {
            let state = earlier.get(&address).copied().unwrap_or(AddressState::INITIAL);
            let (state, action) = state.next(rank, taken.contains(&address));
            self.states.insert(address, state);
            match action {
                Some(Action::Probe) => self.arp.iter().for_each(|arp| arp.probe(address)),
                Some(Action::Assert) => self.assert(address).await,
                None => {}
            }
        }
        let is_kept = |address| matches!(self.states.get(&address), Some(AddressState::Holding { .. }));
        if !self.held.borrow().iter().copied().all(is_kept) {
            self.release_all_but(is_kept).await;
        }
    }

    async fn assert(&self, address: Ipv4Addr) {
        if let Err(error) = self.links.hold(self.uplink, address, LIFETIME).await {
            return warn!("cannot answer for a virtual address: {error:#}");
        }
        self.arp.iter().for_each(|arp| arp.announce(address));
        if self.held.send_if_modified(|held| held.insert(address)) {
            info!(%address, "answering for a virtual address");
        }
    }

    async fn release_all_but(&self, keep: impl Fn(Ipv4Addr) -> bool) {
        match self.links.release_all_but(keep).await {
            Ok(kept) => drop(self.held.send_replace(kept)),
            Err(error) => warn!("cannot give up a virtual address: {error:#}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each tick's act, of which the ticks in `taken` come after another machine has spoken.
    fn actions(rank: usize, taken: &[usize]) -> String {
        let step = |state: &mut AddressState, tick| {
            let action;
            (*state, action) = state.next(rank, taken.contains(&tick));
            Some(action.map_or('.', |action| if action == Action::Probe { '?' } else { '!' }))
        };
        (0..16).scan(AddressState::INITIAL, step).collect()
    }

    #[test]
    fn a_candidate_takes_a_silent_address_in_its_turn() {
        assert_eq!(actions(0, &[]), "??!!!......?!...");
        assert_eq!(actions(1, &[]), "????!!!......?!.");
        assert_eq!(actions(MAX_WATCHERS, &[]), "................");
    }

    #[test]
    fn an_address_in_use_is_left_alone_or_given_up() {
        assert_eq!(actions(0, &Vec::from_iter(1..16)), "????????????????");
        assert_eq!(actions(0, &Vec::from_iter(6..16)), "??!!!.??????????");
    }
}
