//! A work queue that holds each key once, and gives a key to one taker at a time.
//!
//! It reads no clock: times are durations since some start, given by the caller.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    time::Duration,
};

const IDLE_CAPACITY: usize = 16;

/// Asked only when a key becomes due.
type Priority<'a, Key> = &'a dyn Fn(&Key) -> i32;

pub(crate) struct WorkQueue<Key> {
    /// Keys that are neither due, taken nor timed have no entry.
    states: BTreeMap<Key, State>,
    /// By priority, then in the order of arrival.
    due: BinaryHeap<(i32, Reverse<u64>, Key)>,
    timers: BTreeSet<(Duration, Key)>,
    arrivals: u64,
}

#[derive(Clone, Copy)]
enum State {
    Timed(Duration),
    Due,
    Taken { added_meanwhile: bool },
}

impl<Key: Clone + Ord> WorkQueue<Key> {
    pub fn new() -> Self {
        Self { states: BTreeMap::new(), due: BinaryHeap::new(), timers: BTreeSet::new(), arrivals: 0 }
    }

    /// Makes a key due, now or as soon as its current taker is done. This cancels any timer.
    pub fn add(&mut self, key: Key, priority: Priority<Key>) {
        match self.states.get_mut(&key) {
            Some(State::Due) => return,
            Some(State::Taken { added_meanwhile }) => return *added_meanwhile = true,
            Some(State::Timed(time)) => drop(self.timers.remove(&(*time, key.clone()))),
            None => {}
        }
        self.arrivals += 1;
        self.due.push((priority(&key), Reverse(self.arrivals), key.clone()));
        self.states.insert(key, State::Due);
    }

    /// Makes due the keys whose time has come.
    pub fn fire_timers(&mut self, now: Duration, priority: Priority<Key>) {
        while let Some((_, key)) = self.timers.first().filter(|(time, _)| *time <= now) {
            self.add(key.clone(), priority);
        }
    }

    pub fn take(&mut self) -> Option<Key> {
        let Some((.., key)) = self.due.pop() else {
            // Frees the memory of a burst.
            self.due.shrink_to(IDLE_CAPACITY);
            return None;
        };
        self.states.insert(key.clone(), State::Taken { added_meanwhile: false });
        Some(key)
    }

    /// Gives a taken key back, to be due `again` at that time at the latest.
    pub fn done(&mut self, key: Key, again: Option<Duration>, priority: Priority<Key>) {
        if let Some(State::Taken { added_meanwhile: true }) = self.states.remove(&key) {
            self.add(key, priority);
        } else if let Some(time) = again {
            self.timers.insert((time, key.clone()));
            self.states.insert(key, State::Timed(time));
        }
    }

    /// How many keys are due.
    pub fn depth(&self) -> usize {
        self.due.len()
    }

    pub fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(time, _)| *time)
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    fn drain(queue: &mut WorkQueue<char>) -> String {
        iter::from_fn(|| queue.take()).collect()
    }

    #[test]
    fn keys_come_once_each_by_priority_then_arrival() {
        let mut queue = WorkQueue::new();
        "babZa".chars().for_each(|key| queue.add(key, &|key| key.is_uppercase().into()));
        assert_eq!(drain(&mut queue), "Zba");
    }

    #[test]
    fn a_key_added_while_taken_waits_for_its_taker() {
        let mut queue = WorkQueue::new();
        queue.add('a', &|_| 0);
        queue.take();
        queue.add('a', &|_| 0);
        assert_eq!(drain(&mut queue), "");
        queue.done('a', None, &|_| 0);
        assert_eq!(drain(&mut queue), "a");
        queue.done('a', None, &|_| 0);
        assert!(queue.states.is_empty());
    }

    #[test]
    fn a_timer_fires_once_unless_an_addition_cancels_it() {
        let (mut queue, second) = (WorkQueue::new(), Duration::from_secs);
        queue.done('a', Some(second(5)), &|_| 0);
        queue.done('b', Some(second(9)), &|_| 0);
        queue.fire_timers(second(4), &|_| 0);
        assert_eq!(drain(&mut queue), "");
        queue.fire_timers(second(5), &|_| 0);
        queue.add('b', &|_| 0);
        assert_eq!((drain(&mut queue).as_str(), queue.next_timer()), ("ab", None));
    }
}
