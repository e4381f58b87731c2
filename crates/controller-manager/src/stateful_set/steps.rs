//! What a StatefulSet may do next: fill its ordinals from the bottom, then shed the surplus from the
//! top, then update from the top. `OrderedReady` takes one step at a time, each once the pods before
//! it are available. `Parallel` waits only in an update.

use flyball_api::kinds::{Phase, PodView};

use super::{Observed, Why, is_at, member};
use crate::{rollouts::is_last_available, workload::MOST_PODS_AT_ONCE};

pub(super) enum Step<'a> {
    Create(u32),
    /// The pod stays, and gets whatever it lacks of its labels and claims.
    Mend(u32, &'a PodView),
    /// The pod has ended, and makes way for its successor.
    Clear(&'a PodView),
    Delete(&'a PodView, Why),
}

pub(super) fn next<'a>(observed: &Observed<'a>) -> Vec<Step<'a>> {
    let mut steps = observed.mending();
    if observed.set.spec.pod_management_policy.as_deref() == Some("Parallel") {
        let filling = member::ordinals(observed.set).filter_map(|ordinal| observed.fill(ordinal));
        let shedding = observed.surplus().filter(|pod| !pod.metadata.is_deleting());
        steps.extend(filling.take(MOST_PODS_AT_ONCE));
        steps.extend(shedding.take(MOST_PODS_AT_ONCE).map(|pod| Step::Delete(pod, Why::Surplus)));
        steps.extend(observed.next_update());
    } else {
        steps.extend(observed.next_in_order());
    }
    steps
}

impl<'a> Observed<'a> {
    fn next_in_order(&self) -> Option<Step<'a>> {
        if let Some(ordinal) = member::ordinals(self.set).find(|&ordinal| !self.is_serving_at(ordinal)) {
            return self.fill(ordinal).or_else(|| self.unblock(ordinal));
        }
        let mut surplus = self.surplus();
        let Some(top) = surplus.next() else { return self.next_update() };
        // An unavailable pod goes only if it is the sole one, lest the set lose more than it must.
        let may_go = self.is_serving(top) || surplus.all(|pod| self.is_serving(pod));
        (may_go && !top.metadata.is_deleting()).then_some(Step::Delete(top, Why::Surplus))
    }

    fn mending(&self) -> Vec<Step<'a>> {
        let wanted = self.pods.range(member::ordinals(self.set)).filter(|(_, pod)| pod.is_active());
        wanted.map(|(&ordinal, pod)| Step::Mend(ordinal, pod)).collect()
    }

    fn fill(&self, ordinal: u32) -> Option<Step<'a>> {
        match self.pods.get(&ordinal) {
            None => Some(Step::Create(ordinal)),
            Some(pod) => (pod.is_finished() && !pod.metadata.is_deleting()).then_some(Step::Clear(pod)),
        }
    }

    /// Highest first.
    fn surplus(&self) -> impl Iterator<Item = &'a PodView> {
        let wanted = member::ordinals(self.set);
        self.pods.iter().rev().filter(move |(ordinal, _)| !wanted.contains(ordinal)).map(|(_, pod)| *pod)
    }

    fn next_update(&self) -> Option<Step<'a>> {
        let mut updatable = (member::partition(self.set)..member::ordinals(self.set).end).rev();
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
        let mut above = self.pods.range(ordinal + 1..member::ordinals(self.set).end);
        let has_turn =
            above.all(|(_, pod)| self.is_done(pod) || !(pod.is_ready() || is_at(pod, self.update)));
        let is_unproven = !is_at(pod, self.current) || pod.status.phase == Phase::Pending;
        self.update(ordinal).filter(|_| has_turn || is_unproven || is_last_available(self.set, self.update))
    }

    fn update(&self, ordinal: u32) -> Option<Step<'a>> {
        let strategy = self.set.spec.update_strategy.as_ref().and_then(|strategy| strategy.type_.as_deref());
        let rolls = strategy != Some("OnDelete") && ordinal >= member::partition(self.set);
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
