//! The limits on the cost of evaluation, which are those of Kubernetes.

use std::cell::Cell;

use super::EvalError;

const MAX_COST_PER_EXPRESSION: usize = 1_000_000;
const MAX_COST_PER_OBJECT: usize = 10_000_000;
const MAX_COST_OF_MATCH_CONDITIONS: usize = 2_500_000;
const BYTES_PER_UNIT: usize = 10;

/// The cost that the expressions for one object may still incur, each and together.
pub struct Budget {
    left: Cell<usize>,
    left_in_expression: Cell<usize>,
    /// Whether other expressions may still run after one has gone over its own limit.
    outlasts_an_overrun: bool,
}

impl Default for Budget {
    fn default() -> Self {
        let mut budget = Self::of(MAX_COST_PER_OBJECT);
        budget.outlasts_an_overrun = false;
        budget
    }
}

impl Budget {
    /// For the validations of a policy, or its audit annotations. Where errors are ignored, an object that makes one
    /// expression too costly must still face the others.
    pub fn for_policy() -> Self {
        Self::of(MAX_COST_PER_OBJECT)
    }

    /// For all the match conditions of one webhook or policy.
    pub fn for_match_conditions() -> Self {
        Self::of(MAX_COST_OF_MATCH_CONDITIONS)
    }

    fn of(total: usize) -> Self {
        Self {
            left: Cell::new(total),
            left_in_expression: Cell::new(MAX_COST_PER_EXPRESSION),
            outlasts_an_overrun: true,
        }
    }

    /// Whether no other evaluation can start.
    pub fn is_spent(&self) -> bool {
        self.left.get() == 0
    }

    pub(super) fn start_evaluation(&self) -> Result<(), EvalError> {
        self.left_in_expression.set(MAX_COST_PER_EXPRESSION.min(self.left.get()));
        self.charge(1)
    }

    /// Runs an evaluation in the middle of another. Each has its own limit, and both count towards the total.
    pub(super) fn nested<T>(&self, evaluate: impl FnOnce() -> T) -> T {
        let outer = self.left_in_expression.get();
        let result = evaluate();
        self.left_in_expression.set(outer.min(self.left.get()));
        result
    }

    /// Pays for so many steps or new values.
    pub fn charge(&self, units: usize) -> Result<(), EvalError> {
        if units >= self.left_in_expression.get() {
            let left = self.left.get() - self.left_in_expression.replace(0);
            self.left.set(if self.outlasts_an_overrun { left } else { 0 });
            return Err(EvalError::OverBudget);
        }
        self.left_in_expression.set(self.left_in_expression.get() - units);
        self.left.set(self.left.get() - units);
        Ok(())
    }

    /// Pays for reading or writing so many bytes.
    pub fn charge_bytes(&self, bytes: usize) -> Result<(), EvalError> {
        self.charge(bytes / BYTES_PER_UNIT)
    }
}
