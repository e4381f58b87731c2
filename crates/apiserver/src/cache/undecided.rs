//! Field selectors in a version that a webhook converts to, which are applied after the conversion.

use std::{fmt, sync::Arc};

use super::filter::Filter;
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

    pub(super) fn objects(&mut self) -> impl Iterator<Item = &mut Object> {
        self.states.iter_mut().flatten()
    }

    /// The states that match, once they have been converted.
    pub(super) fn selected(self) -> [Option<Object>; 2] {
        self.states.map(|state| state.filter(|it| self.filter.matches(it.stored())))
    }
}
