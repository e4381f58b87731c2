//! The node must be one that the pod selects, and have no taint that the pod minds.

use flyball_api::{
    kinds::{Taint, Toleration},
    placement::{self, NodeRule},
};

use super::{Filter, Site};
use crate::{
    diagnosis::{Misfit, Obstacle},
    needs::REPELLENT,
};

impl Filter for NodeRule {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        if !self.admits(site.node) {
            misfits.push(Obstacle::NotSelected.into());
        }
    }
}

impl Filter for Vec<Toleration> {
    fn check(&self, site: &Site, misfits: &mut Vec<Misfit>) {
        let obstacle = |Taint { key, value, effect, .. }: &Taint| match key.as_str() {
            Taint::UNSCHEDULABLE => Obstacle::Cordoned,
            Taint::NOT_READY | Taint::UNREACHABLE => Obstacle::NotReady,
            _ => Obstacle::Taint { key: key.clone(), value: value.clone(), effect: *effect },
        };
        misfits.extend(placement::untolerated(self, site.node, REPELLENT).map(obstacle).map(Misfit::from));
    }
}
