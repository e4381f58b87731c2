//! What the rules of one object may still spend.

use std::cell::Cell;

use super::Fault;

const PER_CALL: usize = 1_000_000;
const PER_OBJECT: usize = 10_000_000;
const BYTES_PER_UNIT: usize = 10;

pub struct Meter {
    left: Cell<usize>,
    left_in_call: Cell<usize>,
}

impl Default for Meter {
    fn default() -> Self {
        Self { left: Cell::new(PER_OBJECT), left_in_call: Cell::new(PER_CALL) }
    }
}

impl Meter {
    /// Whether a run has gone over a limit, after which no other can start.
    pub fn is_spent(&self) -> bool {
        self.left.get() == 0
    }

    pub(super) fn start_call(&self) -> Result<(), Fault> {
        self.left_in_call.set(PER_CALL.min(self.left.get()));
        self.charge(1)
    }

    pub(super) fn charge(&self, units: usize) -> Result<(), Fault> {
        if units >= self.left_in_call.get() {
            self.left.set(0);
            self.left_in_call.set(0);
            return Err(Fault::OverBudget);
        }
        self.left_in_call.set(self.left_in_call.get() - units);
        self.left.set(self.left.get() - units);
        Ok(())
    }

    /// Pays for reading or writing so many bytes.
    pub(super) fn charge_bytes(&self, bytes: usize) -> Result<(), Fault> {
        self.charge(bytes / BYTES_PER_UNIT)
    }
}
