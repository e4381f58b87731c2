//! What a StatefulSet may do next: create missing ordinals from the lowest, then delete surplus ones from the
//! highest, then update from the highest. `OrderedReady` takes one step at a time, each once the pods before it
//! are available. `Parallel` waits only in an update.

use flyball_api::kinds::{Phase, PodView};

use super::{Observed, Why, is_at, ordinals};
use crate::workload::{MAX_PODS_PER_PLAN, revisioned::Revisioned};

pub(super) enum Step<'a> {
    Create(u32),
    /// The pod stays, and gets whatever it lacks of its labels and claims.
    Repair(u32, &'a PodView),
    /// The pod has finished, and is deleted so that it can be replaced.
    Clear(&'a PodView),
    Delete(&'a PodView, Why),
}

pub(super) fn next<'a>(observed: &Observed<'a>) -> Vec<Step<'a>> {
    let mut steps = observed.repairs();
    if observed.set.spec.pod_management_policy.as_deref() == Some("Parallel") {
        let filling = ordinals::wanted(observed.set).filter_map(|ordinal| observed.fill(ordinal));
        let deletions = observed.surplus().filter(|pod| !pod.metadata.is_deleting());
        steps.extend(filling.take(MAX_PODS_PER_PLAN));
        steps.extend(deletions.take(MAX_PODS_PER_PLAN).map(|pod| Step::Delete(pod, Why::Surplus)));
        steps.extend(observed.next_update());
    } else {
        steps.extend(observed.next_in_order());
    }
    steps
}

impl<'a> Observed<'a> {
    fn next_in_order(&self) -> Option<Step<'a>> {
        if let Some(ordinal) = ordinals::wanted(self.set).find(|&ordinal| !self.is_serving_at(ordinal)) {
            return self.fill(ordinal).or_else(|| self.unblock(ordinal));
        }
        let mut surplus = self.surplus();
        let Some(top) = surplus.next() else { return self.next_update() };
        // An unavailable pod is deleted only if it is the only one, so that the set loses no more availability
        // than it must.
        let may_go = self.is_serving(top) || surplus.all(|pod| self.is_serving(pod));
        (may_go && !top.metadata.is_deleting()).then_some(Step::Delete(top, Why::Surplus))
    }

    fn repairs(&self) -> Vec<Step<'a>> {
        let wanted = self.pods.range(ordinals::wanted(self.set)).filter(|(_, pod)| pod.is_active());
        wanted.map(|(&ordinal, pod)| Step::Repair(ordinal, pod)).collect()
    }

    fn fill(&self, ordinal: u32) -> Option<Step<'a>> {
        match self.pods.get(&ordinal) {
            None => Some(Step::Create(ordinal)),
            Some(pod) => (pod.is_finished() && !pod.metadata.is_deleting()).then_some(Step::Clear(pod)),
        }
    }

    /// Highest first.
    fn surplus(&self) -> impl Iterator<Item = &'a PodView> {
        let wanted = ordinals::wanted(self.set);
        self.pods.iter().rev().filter(move |(ordinal, _)| !wanted.contains(ordinal)).map(|(_, pod)| *pod)
    }

    fn next_update(&self) -> Option<Step<'a>> {
        let mut updatable = (ordinals::partition(self.set)..ordinals::wanted(self.set).end).rev();
        self.update(updatable.find(|&ordinal| !self.pods.get(&ordinal).is_some_and(|pod| self.is_done(pod)))?)
    }

    /// Replaces the unready pod that holds everything up, where its template is the likely cause.
    ///
    /// A pod that has been running the last good template may merely be recovering. It waits for its
    /// turn, so that a bad new template cannot spread to it. It does not wait for pods above it that
    /// are outdated and unready as well, since those wait for it. Nor does it wait in a rollback, which may
    /// leave a template that had reached every pod before it failed.
    fn unblock(&self, ordinal: u32) -> Option<Step<'a>> {
        let pod = self.pods.get(&ordinal).filter(|pod| !pod.is_ready())?;
        let mut above = self.pods.range(ordinal + 1..ordinals::wanted(self.set).end);
        let has_turn =
            above.all(|(_, pod)| self.is_done(pod) || !(pod.is_ready() || is_at(pod, self.update)));
        let is_unproven = !is_at(pod, self.current) || pod.status.phase == Phase::Pending;
        self.update(ordinal).filter(|_| has_turn || is_unproven || self.set.is_last_available(self.update))
    }

    fn update(&self, ordinal: u32) -> Option<Step<'a>> {
        let strategy = self.set.spec.update_strategy.as_ref().and_then(|strategy| strategy.type_.as_deref());
        let rolls = strategy != Some("OnDelete") && ordinal >= ordinals::partition(self.set);
        let pod =
            self.pods.get(&ordinal).filter(|pod| rolls && pod.is_active() && !is_at(pod, self.update))?;
        Some(Step::Delete(pod, Why::Outdated))
    }

    fn is_done(&self, pod: &PodView) -> bool {
        is_at(pod, self.update) && self.is_serving(pod)
    }

    fn is_serving_at(&self, ordinal: u32) -> bool {
        self.pods.get(&ordinal).is_some_and(|pod| self.is_serving(pod))
    }

    fn is_serving(&self, pod: &PodView) -> bool {
        pod.is_active() && self.availability.holds_for(pod)
    }
}
