//! Field selectors in a version that a webhook converts to, which are applied after the conversion.

use std::{fmt, sync::Arc};

use super::filter::Filter;
use super::watch::{Change, ChangeKind, WatchBatch};
use crate::{Object, Stored};

/// The states of an object before and after a change, where each may match.
#[derive(Clone)]
pub struct Undecided {
    filter: Arc<Filter>,
    states: [Option<Object>; 2],
}

impl fmt::Debug for Undecided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.states.fmt(f)
    }
}

impl Undecided {
    /// Nothing, if the filter has judged both states.
    pub(super) fn of(filter: &Arc<Filter>, states: [Option<&Arc<Stored>>; 2]) -> Option<Box<Self>> {
        states.iter().flatten().any(|state| filter.is_undecided(state)).then(|| {
            let states = states.map(|state| state.map(|it| filter.object(it)));
            Box::new(Self { filter: filter.clone(), states })
        })
    }
}

impl WatchBatch {
    /// What must be converted before [`Self::decide`].
    pub(crate) fn undecided_objects(&mut self) -> Vec<&mut Object> {
        let undecided = self.changes.iter_mut().filter_map(|change| change.undecided.as_mut());
        undecided.flat_map(|it| &mut it.states).flatten().collect()
    }

    /// Gives each undecided change its true kind, or drops it.
    pub(crate) fn decide(&mut self) {
        self.changes.retain_mut(|change| decide(change).is_some());
    }
}

fn decide(change: &mut Change) -> Option<()> {
    if let Some(Undecided { filter, states }) = change.undecided.take().map(|it| *it) {
        let (kind, object) = ChangeKind::of(states.map(|it| it.filter(|it| filter.matches(it.stored()))))?;
        (change.kind, change.object) = (kind, object.at(change.object.revision()));
    }
    Some(())
}
