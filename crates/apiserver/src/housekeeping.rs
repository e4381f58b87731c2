//! The API server's background tasks. Each waits on a watch, or on a time that it has computed, and starts from
//! what the store holds, so a crash loses none of its work.

mod bootstrap;
mod definitions;
mod endpoints;
mod events;
mod flow_schemas;
mod signing_requests;

use std::{net::SocketAddr, sync::Arc};

use flyball_api::ApiError;

use self::bootstrap::ApiService;
pub use self::bootstrap::ensure;
pub use self::endpoints::advertisable;
use crate::write::{Intent, Write, Writer};
use crate::{Config, Deletion, Object, User, WriteOptions, retry};

/// Creates the system's own objects, and then returns the tasks, which never end.
pub async fn start(
    writer: Arc<Writer>,
    config: &Config,
) -> Result<impl Future<Output = ()> + use<>, ApiError> {
    let service = ApiService { range: config.service_range, port: config.secure_port };
    let address = config.advertise_address.map(|address| SocketAddr::new(address, config.secure_port));
    let event_ttl = config.event_ttl;
    // What a full store refuses now, the first task creates later.
    retry::is_done(bootstrap::create_missing(&writer, service).await)?;
    Ok(async move {
        futures::join!(
            retry::until_ok("restore the system's objects", || bootstrap::run(&writer, service)),
            retry::until_ok("reconcile the custom resource definitions", || definitions::run(&writer)),
            retry::until_ok("list the API servers as endpoints", || endpoints::run(&writer, address)),
            retry::until_ok("expire events", || events::run(&writer, event_ttl)),
            retry::until_ok("report on the flow schemas", || flow_schemas::run(&writer)),
            retry::until_ok("delete old signing requests", || signing_requests::run(&writer)),
        );
    })
}

/// Deletes an object, unless it has changed since it was read.
pub async fn delete_if_unchanged(writer: &Arc<Writer>, object: &Object) -> Result<(), ApiError> {
    let intent = Intent::Delete(Deletion { if_revision: Some(object.revision()), ..Deletion::default() });
    retry::ignore_stale(Write::of(writer, &User::system(), object, intent, WriteOptions::own()).run().await)
}
