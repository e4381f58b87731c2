//! Fits a Service's backends into slices with few writes. An endpoint stays in the slice that it is
//! in, so one pod's change rewrites one slice however large the Service is.

use std::collections::BTreeMap;

use flyball_api::{
    Labels, Meta, SmolStr,
    kinds::{Endpoint, EndpointSlice, Service},
};
use flyball_control_loop::{Plan, Write};

use super::{
    Why,
    backends::{Backends, Shape},
    labels, may_create_for,
};

const MANAGED_BY: &str = "endpointslice.kubernetes.io/managed-by";
const CAPACITY: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Pods,
    Mirror,
}

impl Source {
    fn manager(self) -> &'static str {
        match self {
            Self::Pods => "endpointslice-controller.k8s.io",
            Self::Mirror => "endpointslicemirroring-controller.k8s.io",
        }
    }
}

/// A slice as it should be, and the one that it is made from.
struct Draft<'a> {
    existing: Option<&'a EndpointSlice>,
    shape: Shape,
    endpoints: Vec<Endpoint>,
}

pub fn publish(
    service: &Service,
    source: Source,
    mut backends: Backends,
    mut existing: Vec<&EndpointSlice>,
    plan: &mut Plan,
) {
    let managers = [Source::Pods, Source::Mirror].map(|source| Some(source.manager()));
    existing.retain(|slice| {
        managers.contains(&slice.metadata.label(MANAGED_BY)) && !slice.metadata.is_deleting()
    });
    if backends.is_empty() && source == Source::Pods {
        // An empty slice tells readers that the Service is known to have no endpoints.
        backends.insert(Shape::default(), Vec::new());
    }

    let mut drafts = Vec::new();
    for (shape, endpoints) in backends {
        let alike = existing
            .extract_if(.., |slice| (slice.address_type, &slice.ports) == (shape.0, &shape.1))
            .collect();
        let (used, emptied) = distribute(&shape, endpoints, alike);
        drafts.extend(used);
        existing.extend(emptied);
    }

    let labels = labels(
        service,
        &[(EndpointSlice::SERVICE_NAME, &service.metadata.name), (MANAGED_BY, source.manager())],
    );
    for mut draft in drafts {
        // Rewriting a slice that is left over saves a create and a delete. Its family is immutable.
        draft.existing = draft
            .existing
            .or_else(|| existing.extract_if(.., |slice| slice.address_type == draft.shape.0).next());
        plan.write(draft.write(service, &labels), Why::Changed);
    }
    plan.then();
    existing.into_iter().for_each(|slice| plan.write(Write::delete_if_unchanged(slice), Why::Unneeded));
}

/// Returns at least one draft, and the slices that are left empty.
fn distribute<'a>(
    shape: &Shape,
    endpoints: Vec<Endpoint>,
    slices: Vec<&'a EndpointSlice>,
) -> (Vec<Draft<'a>>, Vec<&'a EndpointSlice>) {
    let identity = |endpoint: &Endpoint| -> (Option<SmolStr>, _) {
        (endpoint.addresses.first().cloned(), endpoint.target_ref.as_ref().map(|target| target.uid.clone()))
    };
    let mut unassigned: BTreeMap<_, _> =
        endpoints.into_iter().map(|endpoint| (identity(&endpoint), endpoint)).collect();
    let (mut drafts, mut emptied) = (Vec::new(), Vec::new());
    for slice in slices {
        let endpoints: Vec<_> =
            slice.endpoints.iter().filter_map(|endpoint| unassigned.remove(&identity(endpoint))).collect();
        if endpoints.is_empty() {
            emptied.push(slice);
        } else {
            drafts.push(Draft { existing: Some(slice), shape: shape.clone(), endpoints });
        }
    }

    // New endpoints go first into the slices that are being rewritten anyway.
    drafts.sort_by_key(|draft| draft.existing.is_some_and(|slice| slice.endpoints == draft.endpoints));
    let mut unassigned = unassigned.into_values();
    for draft in &mut drafts {
        draft.endpoints.extend(unassigned.by_ref().take(CAPACITY.saturating_sub(draft.endpoints.len())));
    }
    while unassigned.len() > 0 || drafts.is_empty() {
        drafts.push(Draft {
            existing: emptied.pop(),
            shape: shape.clone(),
            endpoints: unassigned.by_ref().take(CAPACITY).collect(),
        });
    }
    (drafts, emptied)
}

impl Draft<'_> {
    fn write(self, service: &Service, labels: &Labels) -> Option<Write> {
        let Self { existing, shape: (address_type, ports), endpoints } = self;
        let Some(existing) = existing else {
            let metadata = Meta {
                generate_name: format!("{}-", service.metadata.name).into(),
                labels: labels.clone(),
                ..Meta::default()
            };
            let slice = EndpointSlice { metadata, address_type, endpoints, ports };
            return may_create_for(service).then(|| Write::create_for(service, slice));
        };
        Write::update(existing, |slice| {
            (slice.metadata.labels, slice.ports, slice.endpoints) = (labels.clone(), ports, endpoints)
        })
        .map(Write::replacing_lists)
    }
}
