//! Gets a container's image onto the node, by its pull policy and with its pod's pull secrets.

mod keyring;
mod reference;

use std::time::Duration;

use flyball_api::kinds::Secret;
use flyball_client::{Backoff, Client};
use flyball_control_loop::Note;
use flyball_node::pod::{Container, Pod, PullPolicy};
use flyball_runtime::{Failure, ImageService};
use itertools::Itertools;
use tokio::time::Instant;

use self::{keyring::Keyring, reference::Reference};

pub const PULL_FAILED: &str = "ErrImagePull";
pub const PULL_RETRY: Backoff = Backoff { first: Duration::from_secs(10), longest: Duration::from_secs(300) };
const INVALID_NAME: &str = "InvalidImageName";
const NEVER_PULLED: &str = "ErrImageNeverPull";

pub async fn fetch(
    images: &dyn ImageService,
    client: &Client,
    pod: &Pod,
    container: &Container,
    notify: &(impl Fn(Note) + Sync),
) -> Result<(), Failure> {
    let (image, policy) = (&container.image, container.image_pull_policy);
    let reference = Reference::parse(image)
        .map_err(|why| Failure::new(INVALID_NAME, format!("cannot parse the image name {image:?}: {why}")))?;
    let unknown = |error| Failure::new("ImageInspectError", format!("cannot look for {image:?}: {error}"));
    if policy != PullPolicy::Always && images.has(image).await.map_err(unknown)? {
        notify(Note::normal("Pulled", format!("Container image {image:?} already present on machine")));
        return Ok(());
    }
    if policy == PullPolicy::Never {
        let message = format!("Container image {image:?} is not present with pull policy of Never");
        return Err(Failure::new(NEVER_PULLED, message));
    }
    notify(Note::normal("Pulling", format!("Pulling image {image:?}")));
    let (keyring, began) = (read_secrets(client, pod, notify).await, Instant::now());
    let (matching, mut errors) = (keyring.matching(&reference), Vec::new());
    for credentials in matching.iter().copied().map(Some).chain(matching.is_empty().then_some(None)) {
        let Err(error) = images.pull(image, credentials).await else {
            let took = began.elapsed().as_millis();
            notify(Note::normal("Pulled", format!("Successfully pulled image {image:?} in {took}ms")));
            return Ok(());
        };
        errors.push(error.to_string());
    }
    let errors = errors.iter().unique().join("; ");
    Err(Failure::new(PULL_FAILED, format!("Failed to pull image {image:?}: {errors}")))
}

/// A secret that cannot be used is no reason not to try without it.
async fn read_secrets(client: &Client, pod: &Pod, notify: &(impl Fn(Note) + Sync)) -> Keyring {
    let mut keyring = Keyring::default();
    for name in pod.spec.image_pull_secrets.iter().map(|secret| &secret.name).filter(|name| !name.is_empty())
    {
        let added = match client.find::<Secret>(&pod.metadata.key().sibling(name.clone())).await {
            Ok(Some(secret)) => keyring.add(&secret).map_err(String::from),
            Ok(None) => Err("it does not exist".into()),
            Err(error) => Err(error.to_string()),
        };
        if let Err(why) = added {
            let message = format!("Cannot use the pull secret {name:?}: {why}");
            notify(Note::warning("FailedToRetrieveImagePullSecret", message));
        }
    }
    keyring
}

/// The waiting state between a failed pull and the next.
pub fn backing_off(failure: &Failure) -> Failure {
    Failure::new("ImagePullBackOff", format!("Back-off pulling image: {}", failure.message))
}

/// The reason of the event for a container that failed to start.
pub fn event_reason(failure: &Failure) -> &'static str {
    match failure.reason.as_str() {
        INVALID_NAME => "InspectFailed",
        NEVER_PULLED => NEVER_PULLED,
        _ => "Failed",
    }
}
